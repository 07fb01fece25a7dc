"""The sampler: it keeps a server running, with the version of the weights that is asked for."""

import gc
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from ...config.errors import InputError, RunError
from ...data.order import Stream
from ...models.checks import FastPaths
from ...models.compute import Compute
from ...models.frozen import load_frozen
from ...models.policy import Policy
from ...models.prepare import prepare
from ...models.trial import trial_ids
from ...models.weight_sync import Weights
from ...storage.meter import counted
from ...storage.samples import Sample
from ..sampler import Completion, Request, SamplerSpec, Seed
from .command import launch
from .completions import complete
from .server import Server, ServerLostError
from .weights import written

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_TRIES = 3
_MOST_REQUESTS = 512  # at once. Each takes a thread and a socket


class VllmSampler:
    policy = None

    def __init__(self, spec: SamplerSpec, compute: Compute) -> None:
        self._spec, self._compute, self._tokenizer = spec, compute, spec.model.tokenizer()
        self._sleeps = spec.shares_gpu and compute.is_gpu
        self._version: Sequence[Weights] = ()
        self._loaded: list[str] | None = None  # the stamps of the version that the server has
        self._is_asleep = False
        self._server = Server()
        self._folder = self._server.folder / "model"
        with ExitStack() as stack:
            stack.callback(self.close)
            self._check()
            stack.pop_all()
        gc.collect()  # the check's model

    @contextmanager
    def load(self, version: Sequence[Weights]) -> Iterator[None]:
        """The server gets it with the first request."""
        self._version = version
        try:
            yield
        finally:
            self._version = ()
        if self._sleeps and not self._is_asleep:
            self._served(lambda: self._server.ask("POST /sleep?level=1"), version)
            self._is_asleep = True

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        return self._served(partial(self._generate, requests, self._spec.rollout.temperature), self._version)

    def forget(self, sequences: Iterable[int]) -> None:
        """vLLM's prefix cache finds an episode's earlier turns by their tokens, and evicts them by itself."""

    def fast_paths(self) -> FastPaths:
        return FastPaths()

    def close(self) -> None:
        self._server.close()

    def _served(self, work: Callable[[], Result], version: Sequence[Weights], tries: int = _TRIES) -> Result:
        """By a server that is awake and has this version. If that is lost, another does all of it again."""
        try:
            self._get_ready(version)
            return work()
        except BaseException as error:
            self._server.stop()  # no request of this batch may linger in the next
            if not isinstance(error, ServerLostError):
                raise
            if tries == 1:
                raise RunError(f"vLLM was lost {_TRIES} times in a row. {error}{self._server.last_words()}") from None
            log.warning("%s Starting another.", error)
        return self._served(work, version, tries - 1)

    def _get_ready(self, version: Sequence[Weights]) -> None:
        server, stamps = self._server, [part.stamp for part in version]
        if self._compute.is_gpu:
            torch.cuda.empty_cache()  # the server can't use what torch keeps in this process
        if not server.is_started:
            self._loaded, self._is_asleep = None, False
            # On zeros, so that the check fails if reloading leaves any weight out.
            with written(self._folder, self._spec, self._compute, None):
                server.start(*launch(self._spec, self._compute, self._folder))
        if self._is_asleep:
            server.ask("POST /wake_up")
            self._is_asleep = False
        if stamps != self._loaded:
            with written(self._folder, self._spec, self._compute, version):
                reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
                server.ask("POST /collective_rpc", reload)
            if not server.ask("POST /reset_prefix_cache")["success"]:
                raise ServerLostError("vLLM could not drop its prefix cache.")
            self._loaded = stamps

    def _generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        threads = ThreadPoolExecutor(_MOST_REQUESTS)
        try:
            futures = [threads.submit(complete, self._server, temperature, self._tokenizer, each) for each in requests]
            for future in counted(as_completed(futures), len(futures)):
                future.result()
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _check(self) -> None:
        """Its samples must have the log-probs that the learner would give them."""
        spec, compute, temperature = self._spec, replace(self._compute, compiles=False), 0.8
        policy = Policy(prepare(load_frozen(spec.model, compute), compute))
        ids = trial_ids(policy.model, 4).tolist()
        requests = [Request(ids[: 1 + row % 4], 4, Seed(0, Stream.EVALUATE, 0, row, 0)) for row in range(8)]
        with self.load(()):
            drawn = self._served(partial(self._generate, requests, temperature), ())
        samples = [Sample.of(request.prefix, each.ids) for request, each in zip(requests, drawn, strict=True)]
        recomputed = policy.log_probs(samples, temperature).cpu().numpy()
        gap = np.abs(recomputed - np.concatenate([each.logprobs for each in drawn])).mean()
        if not gap <= (tolerance := 0.15 if compute.uses_bf16 else 1e-3):
            raise InputError(
                f"vLLM's log-probs for {spec.model.name} differ from the learner's by {gap:.2g}, and {tolerance:g} is "
                "allowed. Check rollout.vllm.args, or set rollout.engine=native."
            )
