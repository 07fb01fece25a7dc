"""The engine: `add(generation)`, then `step()` until it comes back. The scheduler decides, and a runner computes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from ...config.errors import InputError, RunError
from ...config.train import Sampling
from ...models.checks import UnsuitedError
from ...models.cpu.lean_layers import LeanLayer, can_be_lean
from ...models.parts import text_layers_of
from ...models.policy import Policy
from ...models.trial import trial_ids
from ...storage.meter import counting
from ...storage.samples import Sample
from .generation import Generation, Past
from .plain_runner import PlainRunner
from .pool_runner import PoolRunner
from .scheduler import Scheduler


class Runner(Protocol):
    """`prefill` and `decode` return what `sampling.draw` gave at each step: [steps, DRAWN, rows]."""

    @property
    def page_tokens(self) -> int | None:
        """None if it has no KV pool. Rows then can't join while others are running."""
        ...

    @property
    def most_steps(self) -> int: ...

    def prefill(self, generations: Sequence[Generation]) -> np.ndarray: ...

    def decode(self, generations: Sequence[Generation], steps: int) -> np.ndarray: ...

    def rest(self) -> None:
        """No row is running, and no page is held."""
        ...


class Engine:
    def __init__(self, runner: Runner, pool_tokens: int | None = None) -> None:
        self._runner, self._new_scheduler = runner, partial(Scheduler, pool_tokens, runner.page_tokens)
        self._scheduler = self._new_scheduler()

    def add(self, generation: Generation) -> None:
        self._scheduler.waiting.append(generation)

    def forget(self, past: Past) -> None:
        self._scheduler.forget(past)
        self._rest_if_idle()

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @torch.no_grad()
    def step(self) -> list[Generation]:
        """Start waiting generations if there is room, or else continue the running ones. Returns those that ended."""
        scheduler, runner = self._scheduler, self._runner
        if generations := scheduler.admit():
            drawn = runner.prefill(generations)
        elif scheduler.running:
            steps = scheduler.steps(runner.most_steps)
            drawn = runner.decode(generations := scheduler.running, steps)
        else:
            return []
        for generation, steps in zip(generations, drawn.transpose(2, 0, 1).tolist(), strict=True):
            _extend(generation, steps)
        ended = scheduler.retire()
        self._rest_if_idle()
        return ended

    def generate(self, waiting: Iterable[Generation]) -> list[Generation]:
        """Run these to their end, and return them in the same order."""
        generations = list(waiting)
        for generation in generations:
            self.add(generation)
        most = sum(generation.tokens_left for generation in generations)
        try:
            with counting(lambda: (most - sum(generation.tokens_left for generation in generations), most)):
                while self.is_busy:
                    self.step()
        except BaseException:  # nothing of this batch may linger in the next
            self._scheduler = self._new_scheduler()
            self._runner.rest()
            raise
        return generations

    def _rest_if_idle(self) -> None:
        if not self._scheduler.pages.held:
            self._runner.rest()


def _extend(generation: Generation, drawn: list[list[float]]) -> None:
    for token, logprob, value, kept_tokens, kept_logprob in drawn:
        if not math.isfinite(logprob):
            raise RunError("The policy's logits are not finite. Lower ppo.lr, or set precision=fp32.")
        generation.ids.append(int(token))
        generation.logprobs.append(logprob)
        generation.values.append(value)
        generation.kept_tokens.append(int(kept_tokens))
        generation.kept_logprob.append(kept_logprob)
        if generation.stops(generation.ids):
            generation.stopped = True
            return


def start_engine(policy: Policy, sampling: Sampling, pool_tokens: int | None, name: str, turns: int = 1) -> Engine:
    """With the fastest runner whose samples have the log-probs that the learner would give them."""
    paths, is_bf16 = policy.fast_paths, policy.compute.uses_bf16

    def passes(path: str, runner: Callable[[], Runner], tolerance: float) -> bool:
        return paths.attempt(path, lambda: _check(runner(), policy, tolerance, turns > 1))

    # A graph must be able to record top-p and top-k too. These keep nearly all, so that the log-probs can be compared.
    trial = Sampling(1.0, 1 - 1e-9) if sampling.truncates else Sampling()
    tolerance = 0.15 if is_bf16 else 1e-3
    pooled = partial(PoolRunner, policy, sampling=Sampling(), uses_graphs=False, page_tokens=2)
    if not policy.trunk.kernels:
        paths.off("kv_pool", "it needs shared_prompts")
    elif passes("kv_pool", pooled, tolerance):
        layers = text_layers_of(policy.model)
        if not (policy.compute.is_gpu or policy.compute.compiles) and layers and all(map(can_be_lean, layers)):
            lean = list(map(LeanLayer, layers))
            for layer in [] if passes("lean_layers", pooled, tolerance) else lean:
                layer.undo()
        replays = policy.compute.is_gpu and passes(
            "cuda_graphs", partial(pooled, sampling=trial, uses_graphs=True), tolerance
        )
        # Graphs must be recorded again whenever the pool grows, so for them it starts at its full size.
        return Engine(PoolRunner(policy, sampling, replays, pool_tokens=replays * (pool_tokens or 0)), pool_tokens)
    if policy.compute.is_gpu:
        paths.off("cuda_graphs", "it needs kv_pool")
    is_sound = passes("plain", lambda: PlainRunner(policy, Sampling()), 0.5 if is_bf16 else tolerance)
    reason = paths.pop("plain").removeprefix("off: ")
    if not is_sound:
        raise InputError(
            f"kleash can't sample from {name}, a {policy.model.config.model_type} model: "
            f"decoding with a KV cache fails ({reason})."
        )
    return Engine(PlainRunner(policy, sampling), pool_tokens)


def _check(runner: Runner, policy: Policy, tolerance: float, goes_on: bool) -> None:
    """Requests of unequal lengths, so that pages are shared and moved."""
    ids = trial_ids(policy.model, 5).tolist()
    shapes = [(ids[:1], 2), (ids[1:4], 4), (ids[1:4], 4), (ids[1:], 3), (ids[4:], 2)]
    engine, start = Engine(runner), partial(Generation, stops=lambda _: False)
    generations = engine.generate(
        start(prefix, np.linspace(0.2, 0.8, size), may_go_on=goes_on) for prefix, size in shapes
    )
    generations += engine.generate(
        start([*turn.prefix, *turn.ids, ids[0]], np.full(2, 0.5), past=turn.past) for turn in generations[: 2 * goes_on]
    )
    recomputed = policy.log_probs([Sample.of(turn.prefix, turn.ids) for turn in generations], 1.0).cpu().numpy()
    gap = np.abs(recomputed - np.concatenate([generation.logprobs for generation in generations])).mean()
    if not gap <= tolerance:
        raise UnsuitedError(f"log-probs differ from those of a whole pass by {gap:.2g}, and {tolerance:g} is allowed")
