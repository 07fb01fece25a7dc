"""Tools that take random times, killed workers and a killed driver change no weights."""

import os
import signal

import pytest

from kleash.api import resume, status, train
from support.rays import assert_all_end, descendants, reaches, started
from support.runs import KLEASH, assert_each_iteration_once, trajectories, wait_until, weights_hash, write_settings


@pytest.mark.slow
def test_killed_workers_and_a_killed_driver_give_the_calm_runs_weights(agent_task, tmp_path):
    calm, out = train(agent_task, iterations=30, out=tmp_path / "calm"), tmp_path / "run"
    file = write_settings(tmp_path / "t.yaml", agent_task, {"iterations": 30, "rollout.workers": 2})
    with started([*KLEASH, "train", file, f"out={out}"], tmp_path / "log") as driver:
        for iteration in (2, 8):
            reaches(driver, out, iteration)
            pid = wait_until(lambda: status(out)["workers"], "a worker")[0]["pid"]
            tools = descendants(pid)
            os.kill(pid, signal.SIGKILL)
            assert_all_end(tools)
        family = descendants(driver.pid)
        driver.kill()
        driver.wait()
        assert_all_end(family)
    assert status(out)["status"] == "killed"
    run = resume(out)
    assert weights_hash(run) == weights_hash(calm)
    assert trajectories(run).equals(trajectories(calm))
    assert_each_iteration_once(run, 30)
