"""What a sampler is: token ids, a seed, a limit and stops go in, and ids with their log-probs come out.

A new kind is a file with a class that follows `Sampler`, and a line in `ENGINES`.
"""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..config.errors import InputError
from ..config.sections import LoraSettings
from ..config.train import WorkerSettings
from ..data.order import Stream, generator
from ..models.checks import FastPaths
from ..models.compute import Compute
from ..models.policy import Policy
from ..models.source import ModelSource
from ..models.weight_sync import Weights

# The values of `rollout.engine`. Each class is imported only when it is used, and is called with (spec, compute).
ENGINES = {
    "native": "kleash.rollout_workers.engine.native:NativeSampler",
    "vllm": "kleash.rollout_workers.vllm.sampler:VllmSampler",
}


class Seed(NamedTuple):
    """A request's position in its run, which is all that its randomness may depend on."""

    run: int  # the setting `seed`
    stream: Stream
    iteration: int
    row: int
    sample: int
    turn: tuple[int, ...] = ()  # which of an episode's

    def uniform(self, count: int) -> np.ndarray:
        return generator(self.run, self.stream, self.iteration, self.row, self.sample, *self.turn).random(count)


class Stops(NamedTuple):
    """A completion ends with the token that is one of `ids`, or that completes one of `strings`."""

    ids: tuple[int, ...] = ()
    strings: tuple[str, ...] = ()

    def are_met(self, tokenizer: PreTrainedTokenizerBase | None, written: list[int]) -> bool:
        """By the newest token. Only strings need the tokenizer."""
        if written[-1] in self.ids:
            return True
        if not self.strings:
            return False
        assert tokenizer is not None
        # Every token holds at least a byte, so a new stop string lies within this many.
        window = max(len(stop.encode()) for stop in self.strings) + 1
        tail = str(tokenizer.decode(written[-window:], clean_up_tokenization_spaces=False))
        return any(stop in tail for stop in self.strings)


class Request(NamedTuple):
    prefix: list[int]
    max_tokens: int
    seed: Seed | None  # None takes the most likely token
    stops: Stops = Stops()
    # A sampler may use these to save work. The prefix is always whole, so it may also ignore them.
    sequence: int | None = None  # it starts with the prefix and completion of the last request with this key, if any
    may_go_on: bool = False  # another request with that key may follow


class Completion(NamedTuple):
    """Each list has an entry for each token. The last three are empty in a run that doesn't have those settings."""

    ids: list[int]  # at least one, and with the token that met a stop
    logprobs: list[float]  # in the distribution that was drawn from: after temperature, top-p and top-k
    stopped: bool  # by its stops, rather than at `max_tokens`
    values: Sequence[float] = ()  # a shared critic's
    kept_tokens: Sequence[int] = ()  # how many tokens top-p and top-k left to choose from
    kept_logprob: Sequence[float] = ()  # the log of those tokens' total probability


class Sampler(Protocol):
    @property
    def policy(self) -> Policy | None:
        """Its model, if that is in this process."""
        ...

    def load(self, version: Sequence[Weights]) -> AbstractContextManager[None]:
        """In this block it samples with these trained parameters. An empty version is the starting model."""
        ...

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One for each request, in their order."""
        ...

    def forget(self, sequences: Iterable[int]) -> None:
        """These will not go on, so whatever is kept for them can be freed."""
        ...

    def fast_paths(self) -> FastPaths: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class SamplerSpec:
    model: ModelSource
    rollout: WorkerSettings
    turns: int = 1  # the most requests in one sequence
    lora: LoraSettings = field(default_factory=LoraSettings)
    seed: int = 0  # for new adapters
    has_critic: bool = False  # a shared critic gives its values while the policy samples, if the sampler can
    shares_gpu: bool = False  # with the learner

    def build(self, compute: Compute) -> Sampler:
        check_engine(self.rollout.engine)
        start: Callable[[SamplerSpec, Compute], Sampler] = pkgutil.resolve_name(ENGINES[self.rollout.engine])
        return start(self, compute)


def check_engine(name: str) -> None:
    if name not in ENGINES:
        raise InputError(f"rollout.engine: there is no engine {name!r}. Choose from: {', '.join(ENGINES)}.")
