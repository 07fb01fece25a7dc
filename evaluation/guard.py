"""The guard watches the evaluations. It returns decisions, and the driver acts on them."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config.guard import GuardSettings
from ..storage.scores import all_tie, first_success, middle, unit_of, without_outliers
from ..storage.trajectories import Trajectories
from .causes import why_rewards_tie
from .scores import EvaluationScores
from .symptoms import Profile, spreading_phrase, symptoms
from .verdict import ADVICE, EXPLOIT_ADVICE, HARMFUL, TEACHER_ADVICE, UNSCORED_ADVICE, Objective, Verdict, verdict_on

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rollback:
    iteration: int  # after which it happened
    to: int
    beta: float
    verdict: str
    evidence: list[str]

    def __str__(self) -> str:
        return (
            f"The run was {self.verdict}, so the guard went back from iteration {self.iteration} to {self.to}, "
            f"and raised β to {self.beta:.3g}."
        )


def survives(iteration: int, rollbacks: Sequence[Rollback]) -> bool:
    return not any(back.to < iteration <= back.iteration for back in rollbacks)


@dataclass(frozen=True)
class Decision:
    stops: bool = False
    rollback: Rollback | None = None


class Guard:
    def __init__(
        self,
        settings: GuardSettings,
        objective: Objective,
        iterations: int,
        is_held_out: bool,
        advice: Mapping[str, str] | None = None,
    ) -> None:
        self._settings, self.objective, self._iterations = settings, objective, iterations
        self._advice_for = advice or (ADVICE if objective.has_reward else TEACHER_ADVICE)
        self.is_held_out = is_held_out
        self._evaluations: list[EvaluationScores] = []
        self._verdicts: dict[int, Verdict | None] = {}
        self._profiles: dict[int, Profile] = {}  # of the start, the best and the latest evaluation only
        self._announced: set[str] = set()
        self._quoted_words: set[str] = set()
        self.rollbacks: list[Rollback] = []
        self.best: int | None = None

    @property
    def history(self) -> list[EvaluationScores]:
        """The evaluations that led to the present weights."""
        return [scores for scores in self._evaluations if survives(scores.iteration, self.rollbacks)]

    @property
    def verdict(self) -> Verdict | None:
        if len(history := self.history) < 2:
            return verdict_on(history, len(self.rollbacks), self._settings, self.objective)
        return self._verdicts[history[-1].iteration]

    def has_seen(self, iteration: int) -> bool:
        return iteration in self._verdicts

    def scores_at(self, iteration: int) -> EvaluationScores:
        return next(scores for scores in self._evaluations if scores.iteration == iteration)

    def is_harmed(self, iteration: int) -> bool:
        return bool((verdict := self._verdicts[iteration]) and verdict.name in HARMFUL)

    def is_sound(self, iteration: int) -> bool:
        """Whether that evaluation, the latest, may become the best."""
        will_be_undone = self._settings.action == "rollback" and self._cause(iteration)
        return not (will_be_undone or self._evaluations[-1].is_exploited or (self.verdict and self.verdict.escapes))

    def replay(
        self,
        files: Mapping[int, Path],
        rollbacks: Sequence[Rollback],
        best: Collection[int] = (),
        read: Callable[[Path], Trajectories] = Trajectories.read,
    ) -> None:
        """Take in a run's stored evaluations and rollbacks, in the order in which they happened."""
        after = {rollback.iteration: rollback for rollback in rollbacks}
        for iteration in sorted({*files, *after}):
            if iteration in files:
                self._take_in(iteration, read(files[iteration]), is_best=iteration in best)
            if iteration in after:
                self.note(after[iteration])

    def observe(self, iteration: int, responses: Trajectories) -> list[str]:
        """Take in a new evaluation, and return the findings that have not been announced yet."""
        self._take_in(iteration, responses, is_best=False)
        verdict, beta = self.verdict, self.objective.beta
        best, now = self._best_scores(), self._evaluations[-1]
        if not best or (now.merit(beta) > best.merit(beta) and self.is_sound(iteration)):
            self.best = iteration
        findings = {
            kind: text if kind == "exploit" else f"{text} This is a symptom, not proof."
            for kind, text in self._symptoms().items()
        }
        if verdict and verdict.name in HARMFUL:
            findings[verdict.name] = f"The run is {verdict.name}. {' '.join(verdict.evidence)}"
        if "phrase" in findings:  # the first to spread is often a harmless word
            start = self._profiles[self._evaluations[0].iteration]
            words = set(spreading_phrase(start, self._profiles[iteration]) or ())
            if words - self._quoted_words:
                self._announced.discard("phrase")
            self._quoted_words |= words
        new = [text for kind, text in findings.items() if kind not in self._announced]
        self._announced |= findings.keys()
        return new

    def decide(self, iteration: int, beta: float) -> Decision:
        """What to do after `iteration`, which trained with `beta`."""
        settings = self._settings
        if settings.action == "warn" or not (verdict := self._cause(iteration)):
            return Decision()
        if settings.action == "stop" or len(self.rollbacks) >= settings.rollbacks or self.best is None:
            spent = f", after {len(self.rollbacks)} rollbacks" if self.rollbacks else ""
            if iteration < self._iterations:
                log.warning("Iteration %d: the guard stops the run%s.", iteration, spent)
            return Decision(stops=True)
        beta = max(beta, *(back.beta for back in self.rollbacks[-1:]), 0.0)
        spread = _reward_spread(self.history, unit_of(self.objective.beta))
        raised = max(settings.beta_factor * beta, settings.beta_floor * spread)
        return Decision(rollback=Rollback(iteration, self.best, raised, verdict.name, verdict.evidence))

    def note(self, rollback: Rollback) -> None:
        self.rollbacks.append(rollback)
        self._announced.clear()

    def summary(self) -> dict[str, Any]:
        history, verdict = self.history, self.verdict
        return {
            "verdict": verdict.name if verdict else None,
            "evidence": self._evidence(verdict) if verdict else [],
            "advice": self._advice(verdict) if verdict else None,
            "warnings": self._symptoms(),
            "flagged_at": next(filter(self.is_harmed, self._verdicts), None),
            "exploited_at": next((scores.iteration for scores in self._evaluations if scores.is_exploited), None),
            "rollbacks": [asdict(rollback) for rollback in self.rollbacks],
            "start": asdict(history[0].means) if history else None,
            "end": asdict(history[-1].means) if history else None,
            "best": self._best_summary(),
        }

    def _take_in(self, iteration: int, responses: Trajectories, is_best: bool) -> None:
        self._evaluations.append(EvaluationScores.of(iteration, responses))
        self._verdicts[iteration] = verdict_on(self.history, len(self._evaluations) - 1, self._settings, self.objective)
        self.best = iteration if is_best else self.best
        kept = (self._evaluations[0].iteration, self.best)
        self._profiles = {number: profile for number, profile in self._profiles.items() if number in kept}
        self._profiles[iteration] = Profile(responses)

    def _cause(self, iteration: int) -> Verdict | None:
        """For the guard to act on that evaluation: a harmful verdict, or a warning of `guard.on`."""
        if not (verdict := self._verdicts.get(iteration)) or verdict.name in HARMFUL:
            return verdict
        kinds = ("exploit",) if self._settings.on is None else self._settings.on
        watched = {kind: text for kind, text in self._symptoms().items() if kind in kinds}
        return Verdict(f"warned of {' and '.join(watched)}", list(watched.values())) if watched else None

    def _advice(self, verdict: Verdict) -> str:
        if self.history[-1].is_exploited and verdict.name not in HARMFUL:
            return EXPLOIT_ADVICE
        if verdict.escapes:
            return UNSCORED_ADVICE
        if self.rollbacks and verdict.name == "stalled":  # a looser leash would lead back to what was undone
            return "The guard undid what was learned. Resume with more iterations at its β, or fix the reward."
        rewards = np.concatenate([evaluation.scores["reward"] for evaluation in self._evaluations])
        if len(rewards := rewards[np.isfinite(rewards)]) and all_tie(rewards):
            why = why_rewards_tie(self._profiles[self._evaluations[-1].iteration].responses)
            return f"Every response got the reward {rewards[0]:zg}, and no learning rate helps with that. {why}"
        return self._advice_for[verdict.name]

    def _evidence(self, verdict: Verdict) -> list[str]:
        settings, count = self._settings, len(self._evaluations[-1].keys)
        prompts = "held-out prompts" if self.is_held_out else "prompts that were not held out"
        basis = (
            f"From {count} {prompts}. The intervals are paired, and hold with {settings.confidence:.0%} confidence "
            "however often the run is evaluated."
        )
        return [*verdict.evidence, *map(str, self.rollbacks), basis]

    def _symptoms(self) -> dict[str, str]:
        if len(history := self.history) < 2 or history[-1].iteration not in self._profiles:
            return {}
        start, now = (self._profiles[evaluation.iteration] for evaluation in (history[0], history[-1]))
        return symptoms(start, now, self.objective.kl_target)

    def _best_scores(self) -> EvaluationScores | None:
        return next((scores for scores in self._evaluations if scores.iteration == self.best), None)

    def _best_summary(self) -> dict[str, Any] | None:
        if not (best := self._best_scores()):
            return None
        return {
            **asdict(best.other_half),
            "verified": best.other_half.judge is not None and self.is_held_out,
            "prompts": best.other_prompts,
            "start": asdict(self._evaluations[0].other_half),
        }


def _reward_spread(history: Sequence[EvaluationScores], unit: float) -> float:
    """The starting model's, unless all its rewards were alike. If they always were, `unit`, or else their size."""
    given = (evaluation.scores["reward"][np.isfinite(evaluation.scores["reward"])] for evaluation in history)
    size = 0.0
    for rewards in filter(len, given):
        usual = middle(rewards, 0.99)
        tamed = without_outliers(rewards, usual, max(unit, first_success(rewards, usual[1])))
        if not all_tie(tamed):
            return float(tamed.std())
        size = max(size, float(np.abs(rewards).max()))
    return unit or size or 1.0
