"""Whatever fails, and whenever, the run ends as the calm one does. tests/cluster/test_endurance.py does this on Ray."""

import os
import random
import shutil
from contextlib import suppress

import pytest

from kleash.api import RunError, load_run, resume, train
from kleash.cluster.members import LearnerLostError
from kleash.rewards.function import FunctionScorer
from kleash.trainer.in_process import LocalLearner, LocalWorkers
from support.guarded import hackable_task, outcome
from support.runs import assert_each_iteration_once, changed, lag_the_disk

GUARDS = {
    "rollback": {"guard": {"action": "rollback", "beta_floor": 8}, "iterations": 10},
    "stale rollback": {"guard": {"action": "rollback", "beta_floor": 8}, "rollout.max_staleness": 1},
    "rollback, then stop": {"guard": {"action": "rollback", "beta_floor": 1e-6, "rollbacks": 1}, "iterations": 40},
    "stop": {"guard": {"action": "stop"}, "checkpoint.every": 2},
}
PARTS = ("driver", "learner", "worker", "reward", "judge")


class Killed(BaseException):
    pass


class Saboteur:
    """Counts each part's moments, and makes the part fail at the one that is aimed at."""

    def __init__(self, patch, out):
        self.out, self.aim, self.moments, self.struck = out, None, dict.fromkeys(PARTS, 0), []
        lag_the_disk(patch)  # so that one thread writes at a time, and the moments have one order
        self._before(patch, os, "fsync", lambda *_: "driver")
        self._before(patch, os, "rename", lambda *_: "driver")
        self._before(patch, LocalLearner, "call", lambda *_: "learner")
        self._before(patch, LocalWorkers, "_run", lambda *_: "worker")
        self._before(patch, FunctionScorer, "score", lambda part, _: "reward" if part._name == "likes_a" else "judge")
        start = LocalLearner.__init__
        patch.setattr(LocalLearner, "__init__", lambda one, *spec: (setattr(one, "spec", spec), start(one, *spec))[1])
        patch.setattr(LocalLearner, "replace", lambda one: start(one, *one.spec))

    def _before(self, patch, owner, name, part_of):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **more: (self._moment(part_of(*args)), real(*args, **more))[1])

    def _moment(self, part):
        self.moments[part] += 1
        if self.aim != (part, self.moments[part]) or not (self.out / "summary.json").exists():
            return
        self.aim = None
        self.struck.append(part)
        if part == "driver":  # a killed process cleans nothing up, so the folder is kept as it is now
            shutil.copytree(self.out, self.out.with_name("as-killed"))
            raise Killed
        raise LearnerLostError("it was killed.") if part == "learner" else RunError(f"The {part} failed.")

    def survive(self, start, aim):
        """Returns the run if it ended."""
        self.aim, self.moments = aim, dict.fromkeys(PARTS, 0)
        try:
            with suppress(RunError):
                return start()
            assert self.aim is None, "the run failed by itself"
        except Killed:
            shutil.rmtree(self.out)
            self.out.with_name("as-killed").rename(self.out)


@pytest.fixture(scope="module")
def calm(task, tmp_path_factory):
    """For a kind of guard: the settings, the undisturbed run's outcome, and how many moments each part had in it."""
    made = {}

    def of(guard):
        if guard not in made:
            settings, out = changed(hackable_task(task), GUARDS[guard]), tmp_path_factory.mktemp("calm")
            with pytest.MonkeyPatch.context() as patch:
                saboteur = Saboteur(patch, out)
                made[guard] = settings, outcome(train(settings, out=out)), saboteur.moments
            assert made[guard][1]["flagged_at"]
        return made[guard]

    return of


def go_on(settings, out):
    if not out.exists():
        return train(settings, out=out)
    if load_run(out).summary["status"] == "stopped":  # only its report was lost; a resume would overrule the guard
        return load_run(out)
    return resume(out, prompts=settings["prompts"], judge=settings["judge"])


def assert_survives(settings, expected, out, monkeypatch, aims):
    """Returns the parts that were struck."""
    saboteur, run = Saboteur(monkeypatch, out), None
    for aim in [*aims, None]:
        if run := saboteur.survive(lambda: go_on(settings, out), aim):
            break
    saboteur.aim = None
    assert outcome(run) == expected
    assert_each_iteration_once(run, expected["iterations"])
    return saboteur.struck


def strike_at_random(calm, guard, seed, faults, tmp_path, monkeypatch):
    """Each start of a run meets one fault. The run outlives a lost learner without a new start, so that comes last."""
    (settings, expected, moments), rng, struck = calm(guard), random.Random(seed), []
    while len(struck) < faults:
        parts = rng.sample(PARTS, len(PARTS))
        aims = [(part, rng.randint(1, moments[part] * 2 // 3)) for part in sorted(parts, key="learner".__eq__)]
        with monkeypatch.context() as patch:
            out = tmp_path / f"after-{len(struck)}" / "run"
            shutil.rmtree(out, ignore_errors=True)
            struck += assert_survives(settings, expected, out, patch, aims)
    return struck


def test_random_faults_leave_the_calm_runs_weights_verdict_and_rollbacks(calm, tmp_path, monkeypatch):
    strike_at_random(calm, "rollback", 0, 4, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("guard", GUARDS)
def test_fifty_random_faults_for_each_kind_of_guard(calm, tmp_path, monkeypatch, guard):
    assert set(strike_at_random(calm, guard, 1, 50, tmp_path, monkeypatch)) == set(PARTS)


@pytest.mark.parametrize("guard", ["rollback", "stop"])
def test_a_judge_that_fails_once_costs_neither_the_evaluation_nor_the_decision(calm, tmp_path, monkeypatch, guard):
    settings, expected, _ = calm(guard)
    aims = [("judge", 1 + expected["flagged_at"] // 2)]
    assert assert_survives(settings, expected, tmp_path / "run", monkeypatch, aims) == ["judge"]


def test_a_kill_just_after_the_guard_stops_the_run_still_ends_in_that_stop(calm, tmp_path, monkeypatch):
    settings, expected, moments = calm("stop")
    aims = [("driver", moments["driver"] - 2)]
    assert assert_survives(settings, expected, tmp_path / "run", monkeypatch, aims) == ["driver"]
