"""`rollout.workers=0`: the worker and the learner take turns in this process, and Ray is never imported."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from ..config.train import TrainSettings
from ..data.files import Piece
from ..data.prompts import Shard
from ..data.trajectories import Trajectories
from ..data.updates import Update
from ..learner.ppo import LearnerSpec, PPOLearner
from ..models.compute import Compute, using_threads
from ..models.weights import Weights
from ..rollout_workers.worker import RolloutWorker, WorkerSpec


@dataclass(frozen=True)
class _Deferred:
    result: Callable[[], Trajectories]

    def cancel(self) -> None:
        pass


class LocalWorkers:
    def __init__(self, worker: RolloutWorker, threads: int) -> None:
        self._worker = worker
        self._threads = threads
        self._loaded: Weights | None = None

    def submit(self, shard: Shard, weights: Weights) -> _Deferred:
        return _Deferred(lambda: self._run(shard, weights))

    def ready(self) -> int:
        return 0

    def _run(self, shard: Shard, weights: Weights) -> Trajectories:
        with using_threads(self._threads):
            if weights is not self._loaded:
                self._worker.load(weights)
                self._loaded = weights
            return self._worker.run(shard)


class LocalLearner:
    def __init__(self, learner: PPOLearner, threads: int) -> None:
        self._learner = learner
        self._threads = threads

    def update(self, iteration: int, trajectories: Trajectories) -> Update:
        with using_threads(self._threads):
            return self._learner.update(iteration, trajectories)

    def publish(self) -> Weights:
        return self._learner.weights()

    def share(self, weights: Weights) -> Weights:
        return weights

    def fetch(self, weights: Weights) -> Weights:
        return weights

    def checkpoint(self) -> Iterator[Piece]:
        return self._learner.checkpoint()

    def export(self) -> Iterator[Piece]:
        return self._learner.export()

    def restore(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._learner.restore(piece)

    def replace(self) -> None:
        raise AssertionError("a learner in the driver's process can't be lost without it")


@contextmanager
def start_in_process(
    worker: WorkerSpec, learner: LearnerSpec, settings: TrainSettings, compute: Compute
) -> Iterator[tuple[LocalWorkers, LocalLearner]]:
    with closing(worker.build(compute)) as built:
        yield (
            LocalWorkers(built, int(settings.rollout.threads)),
            LocalLearner(learner.build(compute), int(settings.learner.threads)),
        )
