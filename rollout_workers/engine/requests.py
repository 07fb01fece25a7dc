"""What goes into the engine, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

GREEDY = -1.0  # in place of a random number: take the most likely token


@dataclass(eq=False)
class Past:
    """The keys and values of a sequence's first tokens, saved outside the pool between two turns. It is used once."""

    tokens: int
    layers: dict[Any, Any]  # the runner's own

    def forget(self) -> None:
        self.tokens, self.layers = 0, {}


@dataclass(frozen=True, eq=False)
class Request:
    prefix: Sequence[int]
    draws: np.ndarray  # a uniform number for each token that may be written: all the randomness there is
    stops: Callable[[list[int]], bool]  # whether the newest of the tokens written ends the response
    past: Past | None = None  # of the response that this one goes on from
    may_go_on: bool = False  # so its own past is worth saving

    @property
    def kv_tokens(self) -> int:
        """The most tokens that it can put into the KV cache. The last one written is never read."""
        return len(self.prefix) + len(self.draws) - 1


@dataclass(eq=False)
class Response:
    request: Request
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # a shared critic's; else zeros
    kept_tokens: list[int] = field(default_factory=list)  # how many tokens top-p and top-k left to choose from
    kept_logprob: list[float] = field(default_factory=list)  # the log of those tokens' total probability
    stopped: bool = False  # by its stop rule, rather than at the length limit
    past: Past | None = None  # if it may go on, and there was room

    @property
    def cached_tokens(self) -> int:
        return len(self.request.prefix) + len(self.ids) - 1

    @property
    def tokens_left(self) -> int:
        return 0 if self.stopped else len(self.request.draws) - len(self.ids)

    def next_draws(self, count: int) -> np.ndarray:
        return self.request.draws[len(self.ids) : len(self.ids) + count]
