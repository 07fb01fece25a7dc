"""What the guard keeps of each evaluation."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ..monitor.intervals import problems_of
from ..monitor.metrics import Means, measures
from ..storage.trajectories import Trajectories, numbers
from ..storage.trajectory import AGENT_REWARD, JUDGE
from .changes import Change, paired_change


def exploit_in(responses: Trajectories) -> str | None:
    """The warning is stored beside the response that it quotes."""
    return next((response.exploit for response in responses if response.exploit), None)


def _lacks_a_score(responses: Trajectories) -> np.ndarray:
    """1 or 0. A None counts even where it can't be blamed: one that doesn't depend on the response never changes.

    But an agent that returns its answer never gives a reward, and that would hide whatever else goes unscored.
    """
    parts = ([score for name, score in each.scores.items() if name != AGENT_REWARD] for each in responses)
    return numbers(bool(each.forfeits) or None in scores for each, scores in zip(responses, parts, strict=True))


@dataclass(frozen=True)
class EvaluationScores:
    """One evaluation. Half of its prompts choose the best model, so the other half can measure that one fairly."""

    keys: np.ndarray  # which prompt each score belongs to
    problems: np.ndarray  # which of them are copies of each other
    scores: dict[str, np.ndarray]  # its `measures`
    means: Means
    choosing_half: Means
    other_half: Means
    other_prompts: int
    has_reward: bool
    has_judge: bool
    is_exploited: bool

    @staticmethod
    def of(iteration: int, responses: Trajectories) -> "EvaluationScores":
        prompts = [response.prompt_text for response in responses]
        repeats = defaultdict(count)
        keys = np.array([zlib.crc32(prompt.encode()) + (next(repeats[prompt]) << 32) for prompt in prompts])
        problems, chooses = problems_of(responses), problems_of(responses, fewest=2) % 2 == 0
        parts = responses, responses.where(chooses), responses.where(~chooses)
        means, choosing, other = (Means.of(iteration, part) for part in parts)
        scores = measures(responses) | {"unscored": _lacks_a_score(responses)}
        has = responses.has_reward, JUDGE in responses.scores(), bool(exploit_in(responses))
        return EvaluationScores(keys, problems, scores, means, choosing, other, len(set(problems[~chooses])), *has)

    @property
    def iteration(self) -> int:
        return self.means.iteration

    def with_objective(self, weights: Mapping[str, float]) -> "EvaluationScores":
        objective = np.sum([weight * self.scores[name] for name, weight in weights.items()], axis=0)
        return replace(self, scores=self.scores | {"objective": objective})

    def change_to(self, later: "EvaluationScores", name: str, risk: float, min_change: float) -> Change | None:
        """On the prompts that both have, which is all unless the data changed on a resume."""
        _, earlier, other = np.intersect1d(self.keys, later.keys, return_indices=True)
        before, after = self.scores[name][earlier], later.scores[name][other]
        return paired_change(before, after, risk, min_change, problems=later.problems[other])

    def merit(self, beta: float) -> tuple[float, float]:
        """The judge's score; and the training objective, where that is absent or tied."""
        half = self.choosing_half
        reward = half.reward if self.has_reward else 0
        objective = -np.inf if reward is None else reward - beta * (half.kl or 0)
        return -np.inf if half.judge is None else half.judge, objective
