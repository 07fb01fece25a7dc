"""Put the learner, the workers and the services on a cluster, and keep them at the size that is wanted."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

import ray

from ..config.cluster import ClusterSettings, Replicas, Service
from ..config.errors import InputError, RunError
from ..config.train import WorkerSettings
from ..learner.engine import LearnerSpec
from ..models.compute import Compute
from ..rollout_workers.worker import WorkerSpec
from ..storage.live import LiveRun, too_many_workers
from ..usercode.child import GRACE_SECONDS
from ..usercode.faults import TRIES
from .actors import POLL_SECONDS, ActorLostError, Role
from .deadlines import Deadlines
from .nodes import Cluster
from .pool import ActorPool
from .remote_learner import RemoteLearner
from .remote_workers import RemoteWorkers
from .resources import AUTO_CPUS, Demand, auto_workers, gpu_shares

log = logging.getLogger(__name__)


@contextmanager
def start_on_ray(
    worker: WorkerSpec | None,
    learner: LearnerSpec | None,
    demand: Demand,
    settings: ClusterSettings,
    compute: Compute,
    cluster: Cluster,
    live: LiveRun | None,
) -> Iterator[tuple[RemoteWorkers | None, RemoteLearner | None]]:
    """Returns once the learner and one actor of each pool are ready. The others join when they can."""
    shares = gpu_shares(demand, cluster.nodes(), compute.device)

    def role(name: str, spec: Any, asked: WorkerSettings | Replicas | Service, threads: int, *limits: float) -> Role:
        cpus = AUTO_CPUS if asked.cpus == "auto" else asked.cpus
        gpus = (shares.learner if spec is learner else shares.other) if asked.gpus == "auto" else asked.gpus
        placed = replace(compute if gpus else compute.on_cpu(), shares_node=True)
        return Role(name, spec, placed, threads, cpus, gpus, Deadlines(settings, *limits), cluster)

    with ExitStack() as stack:
        roles: list[Role] = []
        served = [stage for stage in worker.used_stages if stage.service.replicas] if worker else []
        if worker and demand.workers:
            # A service computes with the workers' thread count, so that it gives the same bits as their own copy.
            threads = int(demand.workers.threads)
            worker = replace(worker, stages=[stage for stage in worker.stages if not stage.service.replicas])
            limits = map(max, zip(*map(_time_limits, worker.by_task.values()), strict=True))
            roles.append(role("rollout worker", worker, demand.workers, threads, *limits))
            roles += [
                role(f"{stage.name} service", stage, stage.service, threads, stage.time_limit or 0) for stage in served
            ]
        pools, remote = [stack.enter_context(closing(ActorPool(role, settings))) for role in roles], None
        if learner and demand.learner:
            learning = role("learner", learner, demand.learner, int(demand.learner.threads))
            remote = RemoteLearner(learning, demand.learner, settings.max_wait, next(iter(pools), None))
            stack.callback(remote.close)
        scaler = _Scaler(demand, settings, pools, remote, cluster)
        if live:
            stack.enter_context(live.following(scaler.status))
        try:
            scaler.start([stage.service.replicas for stage in served])
        except ActorLostError as error:
            raise RunError(f"The run could not start: the {error}") from None
        yield RemoteWorkers(pools[0], pools[1:]) if pools else None, remote


def _time_limits(worker: WorkerSpec) -> tuple[float, float]:
    """All that users' code may take for one shard; and one hung tool's time."""
    scoring, agent = sum(stage.time_limit or 0 for stage in worker.stages), worker.agent
    if not agent:
        return scoring, 0
    # Something may hang in every turn, and at an episode's start and end.
    return scoring + (worker.limits.turns + 2) * TRIES * (agent.timeout + GRACE_SECONDS), agent.timeout


class _Scaler:
    def __init__(
        self,
        demand: Demand,
        settings: ClusterSettings,
        pools: Sequence[ActorPool],
        learner: RemoteLearner | None,
        cluster: Cluster,
    ) -> None:
        """The workers' pool comes first, and then the services'."""
        self._demand, self._settings, self._cluster = demand, settings, cluster
        self._pools, self._learner = pools, learner
        self._wanted: int | str = demand.workers.workers or 1 if demand.workers else 0
        self._size = 0
        self._is_started = False
        self._pending_since: float | None = None

    def start(self, replicas: list[int]) -> None:
        """One of each kind is placed first, so that further workers can't crowd out what the run needs."""
        deadline = time.monotonic() + self._settings.placement_timeout
        if self._learner and not self._learner.group.is_placed(within=self._settings.placement_timeout):
            raise self._no_room()
        for pool in self._pools:
            pool.resize(1)
        while not self._all_have("starting", "ready"):
            if time.monotonic() > deadline:
                raise self._no_room()
        for pool, size in zip(self._pools[1:], replicas, strict=True):
            pool.resize(size)
        if self._pools:
            self._resize(is_asked=False)
            self._is_started = True
        if self._learner:
            self._learner.group.set_up(self._settings.max_wait)
        while not self._all_have("ready"):  # each actor's loading has a deadline of its own
            pass

    def status(self, request: int | str | None) -> dict[str, Any]:
        """Called a few times a second, with any new wish from `kleash scale`."""
        learners = [asdict(actor.member) for actor in self._learner.group.actors] if self._learner else []
        if not self._pools:
            return {"wanted": 0, "learners": learners}
        self._wanted = request or self._wanted
        if self._is_started:
            self._resize(is_asked=request is not None)
            self._mention_pending()
        members = self._pools[0].members()
        return {
            "wanted": self._wanted,
            "shards": self._demand.shards,
            "workers": [asdict(member) for member in members if member.state == "ready"],
            "pending": [asdict(member) for member in members if member.state != "ready"],
            "learners": learners,
            "services": [asdict(member) for pool in self._pools[1:] for member in pool.members()],
        }

    def _resize(self, is_asked: bool) -> None:
        workers, shards = self._pools[0], self._demand.shards
        if self._wanted == "auto":
            size = auto_workers(self._demand, self._cluster.nodes(), workers.role.compute.device)
        else:
            size = int(self._wanted)
        if size == self._size and not is_asked:
            return
        if self._size:
            log.info("Scaling from %d to %d rollout workers.", self._size, size)
        if size > shards:
            log.warning("%s", too_many_workers(size, shards))
        workers.resize(size)
        self._size = size

    def _mention_pending(self) -> None:
        pending = self._pools[0].count("pending")
        self._pending_since = (self._pending_since or time.monotonic()) if pending else None
        if self._pending_since and time.monotonic() - self._pending_since > 15:
            log.warning("%d of %d rollout workers are waiting for room on the cluster.", pending, self._size)
            self._pending_since = float("inf")

    def _all_have(self, *states: str) -> bool:
        for pool in self._pools:
            pool.check()
        if all(pool.count(*states) for pool in self._pools):
            return True
        time.sleep(POLL_SECONDS / 4)
        return False

    def _no_room(self) -> InputError:
        roles = [(len(self._learner.group.actors), self._learner.group.role)] if self._learner else []
        roles += [(1, pool.role) for pool in self._pools]
        needed = "; ".join(f"{n} × {role.name}, {role.cpus:g} CPUs and {role.gpus:g} GPUs" for n, role in roles)
        total, free = ray.cluster_resources(), ray.available_resources()
        has = " and ".join(f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))
        return InputError(
            f"The cluster could not place the run in {self._settings.placement_timeout:g} s. "
            f"Needed: {needed}. Available: {has}. Add a node, lower the cpus and gpus settings, "
            "or raise cluster.placement_timeout to wait for an autoscaler."
        )
