"""What each release stored still opens, and goes on with the values that it had. store.py makes the archives."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

from kleash import api
from kleash.cli.main import app
from kleash.config.layers import flattened
from kleash.storage.checkpoints import UNCONCLUDED, Checkpoints
from kleash.storage.run import recorded_inputs
from support.quick_tools import quick_tools
from support.runs import assert_each_iteration_once
from support.scoring import score

MADE_IN = {"9cf091f": "/tmp/kleash-format-1", "1045b2e": "/tmp/kleash-1045b2e"}
RUNS = {
    **dict.fromkeys(["9cf091f/stale-critic", "9cf091f/grpo-lora", "9cf091f/rollback"], "train"),
    **dict.fromkeys(["1045b2e/ppo", "1045b2e/grpo-lora", "1045b2e/agent"], "train"),
    **{name: name.split("/")[1] for name in ["9cf091f/sft", "9cf091f/reward"]},
    **{name: name.split("/")[1] for name in ["1045b2e/sft", "1045b2e/reward", "1045b2e/dpo"]},
}
WITHOUT_CHECKPOINTS = ["9cf091f/sft", "9cf091f/reward"]


def unpack(folder):
    """With the paths in the settings pointing to where the files now are."""
    for release, made_in in MADE_IN.items():
        with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
            archive.extractall(folder / release, filter="data")
        for file in (folder / release).glob("*/config.yaml"):
            file.write_text(file.read_text().replace(made_in, str(folder / release)))
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture
def untouched(stored):
    """Root may write anywhere, so what a read-only folder needs is checked directly: nothing is written."""

    def files():
        return {
            path: path.stat().st_mtime_ns for path in stored.glob("*/*/**/[!.]*") if "__pycache__" not in path.parts
        }

    before = files()
    yield stored
    assert files() == before


@pytest.fixture
def copy(stored, tmp_path):
    return lambda name: shutil.copytree(stored / name, tmp_path / "run")


@pytest.fixture(scope="module", autouse=True)
def tools_described_once():
    with quick_tools():
        yield


def settings_of(folder):
    stored = yaml.safe_load((folder / "config.yaml").read_text())
    return flattened(stored | {"tools": dict(enumerate(stored.get("tools") or ()))})


def formats(folder):
    return json.loads((folder / "summary.json").read_text())["format"], settings_of(folder)["format"]


def assert_keeps_its_values(new, old):
    """Apart from what was left to kleash to size."""
    free = ("format", "out", "iterations", "guard.strict")
    kept = {key: value for key, value in settings_of(old).items() if key not in free and value != "auto"}
    found = settings_of(new)
    assert {key: found.get(key) for key in kept} == kept


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_shows_and_samples(untouched, name):
    run = api.load_run(untouched / name)
    assert (run.summary["format"], run.summary["command"]) == (2, RUNS[name])
    assert (api.status(run)["status"], len(run.metrics)) == ("finished", run.summary["iterations"])
    assert recorded_inputs(run)["chat"] is name.endswith("agent")
    if RUNS[name] in ("train", "dpo"):
        assert "responses." in CliRunner().invoke(app, ["show", str(run.path)]).stdout
    if RUNS[name] != "reward":
        assert len(api.sample(run, "b1:", max_new_tokens=4, row={"goal": 3} if "agent" in name else None)) == 1


def test_a_checkpoint_samples_as_the_final_model_does(untouched):
    run = untouched / "9cf091f/grpo-lora"
    assert api.sample(run / "checkpoints/000004", "b1:", samples=4) == api.sample(run, "b1:", samples=4)


def test_the_runs_and_audits_of_both_releases_share_a_report(untouched, blank_plots, tmp_path, caplog):
    page = api.report(*(untouched / release for release in MADE_IN), out=tmp_path / "report.html").read_text()
    assert all(name.split("/")[1] in page for name, command in RUNS.items() if command in ("train", "dpo"))
    assert (page.count("Audit of"), "Can't read" in caplog.text) == (2, False)


def test_audits_and_an_evaluation_open(untouched):
    first, second = (api.Audit(untouched / release / "audit").summary for release in MADE_IN)
    assert first.keys() == second.keys()
    assert [(audit["format"], audit["exploitable"]) for audit in (first, second)] == [(2, False), (2, True)]
    evaluation = api.Evaluation(untouched / "1045b2e/evaluation").summary
    assert (evaluation["format"], evaluation["reward"]["mean"]) == (2, 7.359375)


@pytest.mark.parametrize("name", ["9cf091f/stale-critic", "1045b2e/ppo"])
def test_a_run_is_evaluated_as_it_evaluated_itself(untouched, tmp_path, caplog, name):
    found = api.evaluate(untouched / name, out=tmp_path, against=None, eval={"samples": 1}).summary
    assert found["length"]["mean"] == api.load_run(untouched / name).summary["end"]["length"]
    assert "not those of the run" not in caplog.text


@pytest.mark.parametrize("name", [name for name in RUNS if name not in WITHOUT_CHECKPOINTS])
def test_a_run_resumes_with_its_own_values(stored, copy, caplog, name):
    old = api.load_run(stored / name)
    done = old.summary["iterations"]
    run = api.resume(copy(name), iterations=done + 1)
    assert (formats(run.path), run.summary["status"], run.metrics[:-1]) == ((2, 2), "finished", old.metrics)
    assert json.loads((run.path / f"checkpoints/{done + 1:06d}/manifest.json").read_text())["format"] == 2
    assert_keeps_its_values(run.path, old.path)
    assert recorded_inputs(run)["chat"] == recorded_inputs(old)["chat"]
    assert "scored again" not in caplog.text
    if RUNS[name] == "train":
        assert_each_iteration_once(run, done + 1)
        assert CliRunner().invoke(app, ["show", str(run.path), "--iteration", "1:"]).exit_code == 0
        assert settings_of(run.path)["guard.probes"] == (False if name.startswith("9cf091f") else "auto")


@pytest.mark.parametrize("name", WITHOUT_CHECKPOINTS)
def test_a_run_that_kept_no_checkpoints_says_how_to_go_on(untouched, name):
    with pytest.raises(api.InputError, match=r"keeps no checkpoints\. Start a new run from it with model="):
        api.resume(untouched / name, iterations=9)


@pytest.mark.parametrize(("name", "start"), [("9cf091f/grpo-lora", api.train), ("1045b2e/sft", api.sft)])
def test_stored_settings_start_a_new_run(untouched, tmp_path, name, start):
    run = start(untouched / name / "config.yaml", out=tmp_path, iterations=1)
    assert formats(run.path) == (2, 2)
    assert_keeps_its_values(run.path, untouched / name)


def test_a_sweep_skips_a_finished_run(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("kleash.recipes.sweep.report", lambda out: out)
    folder, root = shutil.copytree(stored / "9cf091f/stale-critic", tmp_path / "seed-0"), stored / "9cf091f"
    settings = {
        **{"model": root / "model", "prompts": root / "rows.jsonl", "iterations": 4, "device": "cpu"},
        "reward": {"function": f"{root}/scorers.py:likes_a", "timeout": None},
        "rollout": {"workers": 0, "batch_size": 16, "max_new_tokens": 5, "max_staleness": 1},
        **{"eval": {"size": 16, "every": 2}, "kl": {"target": 0.1, "horizon": 16}, "ppo.lr": 3e-3},
    }
    assert api.sweep(settings, over={"seed": [0]}, out=tmp_path).runs["seed-0"].path == folder
    assert formats(folder) == (1, 1)
    with pytest.raises(api.InputError, match=r"holds a run with ppo\.loss=clip, not cispo"):
        api.sweep(settings, over={"seed": [0]}, out=tmp_path, ppo={"loss": "cispo"})


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_of_the_migration_loses_nothing(stored, copy, tmp_path, monkeypatch, caplog):
    """A killed process cleans nothing up, so the folder is copied as it is at each write, until both files are new."""
    old, folder, sync, killed = api.load_run(stored / "9cf091f/rollback"), copy("9cf091f/rollback"), os.fsync, []

    def copying(descriptor):
        killed.append(shutil.copytree(folder, tmp_path / f"killed-{len(killed)}"))
        if formats(folder) == (2, 2):
            raise Killed
        sync(descriptor)

    change = {"iterations": 9, "reward.weight": 2}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "fsync", copying)
        api.resume(folder, **change)
    states = {formats(left): left for left in reversed(killed)}
    assert set(states) == {(1, 1), (2, 1), (2, 2)}
    ends = []
    for left in states.values():
        assert (api.load_run(left).metrics, api.load_run(left).summary["best"]) == (old.metrics, old.summary["best"])
        caplog.clear()
        run = api.resume(left, **change)
        assert "scored again" in caplog.text
        assert_each_iteration_once(run, 9)
        ends.append((run.summary["end"], (left / "final/model.safetensors").read_bytes()))
    assert ends == ends[:1] * 3


def test_a_checkpoint_whose_evaluation_failed_is_unconcluded(copy):
    run = copy("9cf091f/stale-critic")
    checkpoints, summary = Checkpoints(run / "checkpoints"), json.loads((run / "summary.json").read_text())
    (run / "evaluations/000004.parquet").unlink()
    assert UNCONCLUDED not in checkpoints.newest().files  # the evaluation was made, and its file is lost
    (run / "summary.json").write_text(json.dumps(summary | {"end": summary["end"] | {"iteration": 2}}))
    assert UNCONCLUDED in checkpoints.newest().files


@pytest.mark.parametrize(("release", "position"), [("9cf091f", -1), ("1045b2e", -2)])
def test_a_reward_model_is_read_at_the_token_that_it_was_trained_at(untouched, release, position):
    folder = untouched / release / "reward"
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder)("b1:a<e>")["input_ids"]
    assert ids[-1] == model.config.pad_token_id
    expected = model.score(model.transformer(torch.tensor([ids])).last_hidden_state)[0, position].item()
    assert score(["b1:"], ["a<e>"], model=str(folder)).values == pytest.approx([expected], abs=1e-5)
