"""The engine: `add(request)`, then `step()` until it comes back. The scheduler decides, and a runner computes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch

from ...config.errors import InputError, RunError
from ...config.train import Sampling
from ...models.checks import UnsuitedError
from ...models.policy import Policy
from ...models.trial import trial_ids
from ...storage.samples import Sample
from .plain_runner import PlainRunner
from .pool_runner import PoolRunner
from .requests import Past, Request, Response
from .scheduler import Scheduler


class Runner(Protocol):
    """`prefill` and `decode` return what `sampling.draw` gave at each step: [steps, DRAWN, rows]."""

    @property
    def refills(self) -> bool:
        """Whether rows can join while others are running."""
        ...

    @property
    def most_steps(self) -> int: ...

    def reserve(self, slots: int, slot_tokens: int) -> None:
        """Get ready for a new batch. No row is running."""
        ...

    def prefill(self, responses: Sequence[Response], first_slot: int) -> np.ndarray: ...

    def decode(self, responses: Sequence[Response], steps: int) -> np.ndarray: ...

    def save(self, slot: int, tokens: int) -> Past | None:
        """A copy of the slot's first tokens, if `prefill` can go on from one."""
        ...

    def keep(self, sources: list[int]) -> None:
        """Slot i goes on with the row that was in slot `sources[i]`. The other rows have ended."""
        ...


class Engine:
    def __init__(self, runner: Runner, pool_tokens: int | None = None, past_tokens: int | None = None) -> None:
        self._runner, self._new_scheduler = runner, partial(Scheduler, pool_tokens, runner.refills, past_tokens)
        self._scheduler = self._new_scheduler()

    def add(self, request: Request) -> Response:
        """The response is empty until `step` fills it."""
        return self._scheduler.add(request)

    @property
    def is_busy(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    @torch.no_grad()
    def step(self) -> list[Response]:
        """Start waiting requests if there is room, or else continue the running ones. Returns those that ended."""
        scheduler, runner = self._scheduler, self._runner
        first_slot = len(scheduler.running)
        if responses := scheduler.admit():
            if first_slot == 0:
                runner.reserve(scheduler.slots, scheduler.slot_tokens)
            drawn = runner.prefill(responses, first_slot)
            for past in filter(None, (response.request.past for response in responses)):
                past.forget()
        elif responses := scheduler.running:
            drawn = runner.decode(responses, scheduler.steps(runner.most_steps))
        else:
            return []
        for response, own in zip(responses, drawn.transpose(2, 0, 1).tolist(), strict=True):
            _extend(response, own)
        self._save_pasts()
        ended, sources = scheduler.retire()
        runner.keep(sources)
        return ended

    def generate(self, requests: Iterable[Request]) -> list[Response]:
        """Run these requests to their end. The responses are in the same order."""
        responses = [self.add(request) for request in requests]
        try:
            while self.is_busy:
                self.step()
        finally:  # after a fault, nothing of this batch may linger in the next
            self._scheduler = self._new_scheduler()
        return responses

    def _save_pasts(self) -> None:
        scheduler = self._scheduler
        for slot, response in enumerate(scheduler.running):
            if response.request.may_go_on and not response.tokens_left and scheduler.has_room_to_save(response):
                response.past = self._runner.save(slot, response.cached_tokens)
                scheduler.pasts.update(filter(None, [response.past]))


def _extend(response: Response, drawn: list[list[float]]) -> None:
    for token, logprob, value, kept_tokens, kept_logprob in drawn:
        if not math.isfinite(logprob):
            raise RunError("The policy's logits are not finite. Lower ppo.lr, or set precision=fp32.")
        response.ids.append(int(token))
        response.logprobs.append(logprob)
        response.values.append(value)
        response.kept_tokens.append(int(kept_tokens))
        response.kept_logprob.append(kept_logprob)
        if response.request.stops(response.ids):
            response.stopped = True
            return


def start_engine(policy: Policy, sampling: Sampling, pool_tokens: int | None, name: str, turns: int = 1) -> Engine:
    """With the fastest runner whose samples have the log-probs that the learner would give them.

    With several `turns`, half of `pool_tokens` is for what is saved between them.
    """
    paths, is_bf16 = policy.fast_paths, policy.compute.uses_bf16

    def passes(path: str, runner: Callable[[], Runner], tolerance: float) -> bool:
        return paths.attempt(path, lambda: _check(runner(), policy, tolerance, turns > 1))

    # A graph must be able to record top-p and top-k too. These keep nearly all, so that the log-probs can be compared.
    trial = Sampling(1.0, 1 - 1e-9) if sampling.truncates else Sampling()
    tolerance = 0.15 if is_bf16 else 1e-3
    if not policy.trunk.kernels:
        paths.off("kv_pool", "it needs shared_prompts")
    elif passes("kv_pool", lambda: PoolRunner(policy, Sampling(), False), tolerance):
        replays = policy.compute.is_gpu and passes("cuda_graphs", lambda: PoolRunner(policy, trial, True), tolerance)
        share = pool_tokens and math.ceil(pool_tokens / min(turns, 2))
        return Engine(PoolRunner(policy, sampling, replays), share, share)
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
    """Three slots for five requests of unequal lengths, so that rows also move and are refilled."""
    ids = trial_ids(policy.model, 5).tolist()
    shapes = [(ids[:1], 2), (ids[1:4], 4), (ids[1:4], 4), (ids[3:], 3), (ids[4:], 2)]
    engine, request = Engine(runner, pool_tokens=18), partial(Request, stops=lambda _: False)
    responses = engine.generate(request(own, np.linspace(0.2, 0.8, size), may_go_on=goes_on) for own, size in shapes)
    responses += engine.generate(
        request([*own.request.prefix, *own.ids, ids[0]], np.full(2, 0.5), past=own.past)
        for own in responses[: 2 * goes_on]
    )
    recomputed = policy.log_probs([Sample.of(own.request.prefix, own.ids) for own in responses], 1.0).cpu().numpy()
    gap = np.abs(recomputed - np.concatenate([response.logprobs for response in responses])).mean()
    if not gap <= tolerance:
        raise UnsuitedError(f"log-probs differ from those of a whole pass by {gap:.2g}, and {tolerance:g} is allowed")
