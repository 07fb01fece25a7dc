"""A batch of samples with the targets that stay fixed through the PPO epochs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..models.compute import to_device
from ..storage.samples import Sample, action_starts
from .ties import Signal

UNKNOWN = -torch.inf


@dataclass(frozen=True)
class TokenTargets:
    """All tensors are [actions]."""

    sampled_logprobs: Tensor
    old_logprobs: Tensor  # the same; or with importance weights the learner's own, and UNKNOWN until it has made them
    ref_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor
    kl_weights: Tensor  # β in the units of the advantages, or 0 if the KL is already inside them
    later_kl: Tensor  # the log-ratios of the actions still to come, summed; for the KL as a loss term

    def learn_old_logprobs(self, logprobs: Tensor) -> None:
        """In place. Until an update's first step, the policy is still the old one."""
        self.old_logprobs.copy_(self.old_logprobs.where(self.old_logprobs != UNKNOWN, logprobs))

    def map(self, change: Callable[[Tensor], Tensor]) -> "TokenTargets":
        return TokenTargets(*(change(getattr(self, part.name)) for part in fields(self)))


@dataclass(frozen=True)
class Experience:
    samples: list[Sample]
    groups: np.ndarray  # [samples]: the responses to one prompt have the same number
    episodes: np.ndarray  # [samples]: and so have the sequences of one response, which stand side by side
    targets: TokenTargets
    signal: Signal = field(default_factory=Signal)  # of the whole batch
    teaching: Sequence[int] = ()  # the whole batch's rows whose gradient is at full strength, and no noise of a tie

    @property
    def actions(self) -> int:
        return len(self.targets.advantages)

    @property
    def lengths(self) -> np.ndarray:
        """Each sample's number of actions."""
        return np.diff(self._starts)

    def on_each_action(self, values: np.ndarray) -> Tensor:
        """From [responses] to [actions], on the targets' device."""
        return to_device(values.repeat(self.lengths), self.targets.advantages.device)

    def response_means(self, values: Tensor) -> Tensor:
        """For each action, the mean over its response."""
        owners = self.on_each_action(np.arange(len(self.samples)))
        totals = values.new_zeros(len(self.samples)).index_add(0, owners, values)
        return totals[owners] / self.on_each_action(self.lengths)

    def __getitem__(self, rows: slice) -> "Experience":
        """Neighbouring rows, with no copy."""
        span = slice(self._starts[rows.start], self._starts[rows.stop])
        targets = self.targets.map(lambda tensor: tensor[span])
        return Experience(self.samples[rows], self.groups[rows], self.episodes[rows], targets)

    def actions_of(self, rows: np.ndarray) -> Tensor:
        return torch.tensor(np.concatenate([np.arange(self._starts[row], self._starts[row + 1]) for row in rows]))

    def have_gradient(self) -> np.ndarray:
        """[responses]: false for one with no advantage and no KL term. For targets on the CPU."""
        counts = (self.targets.advantages != 0) | (self.targets.kl_weights != 0)
        return np.logical_or.reduceat(counts.numpy(), self._starts[:-1])

    def select(self, rows: np.ndarray) -> "Experience":
        at, samples = self.actions_of(rows), [self.samples[row] for row in rows]
        return Experience(samples, self.groups[rows], self.episodes[rows], self.targets.map(lambda tensor: tensor[at]))

    def to(self, device: torch.device) -> "Experience":
        return replace(self, targets=self.targets.map(lambda tensor: tensor.to(device, non_blocking=True)))

    def minibatches(
        self, count: int, random: np.random.Generator, masked: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Their rows. The responses to one prompt stay side by side, so that it is computed once for them all.

        A response's sequences are never parted. `masked` is [responses].
        """
        firsts = np.unique(self.episodes, return_index=True)[1]
        rows = np.split(np.arange(len(self.samples)), firsts[1:])
        shuffled = np.argsort(random.permutation(self.groups.max() + 1)[self.groups[firsts]], kind="stable")
        shuffled = shuffled if masked is None else shuffled[~masked[shuffled]]
        return [np.concatenate([rows[at] for at in part]) for part in np.array_split(shuffled, count) if len(part)]

    @cached_property
    def _starts(self) -> list[int]:
        return action_starts(self.samples)
