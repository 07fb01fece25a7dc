import pytest

from kleash.api import InputError, RunError, sweep, train
from kleash.config.layers import split_values
from support.runs import kleash, weights_hash, write_settings

pytestmark = pytest.mark.usefixtures("blank_plots")

SHORT = {"iterations": 2, "eval.size": 0}


def test_each_combination_is_the_run_that_train_makes_and_finished_ones_are_skipped(task, tmp_path):
    over, out = {"kl.beta": [0, 0.5], "seed": [0, 1]}, tmp_path / "sweep"
    first = sweep(task, over={**over, "seed": [0]}, out=out, **SHORT).runs["beta-0_seed-0"]
    written = (first.path / "summary.json").stat().st_mtime_ns
    runs = sweep(task, over=over, out=out, **SHORT).runs
    assert list(runs) == ["beta-0_seed-0", "beta-0_seed-1", "beta-0.5_seed-0", "beta-0.5_seed-1"]
    assert (first.path / "summary.json").stat().st_mtime_ns == written
    alone = train(task, out=tmp_path / "alone", seed=1, kl={"beta": 0.5}, **SHORT)
    assert weights_hash(runs["beta-0.5_seed-1"]) == weights_hash(alone)
    with pytest.raises(InputError, match=r"holds a run with ppo\.lr=0\.003, not 0\.1"):
        sweep(task, over=over, out=out, ppo={"lr": 0.1}, **SHORT)
    with pytest.raises(InputError, match=r"holds a run with judge\.builtin=None"):
        sweep(task, over=over, out=out, judge="exact_match", **SHORT)
    older = {key: value for key, value in task.items() if key != "ppo"}  # as if the defaults had been 2 and 0.003
    assert sweep(older, over=over, out=out, **SHORT).runs.keys() == runs.keys()


def test_a_failed_run_costs_the_others_nothing_and_is_resumed_the_next_time(task, tmp_path):
    faults = [ZeroDivisionError]

    def reward(completions, trainer_state):
        if trainer_state.global_step == 1 and faults:
            raise faults.pop()
        return list(map(len, completions))

    with pytest.raises(RunError, match="1 of 2 runs failed"):
        sweep(task, over={"seed": [0, 1]}, out=tmp_path, reward=reward, **SHORT)
    assert (tmp_path / "seed-1" / "final").exists()
    runs = sweep(task, over={"seed": [0, 1]}, out=tmp_path, reward=reward, **SHORT).runs
    assert [(run.summary["status"], len(run.metrics)) for run in runs.values()] == [("finished", 2)] * 2


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({}, "nothing to sweep"),
        ({"kl.beta": [0, -1]}, "kl.beta=-1"),
        ({"seed": [1, 1]}, "same value twice"),
        ({"seed": 3}, "needs a list"),
        ({"rollout.max_new_tokens": [4, 64]}, "reads 64 tokens at most"),
    ],
)
def test_a_bad_value_is_found_before_the_first_run(task, tmp_path, over, message):
    with pytest.raises(InputError, match=message):
        sweep(task, over=over, out=tmp_path / "sweep")
    assert not list(tmp_path.iterdir())


def test_commas_in_lists_and_quotes_part_no_values():
    assert split_values('0,[a,b],"c,\\"d",{e: 1, f: 2}') == ["0", "[a,b]", '"c,\\"d"', "{e: 1, f: 2}"]


@pytest.mark.slow
def test_the_commands_start_ray_once_and_end_with_their_tables(task, tmp_path):
    file = write_settings(tmp_path / "t.yaml", task, {"rollout.workers": 1, "judge": "exact_match", "out": tmp_path})
    audited = kleash("audit", file, "audit.samples=4")
    assert (audited.returncode, "Hackable:" in audited.stdout) == (0, True), audited.stderr
    swept = kleash("sweep", file, "kl.beta=0,0.5", "iterations=2")
    assert (swept.returncode, swept.stderr.count("Started a private Ray")) == (0, 1), swept.stderr
    assert all(word in swept.stdout for word in ("beta-0 ", "beta-0.5 ", "verdict", "report.html"))
    assert "The sweep over kl.beta" in (tmp_path / "report.html").read_text()
