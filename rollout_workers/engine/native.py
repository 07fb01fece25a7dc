"""`rollout.engine=native`: the sampler that runs kleash's own engine, in the worker's process."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...models.checks import FastPaths
from ...models.compute import Compute
from ...models.frozen import load_frozen
from ...models.policy import Policy
from ...models.prepare import Use, prepare
from ...models.weight_sync import WeightLoader, Weights
from ..sampler import Completion, Request, SamplerSpec
from .engine import start_engine
from .generation import GREEDY, Generation, Past


class NativeSampler:
    def __init__(self, spec: SamplerSpec, compute: Compute) -> None:
        self._spec, rollout = spec, spec.rollout
        prepared = prepare(load_frozen(spec.model, compute), compute, Use(spec.lora, spec.seed))
        self.policy = Policy(prepared, spec.has_critic)
        self._weights = WeightLoader(self.policy, copies=compute.is_gpu)
        pool_tokens = None if rollout.kv_cache_tokens == "auto" else rollout.kv_cache_tokens
        self._engine = start_engine(self.policy, rollout.sampling, pool_tokens, spec.model.name, spec.turns)
        self._pasts: dict[int | None, Past] = {}  # by the key of their sequence

    def load(self, version: Sequence[Weights]) -> AbstractContextManager[None]:
        return self._weights.load(version)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        generations = self._engine.generate(map(self._generation, requests))
        for request, generation in zip(requests, generations, strict=True):
            if generation.past:
                self._pasts[request.sequence] = generation.past
        return list(map(self._completion, generations))

    def forget(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            if past := self._pasts.pop(sequence, None):
                self._engine.forget(past)

    def fast_paths(self) -> FastPaths:
        return self.policy.fast_paths

    def close(self) -> None:
        pass

    def _generation(self, request: Request) -> Generation:
        draws = request.seed.uniform(request.max_tokens) if request.seed else np.full(request.max_tokens, GREEDY)
        stops = partial(request.stops.are_met, self._tokenizer if request.stops.strings else None)
        may_go_on = request.may_go_on and request.sequence is not None
        return Generation(request.prefix, draws, stops, self._pasts.pop(request.sequence, None), may_go_on)

    def _completion(self, done: Generation) -> Completion:
        kept = (done.kept_tokens, done.kept_logprob) if self._spec.rollout.sampling.truncates else ((), ())
        return Completion(done.ids, done.logprobs, done.stopped, done.values if self._spec.has_critic else (), *kept)

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return self._spec.model.tokenizer()
