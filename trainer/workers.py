"""The driver's side of the rollout workers: cut requests into shards, name each one's weights, gather the results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..data.prompts import Purpose, RolloutRequest, Shard
from ..rewards.spec import ScorerSpec
from ..rollout_workers.stages import ScoringSpec, with_totals
from ..rollout_workers.worker import WorkerSpec
from ..storage.checkpoints import Checkpoint
from ..storage.files import FileChunk
from ..storage.meter import counted
from ..storage.trajectories import Trajectories
from ..storage.trajectory import JUDGE
from .forfeits import with_forfeits
from .protocols import LearnerHandle, Publishing, ShardFuture, Version, WorkerPool, restore


def scorers_of(worker: WorkerSpec) -> list[ScorerSpec]:
    return [stage.scorer for stage in worker.stages if isinstance(stage, ScoringSpec)]


@dataclass(frozen=True)
class Pending:
    """Responses that the workers have been asked for."""

    shards: list[ShardFuture]
    with_rewards: Callable[[Trajectories], Trajectories]

    def result(self) -> Trajectories:
        try:
            responses = Trajectories.join(shard.result() for shard in counted(self.shards, len(self.shards)))
        finally:
            self.cancel()
        return self.with_rewards(responses)

    def cancel(self) -> None:
        for shard in self.shards:
            shard.cancel()


class Workers:
    """Those of a mix take their requests through `by_task`, so that each task is scored and judged by itself."""

    def __init__(self, pool: WorkerPool | None, spec: WorkerSpec, task: str = "") -> None:
        assert pool
        self.pool, self.model, self.scorers = pool, spec.model, scorers_of(spec)
        self._spec, self._task, self._shard_size = spec, task, int(spec.rollout.shard_size)
        # Version n is the policy after iteration n. A worker fetches one when a shard first asks for it.
        self.versions: dict[int, Version] = {}

    @cached_property
    def by_task(self) -> dict[str, "Workers"]:
        """They all have these `versions`."""
        tasks = {name: Workers(self.pool, spec, name) for name, spec in self._spec.by_task.items()}
        for workers in tasks.values():
            workers.versions = self.versions
        return tasks

    def submit(
        self,
        purpose: Purpose,
        iteration: int,
        version: int,
        requests: Sequence[RolloutRequest],
        given: Trajectories | None = None,
    ) -> Pending:
        """`given` responses are only scored, which needs no weights."""
        by_row = {request.row: request for request in requests}

        def rescore(name: str, responses: Trajectories) -> Trajectories:
            asked = [by_row[response.row] for response in responses]
            shards = self._shards(purpose if name == JUDGE else Purpose.PROBE, iteration, version, asked, responses)
            return Pending(shards, lambda scored: scored).result()

        def with_rewards(responses: Trajectories) -> Trajectories:
            if purpose in (Purpose.TRAIN, Purpose.EVALUATE):
                return with_forfeits(responses, self.scorers, rescore)
            return with_totals(responses, self.scorers)

        return Pending(self._shards(purpose, iteration, version, requests, given), with_rewards)

    def _shards(
        self,
        purpose: Purpose,
        iteration: int,
        version: int,
        requests: Sequence[RolloutRequest],
        given: Trajectories | None,
    ) -> list[ShardFuture]:
        size, shards = self._shard_size, []
        for at in range(0, len(requests), size):
            responses = given and given.where(np.arange(len(given)) // size == at // size)
            shard = Shard(purpose, iteration, version, requests[at : at + size], responses, self._task)
            shards.append(self.pool.submit(shard, [] if given else self.versions[version]))
        return shards


class TrainedPolicy(NamedTuple):
    """As the guard's evaluator sees it: a state that can be pinned, and one that the workers can answer with."""

    learner: LearnerHandle
    workers: Workers
    files: Callable[[Any], Iterator[FileChunk]]  # the learner's method that gives what is pinned

    def state(self) -> Iterator[FileChunk]:
        return self.learner.stream(self.files)

    def sample_from(self, version: int, state: Checkpoint | None = None) -> None:
        restore(self.learner, state)
        weights = self.learner.publish(Publishing.publish)
        self.workers.versions.clear()
        self.workers.versions[version] = weights
