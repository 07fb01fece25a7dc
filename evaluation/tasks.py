"""Each task has answers and a guard of its own. A run has one policy, so here they decide together."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..config.tasks import about
from ..monitor.metrics import weighted_means
from ..storage.trajectories import Trajectories
from .answers import HeldOutAnswers
from .guard import Decision, Guard, Rollback, survives
from .verdict import HARMFUL

_WORST_FIRST = (*HARMFUL, "stalled", "unjudged", "held", "improved", None)


class TaskAnswers:
    """`HeldOutAnswers`, for evaluations that hold every task's responses."""

    def __init__(self, tasks: Mapping[str, HeldOutAnswers]) -> None:
        self._tasks = tasks
        self.needs_environments = any(answers.needs_environments for answers in tasks.values())

    def evaluate(self, version: int, stored: Trajectories | None = None) -> Trajectories:
        tasks = self._tasks.items()
        return Trajectories.join(answers.evaluate(version, stored and stored.of(task)) for task, answers in tasks)

    def compare_with(self, start: Trajectories) -> None:
        for task, answers in self._tasks.items():
            answers.compare_with(start.of(task))

    def has_prompts_of(self, evaluation: Trajectories) -> bool:
        return all(answers.has_prompts_of(evaluation.of(task)) for task, answers in self._tasks.items())

    def lacks_greedy_answers(self, evaluation: Trajectories) -> bool:
        return any(answers.lacks_greedy_answers(evaluation.of(task)) for task, answers in self._tasks.items())


class Guards:
    """Any task can stop the run, roll it back, or keep a state from being the best."""

    def __init__(self, guards: Mapping[str, Guard], weights: Mapping[str, float]) -> None:
        self._guards, self.weights, self._first = guards, weights, next(iter(guards.values()))
        self.has_seen = self._first.has_seen

    @property
    def best(self) -> int | None:
        return self._first.best

    def replay(self, files: Mapping[int, Path], rollbacks: Sequence[Rollback], best: Collection[int] = ()) -> None:
        for task, guard in self._guards.items():
            guard.replay(files, rollbacks, best, lambda file, task=task: Trajectories.read(file).of(task))

    def observe(self, iteration: int, responses: Trajectories) -> list[str]:
        best, guards = self.best, self._guards.items()
        findings = [
            about(task, text) for task, guard in guards for text in guard.observe(iteration, responses.of(task))
        ]
        if len(guards) > 1:  # each has chosen for itself
            is_sound = all(guard.is_sound(iteration) for _, guard in guards) and not self._is_harmed(iteration)
            best = iteration if best is None else self._ranked([best, iteration])[0] if is_sound else best
            for _, guard in guards:
                guard.best = best
        return findings

    def candidates(self, files: Mapping[int, Path], rollbacks: Sequence[Rollback]) -> list[int]:
        """Of stored evaluations, those that may be the best, in that order. It takes none of them in."""
        (seen := deepcopy(self)).replay(files, rollbacks)
        sound = (at for at in files if not any(guard.scores_at(at).is_exploited for guard in seen._guards.values()))
        return seen._ranked([at for at in sound if survives(at, rollbacks) and not seen._is_harmed(at)])

    def decide(self, iteration: int, beta: float) -> Decision:
        rollbacks = []
        for task, guard in self._guards.items():
            if (decision := guard.decide(iteration, beta)).stops:
                return decision
            if back := decision.rollback:
                rollbacks.append(replace(back, verdict=back.verdict + f" in the task {task}" * bool(task)))
        return Decision(rollback=max(rollbacks, key=lambda back: back.beta, default=None))

    def note(self, rollback: Rollback) -> None:
        for guard in self._guards.values():
            guard.note(rollback)

    def summary(self) -> dict[str, Any]:
        """The verdict is the worst task's. The figures are means over the tasks, by their weights."""
        tasks = {task: guard.summary() for task, guard in self._guards.items()}
        if "" in tasks:
            return tasks[""]
        ranked = sorted(tasks, key=lambda task: _WORST_FIRST.index(tasks[task]["verdict"]))
        worst, verdicts = tasks[ranked[0]], ", ".join(f"{task} {tasks[task]['verdict']}" for task in ranked)
        opening = [f"That is the verdict on the task {ranked[0]}, the worst of: {verdicts}."] * bool(worst["verdict"])
        summary = worst | {
            "verdict_task": worst["verdict"] and ranked[0],
            "evidence": [*opening, *worst["evidence"]],
            "warnings": {
                kind: about(task, text) for task in ranked[::-1] for kind, text in tasks[task]["warnings"].items()
            },
            "tasks": {task: its | {"held_out": self._guards[task].is_held_out} for task, its in tasks.items()},
        }
        for key in ("flagged_at", "exploited_at"):
            summary[key] = min((its[key] for its in tasks.values() if its[key] is not None), default=None)
        for key in (key for key in ("start", "end", "best") if worst[key]):
            summary[key] = self._together({task: its[key] for task, its in tasks.items()})
        return summary

    def _together(self, tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        exact = {"iteration": max, "prompts": sum, "verified": all}
        means = {task: {key: its[key] for key in its if key not in (*exact, "start")} for task, its in tasks.items()}
        first = next(iter(tasks.values()))
        found = {key: join(its[key] for its in tasks.values()) for key, join in exact.items() if key in first}
        if "start" in first:
            found["start"] = self._together({task: its["start"] for task, its in tasks.items()})
        return found | weighted_means(means, self.weights)

    def _is_harmed(self, iteration: int) -> bool:
        """A task alone loses its merit with its scores. In a mix, the others' gains would make up for that."""
        return len(self._guards) > 1 and any(guard.is_harmed(iteration) for guard in self._guards.values())

    def _ranked(self, iterations: list[int]) -> list[int]:
        """The best first. Tasks' scores have different units, so each counts in its own standard deviations."""
        merits = np.zeros((len(iterations), 2))
        for task, guard in self._guards.items():
            evaluations = list(map(guard.scores_at, iterations))
            own = np.array([each.merit(guard.objective.beta) for each in evaluations])
            if len(self._guards) > 1:
                for at, name in enumerate(("judge", "reward")):
                    scores = np.concatenate([each.scores[name] for each in evaluations])
                    own[:, at] /= (scores[np.isfinite(scores)].std() if np.isfinite(scores).any() else 0) or 1
                own[:, 0] = own[:, 0] if any(each.has_judge for each in evaluations) else own[:, 1]
            own[:, np.isinf(own).all(0)] = 0  # a score that it never has must not decide for the others
            merits += self.weights[task] * own
        return [iterations[at] for at in np.lexsort(-merits.T[::-1])]
