"""Long runs: many faults, and many iterations."""

import random
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress

import numpy as np
import psutil
import pytest
import ray
from ray._private.internal_api import get_memory_info_reply, get_state_from_address

from kleash.api import scale, status, train
from kleash.cluster.connection import connect
from support.models import save_causal
from support.rays import assert_all_end, descendants, reaches, started
from support.runs import KLEASH, assert_each_iteration_once, trajectories, wait_until, weights_hash, write_settings

pytestmark = pytest.mark.slow

FAULTS = 50


def strike(out, rng, struck):
    """One fault: most often a worker is killed or frozen, and sometimes the learner."""
    role, number = rng.choices(
        [
            ("workers", signal.SIGKILL),
            ("workers", signal.SIGSTOP),
            ("learner", signal.SIGKILL),
            ("learner", signal.SIGSTOP),
        ],
        weights=[6, 2, 2, 0.5],
    )[0]

    def targets():
        now = status(out)
        members = now["workers"] if role == "workers" else [now["learner"]]
        return [member["pid"] for member in members if member["state"] == "ready" and member["pid"] not in struck]

    pid = rng.choice(wait_until(targets, "something to strike"))
    with suppress(psutil.NoSuchProcess):  # it was being scaled away
        struck[pid] = psutil.Process(pid)
        struck[pid].send_signal(number)


@pytest.mark.parametrize("staleness", [0, 1])
def test_fifty_seeded_faults_in_one_run_change_no_weights(baseline, tmp_path, staleness):
    settings, expected = baseline(iterations=120, rollout={"max_staleness": staleness})
    rng, struck, due = random.Random(staleness), {}, threading.Semaphore(0)
    done, furthest = threading.Semaphore(1), [0]

    def saboteur():
        """Beside the run, so that faults land in the middle of shards, updates and checkpoints."""
        while len(struck) < FAULTS and due.acquire(timeout=300):
            time.sleep(rng.uniform(0, 0.15))
            strike(tmp_path, rng, struck)
            if rng.random() < 0.1:
                scale(tmp_path, rng.randint(2, 4))
            done.release()

    def pace(metrics):
        if metrics["iteration"] >= furthest[0] + 2 and thread.is_alive():
            furthest[0] = metrics["iteration"]
            assert done.acquire(timeout=200)
            due.release()

    (thread := threading.Thread(target=saboteur, daemon=True)).start()
    with connect("local"):
        run = train(
            settings,
            out=tmp_path,
            rollout={"workers": 3},
            cluster={"min_deadline": 2, "max_wait": 120},
            callbacks=[pace],
        )

    assert len(struck) == FAULTS
    assert weights_hash(run) == weights_hash(expected)
    assert trajectories(run) == trajectories(expected)
    assert_each_iteration_once(run, 120)
    assert_all_end(list(struck.values()))


def test_memory_stays_level_over_a_thousand_iterations_and_nothing_outlives_the_run(task, tmp_path):
    changes = {"iterations": 1000, "rollout": {"workers": 2, "max_staleness": 1}, "ppo.lr": 1e-5, "eval.every": 20}
    out, megabytes = tmp_path / "run", defaultdict(list)
    command = [
        *KLEASH,
        "train",
        write_settings(tmp_path / "t.yaml", task, {**changes, "checkpoint.every": 20}),
        f"out={out}",
    ]
    with started(command, tmp_path / "log") as driver:
        for iteration in range(200, 1000, 60):
            reaches(driver, out, iteration)
            now, family = status(out), descendants(driver.pid)
            pids = {"driver": driver.pid, "learner": now["learner"]["pid"], "worker": now["workers"][0]["pid"]}
            pids["raylet and object store"] = next(process.pid for process in family if process.name() == "raylet")
            for name, pid in pids.items():
                megabytes[name].append(psutil.Process(pid).memory_info().rss / 2**20)
        assert driver.wait(120) == 0
        assert_all_end(family, 5)
    for name, sizes in megabytes.items():
        print(f"{name}: {sizes[0]:.0f} MiB at iteration 200, {sizes[-1]:.0f} MiB at 980")
        assert np.median(sizes[-3:]) < 1.03 * np.median(sizes[:3]) + 5, name


def test_two_hundred_broadcasts_leave_the_object_store_bounded_and_spill_nothing(task, tmp_path):
    model = save_causal(tmp_path / "model", n_embd=128)  # too large for Ray to pass outside its store
    size, used = (model / "model.safetensors").stat().st_size, []

    def measure(_):
        store = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
        assert store.spilled_bytes_total == 0
        used.append(store.object_store_bytes_used)

    changes = {
        "iterations": 200,
        "rollout": {"workers": 2, "max_staleness": 1},
        "checkpoint.every": 50,
        "eval.every": 50,
    }
    train(task, model=model, out=tmp_path / "run", callbacks=[measure], **changes)
    print(f"most in the store: {max(used) / size:.1f} copies of the weights")
    assert size < max(used) < 5 * size
