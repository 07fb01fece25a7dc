"""Which setting a set of runs varies, and how each one's evaluations went."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from ...config.algorithms import ALGORITHM_KEYS
from ...config.layers import flattened
from ...config.sections import CommonSettings
from ...config.tasks import each_task
from ...config.train import CRITIC_KEYS, LearnerSettings, RolloutSettings
from ...config.traits import Sized, keys_with
from ...storage.run import Run, stored_settings
from ...storage.run_folder import RunFolder
from ...storage.trajectories import Trajectories, mean
from ..intervals import estimate
from ..metrics import by_problem, measures

Point = dict[str, Any]  # an evaluation: iteration, reward, kl, judge and the rest
# These count as swept only if nothing else is. An `auto` among them may have followed another setting.
_INCIDENTAL = (
    *(f"rollout.{key}" for key in keys_with(RolloutSettings, Sized)),
    *(f"learner.{key}" for key in keys_with(LearnerSettings, Sized)),
    *keys_with(CommonSettings, Sized),
    "seed",
)


@dataclass(frozen=True)
class SweptSetting:
    setting: str
    lines: dict[str, list[tuple[str, Run]]]  # for each choice of the other settings: this one's values, and the runs


def find_sweep(runs: Collection[Run]) -> SweptSetting | None:
    """The setting that takes the most values among runs which are otherwise alike, seeds apart."""
    trees, varied = [flattened(stored_settings(run)) for run in runs], differing_settings(runs)
    meant = [key for key in varied if key not in _INCIDENTAL and not _follows_algorithm(key, trees)]
    compared = meant or [key for key in _INCIDENTAL if key in varied][:1]
    sweeps = []
    for setting in compared:
        lines = defaultdict(list)
        for settings, run in zip(trees, runs, strict=True):
            others = ", ".join(f"{key}={_shown(settings.get(key))}" for key in compared if key != setting)
            lines[others].append((_shown(settings.get(setting)), run))
        if lines := {others: line for others, line in lines.items() if len(dict(line)) > 1}:
            sweeps.append(SweptSetting(setting, lines))
    return max(sweeps, key=lambda sweep: max(len(dict(line)) for line in sweep.lines.values()), default=None)


def _follows_algorithm(key: str, runs: list[dict[str, Any]]) -> bool:
    """Whether it is one of the algorithm's keys, and varies only with that; or follows the advantage."""
    leader = "ppo.advantage" if key == "ppo.epochs" else "algorithm"
    choices = {(_shown(settings.get(leader)), _shown(settings.get(key))) for settings in runs}
    return key in (*ALGORITHM_KEYS, *(f"ppo.{name}" for name in (*CRITIC_KEYS, "epochs"))) and len(choices) == len(
        dict(choices)
    )


def stretches(run: Run, task: str = "") -> Iterator[tuple[list[Point], bool]]:
    """A run's evaluations as lines to draw, each with whether it survived. A rollback leaves a dead end."""
    summary = each_task(run.summary)[task]
    files = RunFolder(run.path).response_files("evaluations")
    points = {summary[end]["iteration"]: summary[end] for end in ("start", "end") if summary[end]}
    points |= {iteration: _point(iteration, Trajectories.read(file).of(task)) for iteration, file in files.items()}
    points = dict(sorted(points.items()))
    for rollback in summary.get("rollbacks", []):
        dropped = [number for number in points if rollback["to"] < number <= rollback["iteration"]]
        yield [points.get(rollback["to"], {}), *(points.pop(number) for number in dropped)], False
    yield list(points.values()), True


def _point(iteration: int, responses: Trajectories) -> Point:
    measured = by_problem(responses, measures(responses) | responses.reward_parts())
    intervals = {name: estimate(values) for name, values in measured.items()}
    return {"iteration": iteration, "intervals": intervals} | {name: mean(values) for name, values in measured.items()}


def differing_settings(runs: Collection[Run]) -> dict[str, list[str]]:
    """For each key in which the runs differ, their values."""
    stored = [flattened(stored_settings(run)) for run in runs]
    values = {
        key: [_shown(tree.get(key)) for tree in stored] for settings in stored for key in settings if key != "out"
    }
    return {key: shown for key, shown in values.items() if len(set(shown)) > 1}


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
