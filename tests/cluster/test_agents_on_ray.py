"""Tools that take random times, killed workers and a killed driver change no weights."""

import os
import signal

import pytest

from kleash.api import resume, status, train
from support import outside
from support.rays import assert_all_end, descendants, reaches, started
from support.runs import (
    KLEASH,
    assert_each_iteration_once,
    changed,
    trajectories,
    wait_until,
    weights_hash,
    write_settings,
)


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


@pytest.mark.slow
def test_an_outside_agent_learns_and_its_delays_and_a_killed_worker_give_the_calm_runs_weights(agent_task, tmp_path):
    """A turn has room for one call, which earns 0.25. Only a call leads to the next of three turns."""
    agent = {"agent": f"{outside.__file__}:count", "tools": [], "environment": None, "reward": [], "algorithm": "grpo"}
    sizes = {"batch_size": 32, "shard_size": 16, "samples_per_prompt": 8, "max_new_tokens": 2}
    task = changed(agent_task, agent | {"iterations": 24, "rollout": sizes, "eval.every": 12})
    calm, out = train(task, out=tmp_path / "calm"), tmp_path / "run"
    rewards = [line["rollout/reward"] for line in calm.metrics]
    print(f"rewards: {rewards[::5]} {rewards[-1]}")
    assert (rewards[0] < 0.1, rewards[-1] > 0.6) == (True, True)
    file = write_settings(tmp_path / "t.yaml", task, {"rollout.workers": 2})
    with started([*KLEASH, "train", file, f"out={out}"], tmp_path / "log", env=os.environ | {"DELAY": "0.1"}) as driver:
        reaches(driver, out, 5)
        pid = wait_until(lambda: status(out)["workers"], "a worker")[0]["pid"]
        agents = descendants(pid)
        os.kill(pid, signal.SIGKILL)
        assert_all_end(agents)
        assert driver.wait() == 0
    assert weights_hash(out) == weights_hash(calm)
