"""The learner on Ray."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError

from ..config.errors import RunError
from ..config.train import ClusterSettings
from ..data.files import Piece
from ..data.trajectories import Trajectories
from ..data.updates import Update
from ..models.weights import Weights
from .actors import Actor, ActorLostError, Role, emptiest_node
from .pool import ActorPool
from .protocols import LearnerLostError

_PATIENCE_SECONDS = 20  # before workers are asked to make room for a new learner


class RemoteLearner:
    def __init__(self, role: Role, settings: ClusterSettings, workers: ActorPool) -> None:
        self._role = role
        self._settings = settings
        self._workers = workers
        self._overruns = 0
        self.actor = self._create()

    def update(self, iteration: int, trajectories: Trajectories) -> Update:
        return self._call("update", iteration, ray.put(trajectories))

    def publish(self) -> ray.ObjectRef:
        # A call's result belongs to the driver, and so outlives the learner's process.
        with self._watching():
            weights = self.actor.call_for_reference("call", "weights", kind="broadcast", overruns=self._overruns)
            self.actor.call("identify", kind="broadcast", overruns=self._overruns)  # did it live to make them?
            return weights

    def share(self, weights: Weights) -> ray.ObjectRef:
        return ray.put(weights)

    def fetch(self, weights: ray.ObjectRef) -> Weights:
        try:
            return ray.get(weights, timeout=self._settings.max_wait)
        except RayError:
            raise LearnerLostError("the node that held its weights is gone.") from None

    def checkpoint(self) -> Iterator[Piece]:
        with self._watching():
            yield from self.actor.stream("checkpoint", self._overruns)

    def export(self) -> Iterator[Piece]:
        with self._watching():
            yield from self.actor.stream("export", self._overruns)

    def restore(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._call("restore", piece)

    def replace(self) -> None:
        self.actor.end()
        self.actor = self._create()
        with self._watching():
            if not self.actor.is_placed(within=_PATIENCE_SECONDS):  # a pending worker may have taken its place
                workers = len(self._workers.members())
                self._workers.resize(0)
                is_placed = self.actor.is_placed(within=self._settings.max_wait)
                self._workers.resize(workers)
                if not is_placed:
                    raise RunError(f"The cluster has had no room for a new learner in {self._settings.max_wait:g} s.")
            self.actor.set_up(self._overruns)

    def close(self) -> None:
        self.actor.end()

    def _create(self) -> Actor:
        """By choice on the driver's node: the run can't outlive that node anyway, and checkpoints go there."""
        here = ray.get_runtime_context().get_node_id()
        fits = any(
            node.id == here and node.cores and node.gpus >= self._role.gpus for node in self._role.cluster.nodes()
        )
        return Actor(self._role, here if fits else emptiest_node(self._role, []))

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._watching():
            return self.actor.call("call", method, *arguments, kind=method, overruns=self._overruns)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except ActorLostError as error:
            self._overruns += error.overran
            raise LearnerLostError(f"the {error}") from None
