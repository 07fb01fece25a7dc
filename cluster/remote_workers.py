"""The rollout workers on Ray, and the pools of any stages that run as services."""

from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any

from ..data.prompts import Shard
from ..storage.meter import counting
from ..storage.trajectories import Trajectories
from .actors import POLL_SECONDS
from .pool import ActorPool


class RemoteWorkers:
    def __init__(self, workers: ActorPool, services: Sequence[ActorPool]) -> None:
        self.pool = workers
        self.pools = [workers, *services]

    def submit(self, shard: Shard, weights: list[Any]) -> "_ShardPipeline":
        sampled = self.pool.submit(_kind(shard), "run_shard", shard, weights)
        return _ShardPipeline(shard, sampled, self.pools)

    def fast_paths(self) -> dict[str, Any]:
        return {model: paths for pool in self.pools for model, paths in pool.fast_paths.items()}

    def ready(self) -> int:
        return self.pool.count("ready")


def _kind(shard: Shard) -> str:
    """Each kind has its own deadline, so a slow task is not held to a quick one's."""
    return f"{shard.purpose.value} shard" + f" of the task {shard.task}" * bool(shard.task)


class _ShardPipeline:
    """The future of a shard that goes to a worker, and then through each service in order."""

    def __init__(self, shard: Shard, sampled: Future[Any], pools: Sequence[ActorPool]) -> None:
        self._shard = shard
        self._pools = pools
        of_task = (pool for pool in pools[1:] if shard.task in pool.role.spec.tasks)
        self._ahead = [pool for pool in of_task if pool.role.spec.applies_to(shard.purpose)]
        self._end: Future[Trajectories] = Future()
        self._stage = sampled
        sampled.add_done_callback(self._advance)

    def result(self) -> Trajectories:
        with counting(lambda: (self._pools[0].share(), 1)):
            while not wait([self._end], timeout=POLL_SECONDS).done:
                for pool in self._pools:
                    pool.check()
        return self._end.result()

    def cancel(self) -> None:
        self._end.cancel()
        self._stage.cancel()
        # A finished leg holds our callback. Without this, the cycle would keep the shard's results alive.
        self._stage = self._end

    def _advance(self, stage: Future[Any]) -> None:
        if stage.cancelled() or self._end.cancelled():
            return
        with suppress(InvalidStateError):  # cancelled just now
            if error := stage.exception():
                self._end.set_exception(error)
            elif self._ahead:
                kind = _kind(self._shard)
                self._stage = self._ahead.pop(0).submit(kind, "call", "annotate", self._shard, stage.result())
                self._stage.add_done_callback(self._advance)
            else:
                self._end.set_result(stage.result())
