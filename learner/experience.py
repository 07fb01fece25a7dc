"""A batch of trajectories with the targets that stay fixed through the PPO epochs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class TokenTargets:
    """All tensors are [tokens]."""

    old_logprobs: Tensor
    ref_logprobs: Tensor
    importance: Tensor  # corrects for a sampler that differs from the learner; else 1
    old_values: Tensor
    advantages: Tensor
    returns: Tensor
    kl_weights: Tensor  # β in the units of the advantages, or 0 if the KL is already inside them
    later_kl: Tensor  # the log-ratios of the tokens still to come, summed; for the KL as a loss term

    def __getitem__(self, tokens: Tensor | slice) -> "TokenTargets":
        return TokenTargets(*(getattr(self, field.name)[tokens] for field in fields(self)))


@dataclass(frozen=True)
class Experience:
    prompts: list[np.ndarray]
    responses: list[np.ndarray]
    groups: np.ndarray  # [responses]: those to one prompt have the same number
    targets: TokenTargets

    @property
    def tokens(self) -> int:
        return len(self.targets.advantages)

    def select(self, rows: np.ndarray | slice) -> "Experience":
        chosen, starts = np.arange(len(self.responses))[rows].tolist(), token_starts(self.responses)
        at = np.concatenate([np.arange(starts[row], starts[row + 1]) for row in chosen])
        return Experience(
            [self.prompts[row] for row in chosen],
            [self.responses[row] for row in chosen],
            self.groups[rows],
            self.targets[torch.tensor(at, device=self.targets.advantages.device)],
        )

    def minibatches(self, count: int, random: np.random.Generator) -> Iterator["Experience"]:
        """The responses to one prompt stay side by side, so that it is computed once for them all."""
        shuffled = np.argsort(random.permutation(self.groups.max() + 1)[self.groups], kind="stable")
        return (self.select(rows) for rows in np.array_split(shuffled, count) if len(rows))


def token_starts(responses: list[np.ndarray]) -> list[int]:
    """Where each response begins among the tokens of all, and where the last one ends."""
    return np.cumsum([0, *map(len, responses)]).tolist()
