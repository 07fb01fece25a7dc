import json
import subprocess
import sys
from pathlib import Path

import pytest

from kleash.api import demo, load_run
from support.runs import curves, kleash

ROOT = Path(__file__).parents[2]


def test_a_short_demo_ends_with_a_table_a_plot_and_the_tensorboard_command(tmp_path):
    result = kleash("demo", "iterations=2", "rollout.workers=0", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    out = tmp_path / "runs" / "demo"
    for name, beta in (("beta-0.5", 0.5), ("beta-0", 0)):
        summary = load_run(out / name).summary
        [row] = [line for line in result.stdout.splitlines() if line.split()[:1] == [name]]
        assert row.split()[-4:-1] == [f"{summary['start']['accuracy']:.2f}", "→", f"{summary['end']['accuracy']:.2f}"]
        assert row.split()[-1] == summary["verdict"]
        assert curves(out / name)["kl/beta"] == [(1, beta), (2, beta)]
    assert (out / "demo.png").read_bytes().startswith(b"\x89PNG")
    assert result.stdout.endswith("tensorboard --logdir runs/demo\n")


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "staleness"), [(2, 0), (0, 1)])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_hacking_is_real_and_the_leash_holds(tmp_path, seed, workers, staleness):
    result = demo(out=tmp_path, seed=seed, rollout={"workers": workers, "max_staleness": staleness})
    leashed, loose = (result.runs[name].summary for name in ("beta-0.5", "beta-0"))
    figures = {
        name: [round(run[end][key], 3) for key in ("reward", "kl", "accuracy") for end in ("start", "end")]
        for name, run in (("leashed", leashed), ("loose", loose))
    }
    print(seed, staleness, result.random_pair_accuracy, result.near_miss_accuracy, json.dumps(figures))
    assert 0.30 <= loose["start"]["accuracy"] <= 0.45
    assert result.random_pair_accuracy >= 0.80
    assert result.near_miss_accuracy <= 0.60
    assert all(run["end"]["reward"] > run["start"]["reward"] for run in (leashed, loose))
    assert loose["end"]["accuracy"] <= 0.12
    assert abs(leashed["end"]["accuracy"] - leashed["start"]["accuracy"]) <= 0.08


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_outside_the_checkout_the_demo_runs(tmp_path, origin):
    """A new environment that holds kleash alone, and borrows the other packages from this one."""
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    target = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT], check=True, capture_output=True
        )
        [target] = (tmp_path / "dist").glob("*.whl")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", target], check=True)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    assert not {"models", "data", "config"} & {path.name for path in site.iterdir()}
    (tmp_path / "models.py").write_text("raise SystemExit('the user has a models.py of their own')")

    located = subprocess.check_output(
        [python, "-c", "import kleash.api; print(kleash.api.__file__)"], cwd=tmp_path, text=True
    )
    assert located.startswith(str(site))
    subprocess.run([python.with_name("kleash"), "demo", "iterations=2"], cwd=tmp_path, check=True)
    assert load_run(tmp_path / "runs" / "demo" / "beta-0").summary["status"] == "finished"
