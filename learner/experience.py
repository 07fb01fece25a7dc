"""A batch of trajectories with the targets that stay fixed through the PPO epochs."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..models.packing import microbatches


@dataclass(frozen=True)
class TokenTargets:
    """All tensors are [tokens]."""

    old_logprobs: Tensor
    ref_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor
    later_kl: Tensor  # the log-ratios of the tokens still to come, summed; for the KL as a loss term


@dataclass(frozen=True)
class Experience:
    prompts: list[np.ndarray]
    responses: list[np.ndarray]
    targets: TokenTargets
    kl_weight: float  # β in the units of the advantages, or 0 if the KL is already inside them

    @property
    def tokens(self) -> int:
        return len(self.targets.advantages)

    def select(self, rows: np.ndarray) -> "Experience":
        starts = [0, *accumulate(len(response) for response in self.responses)]
        at = np.concatenate([np.arange(starts[row], starts[row + 1]) for row in map(int, rows)])
        index = torch.tensor(at, device=self.targets.advantages.device)
        targets = TokenTargets(*(getattr(self.targets, field.name)[index] for field in fields(TokenTargets)))
        return Experience(
            [self.prompts[row] for row in rows],
            [self.responses[row] for row in rows],
            targets,
            self.kl_weight,
        )

    def minibatches(self, count: int, random: np.random.Generator) -> Iterator["Experience"]:
        shuffled = random.permutation(len(self.responses))
        return (self.select(rows) for rows in np.array_split(shuffled, count) if len(rows))

    def microbatches(self, budget: int) -> Iterator["Experience"]:
        lengths = [len(prompt) + len(response) for prompt, response in zip(self.prompts, self.responses, strict=True)]
        return (self.select(np.arange(rows.start, rows.stop)) for rows in microbatches(lengths, budget))
