"""A request while the engine works on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from .pages import Page

GREEDY = -1.0  # in place of a random number: take the most likely token


@dataclass(eq=False)
class Past:
    """The pages of a sequence's first tokens, held between two turns. It is used once."""

    tokens: int
    pages: list[Page]


@dataclass(eq=False)
class Generation:
    prefix: Sequence[int]
    draws: np.ndarray  # a uniform number for each token that may be written: all the randomness there is
    stops: Callable[[list[int]], bool]  # whether the newest of the tokens written ends it
    past: Past | None = None  # before it runs, of the turn before; once it has ended, its own, if that was saved
    may_go_on: bool = False  # so its own past is worth saving
    pages: list[Page] = field(default_factory=list)  # while it runs
    known: int = 0  # how many of its tokens another generation had put into those, when it started
    # What it has written so far. What a run doesn't have is zero.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    kept_tokens: list[int] = field(default_factory=list)
    kept_logprob: list[float] = field(default_factory=list)
    stopped: bool = False

    @property
    def tokens(self) -> list[int]:
        return [*self.prefix, *self.ids]

    @property
    def cached_tokens(self) -> int:
        return len(self.prefix) + len(self.ids) - 1

    @property
    def tokens_left(self) -> int:
        return 0 if self.stopped else len(self.draws) - len(self.ids)

    def next_draws(self, count: int) -> np.ndarray:
        return self.draws[len(self.ids) : len(self.ids) + count]
