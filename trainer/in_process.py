"""A worker and a learner that run in this process. Ray is never imported."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..cluster.allocator import release_free_memory
from ..cluster.resources import Demand
from ..data.prompts import Shard
from ..learner.engine import LearnerSpec
from ..models.checks import FastPaths
from ..models.compute import Compute, computing
from ..models.weight_sync import Weights
from ..rollout_workers.worker import WorkerSpec
from ..storage.live import LiveRun
from ..storage.trajectories import Trajectories


@contextmanager
def start_in_process(
    worker: WorkerSpec | None, learner: LearnerSpec | None, demand: Demand, compute: Compute, live: LiveRun | None
) -> Iterator[tuple["LocalWorkers | None", "LocalLearner | None"]]:
    with ExitStack() as stack:
        workers = handle = None
        if live:
            stack.enter_context(live.following(lambda _: {"wanted": 0}))
        if worker and demand.workers:
            workers = stack.enter_context(closing(LocalWorkers(worker, compute, int(demand.workers.threads))))
        if learner and demand.learner:
            handle = stack.enter_context(
                closing(LocalLearner(learner, compute, int(demand.learner.threads), demand.staleness))
            )
        yield workers, handle


@dataclass(frozen=True)
class _Deferred:
    result: Callable[[], Trajectories]

    def cancel(self) -> None:
        pass


class LocalWorkers:
    def __init__(self, spec: WorkerSpec, compute: Compute, threads: int) -> None:
        self._computing = partial(computing, compute, threads, spec.memory_advice)
        with self._computing():
            self._worker = spec.build(compute)

    def submit(self, shard: Shard, weights: list[Weights]) -> _Deferred:
        return _Deferred(lambda: self._run(shard, weights))

    def fast_paths(self) -> dict[str, FastPaths]:
        return self._worker.fast_paths()

    def ready(self) -> int:
        return 0

    def close(self) -> None:
        self._worker.close()
        del self._worker

    def _run(self, shard: Shard, weights: list[Weights]) -> Trajectories:
        with self._computing():
            return self._worker.run(shard, weights)


class LocalLearner:
    def __init__(self, spec: LearnerSpec, compute: Compute, threads: int, staleness: int) -> None:
        self._staleness = staleness
        self._computing = partial(computing, compute, threads, spec.memory_advice)
        with self._computing():
            self._learner = spec.build(compute)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with self._computing():
            return getattr(self._learner, method.__name__)(*arguments)

    def stream(self, method: Callable[..., Any]) -> Iterator[Any]:
        release_free_memory()  # so that a checkpoint's copies come instead of the update's memory, not on top
        return self.call(method)

    def publish(self, method: Callable[..., Any]) -> list[Weights]:
        """Only a version that is sampled after a later update needs a copy."""
        return [Weights.of(part.views()) if self._staleness else part for part in self.call(method)]

    def put(self, part: Weights) -> Weights:
        return part

    def get(self, reference: Weights) -> Weights:
        return reference

    def replace(self) -> None:
        raise AssertionError("a learner in the driver's process can't be lost without it")

    def close(self) -> None:
        """Gives the models' memory back, although the caller may still hold this handle."""
        del self._learner
        gc.collect()
        release_free_memory()
