"""The few numbers that a run adapts as it goes."""

import math
from dataclasses import dataclass

import numpy as np

from ..config.train import KLSettings


def adapted_beta(beta: float, kl: float, responses: int, settings: KLSettings) -> float:
    """The proportional controller of Ziegler et al. (2019): β rises while the KL is above its target."""
    if settings.target is None:
        return beta
    error = min(max(kl / settings.target - 1, -0.2), 0.2)
    return beta * (1 + error * min(responses / settings.horizon, 1))


@dataclass(frozen=True)
class Moments:
    """The count, mean and variance of all scores so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, scores: np.ndarray) -> "Moments":
        count = self.count + len(scores)
        share, shift = len(scores) / count, float(scores.mean()) - self.mean
        within = (1 - share) * self.variance + share * float(scores.var())
        return Moments(count, self.mean + share * shift, within + share * (1 - share) * shift * shift)

    @property
    def spread(self) -> float:
        """The standard deviation, or 1 while all scores are equal."""
        return math.sqrt(self.variance) if self.variance > 1e-16 else 1.0
