"""Put the learner, the workers and the services on a cluster, and keep them at the size that is wanted."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from typing import Any

import ray

from ..config.cluster import ClusterSettings, Replicas
from ..config.errors import InputError, RunError
from ..config.scorers import Service
from ..config.supervised import SupervisedSettings
from ..config.train import LearnerSettings, RolloutSettings, TrainSettings
from ..learner.ppo import PPOSpec
from ..learner.supervised import SupervisedSpec
from ..models.compute import Compute
from ..rollout_workers.stages import StageSpec
from ..rollout_workers.worker import WorkerSpec
from ..storage.live import LiveRun, too_many_workers
from .actors import POLL_SECONDS, ActorLostError, Role
from .deadlines import Deadlines
from .nodes import Cluster
from .pool import ActorPool
from .remote_learner import RemoteLearner
from .remote_workers import RemoteWorkers
from .resources import AUTO_CPUS, auto_workers, check_gpu_for_each, gpu_shares, shard_count

log = logging.getLogger(__name__)


@contextmanager
def start_on_ray(
    worker: WorkerSpec,
    learner: PPOSpec | SupervisedSpec | None,
    settings: TrainSettings,
    compute: Compute,
    cluster: Cluster,
    live: LiveRun | None,
) -> Iterator[tuple[RemoteWorkers, RemoteLearner | None]]:
    """Returns once the learner and one actor of each pool are ready. The others join when they can."""
    roles = _Roles(settings, compute, cluster)
    served = [stage for stage in worker.stages if stage.service.replicas]
    worker = replace(worker, stages=[stage for stage in worker.stages if not stage.service.replicas])
    with ExitStack() as stack:

        def pool(role: Role) -> ActorPool:
            return stack.enter_context(closing(ActorPool(role, settings.cluster)))

        workers = RemoteWorkers(
            pool(roles.make("rollout worker", worker, settings.rollout, worker.stages)),
            [pool(roles.make(f"{stage.name} service", stage, stage.service, [stage])) for stage in served],
        )
        remote = None
        if learner:
            role = roles.make("learner", learner, settings.learner, [])
            remote = RemoteLearner(role, settings.learner, settings.cluster.max_wait, workers.pool)
            stack.callback(remote.close)
        scaler = _Scaler(settings, workers, remote, cluster)
        if live:
            stack.enter_context(live.following(scaler.status))
        with _starting():
            scaler.start([stage.service.replicas for stage in served])
        yield workers, remote


@contextmanager
def start_learners_on_ray(
    learner: SupervisedSpec, settings: SupervisedSettings, compute: Compute, cluster: Cluster, live: LiveRun
) -> Iterator[RemoteLearner]:
    """For a run that has no rollout workers."""
    asked, waits = settings.learner, settings.cluster
    gpus = float(compute.is_gpu)
    if gpus:
        check_gpu_for_each(asked, cluster.nodes())
    role = _role("learner", learner, asked, int(asked.threads), gpus, compute, Deadlines(waits), cluster)
    remote = RemoteLearner(role, asked, waits.max_wait, None)
    with closing(remote), live.following(lambda _: {"wanted": 0, **_learner_status(remote)}):
        with _starting():
            if not remote.group.is_placed(within=waits.placement_timeout):
                raise _no_room([(asked.replicas, role)], waits)
            remote.group.set_up(waits.max_wait)
        yield remote


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except ActorLostError as error:
        raise RunError(f"The run could not start: the {error}") from None


def _role(
    name: str,
    spec: Any,
    asked: RolloutSettings | Replicas | Service,
    threads: int,
    auto_gpus: float,
    compute: Compute,
    deadlines: Deadlines,
    cluster: Cluster,
) -> Role:
    cpus = AUTO_CPUS if asked.cpus == "auto" else asked.cpus
    gpus = auto_gpus if asked.gpus == "auto" else asked.gpus
    compute = replace(compute if gpus else compute.on_cpu(), shares_node=True)
    return Role(name, spec, compute, threads, cpus, gpus, deadlines, cluster)


def _learner_status(learner: RemoteLearner | None) -> dict[str, Any]:
    members = [asdict(actor.member) for actor in learner.group.actors] if learner else []
    return {"learner": next(iter(members), None), "learners": members}


def _no_room(roles: Sequence[tuple[int, Role]], settings: ClusterSettings) -> InputError:
    needed = "; ".join(f"{n} × {role.name}, {role.cpus:g} CPUs and {role.gpus:g} GPUs" for n, role in roles)
    total, free = ray.cluster_resources(), ray.available_resources()
    has = " and ".join(f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s" for kind in ("CPU", "GPU"))
    return InputError(
        f"The cluster could not place the run in {settings.placement_timeout:g} s. "
        f"Needed: {needed}. Available: {has}. Add a node, lower the cpus and gpus settings, "
        "or raise cluster.placement_timeout to wait for an autoscaler."
    )


class _Roles:
    def __init__(self, settings: TrainSettings, compute: Compute, cluster: Cluster) -> None:
        self._settings = settings
        self._compute = compute
        self._cluster = cluster
        self._gpus = gpu_shares(settings, cluster.nodes(), compute.device)

    def make(
        self,
        name: str,
        spec: Any,
        asked: RolloutSettings | LearnerSettings | Service,
        stages: Sequence[StageSpec],
    ) -> Role:
        # A service computes with the workers' thread count, so that it gives the same bits as their own copy.
        threads = int((asked if isinstance(asked, LearnerSettings) else self._settings.rollout).threads)
        share = self._gpus.learner if isinstance(asked, LearnerSettings) else self._gpus.other
        agent = spec.agent if isinstance(spec, WorkerSpec) else None
        limits = sum(stage.time_limit or 0 for stage in stages) + (
            agent.time_limit(self._settings.turns) if agent else 0
        )
        deadlines = Deadlines(self._settings.cluster, limits, agent.timeout if agent else 0)
        return _role(name, spec, asked, threads, share, self._compute, deadlines, self._cluster)


class _Scaler:
    def __init__(
        self, settings: TrainSettings, workers: RemoteWorkers, learner: RemoteLearner | None, cluster: Cluster
    ) -> None:
        self._settings = settings
        self._workers = workers
        self._learner = learner
        self._cluster = cluster
        self._wanted: int | str = settings.rollout.workers or 1
        self._size = 0
        self._is_started = False
        self._pending_since: float | None = None

    def start(self, replicas: list[int]) -> None:
        """One of each kind is placed first, so that further workers can't crowd out what the run needs."""
        deadline = time.monotonic() + self._settings.cluster.placement_timeout
        if self._learner and not self._learner.group.is_placed(within=self._settings.cluster.placement_timeout):
            raise self._no_room()
        for pool in self._workers.pools:
            pool.resize(1)
        while not self._all_have("starting", "ready"):
            if time.monotonic() > deadline:
                raise self._no_room()
        for pool, size in zip(self._workers.pools[1:], replicas, strict=True):
            pool.resize(size)
        self._resize(is_asked=False)
        self._is_started = True
        if self._learner:
            self._learner.group.set_up(self._settings.cluster.max_wait)
        while not self._all_have("ready"):  # each actor's loading has a deadline of its own
            pass

    def status(self, request: int | str | None) -> dict[str, Any]:
        """Called a few times a second, with any new wish from `kleash scale`."""
        self._wanted = request or self._wanted
        if self._is_started:
            self._resize(is_asked=request is not None)
            self._mention_pending()
        members = self._workers.pool.members()
        return {
            "wanted": self._wanted,
            "shards": shard_count(self._settings),
            "workers": [asdict(member) for member in members if member.state == "ready"],
            "pending": [asdict(member) for member in members if member.state != "ready"],
            **_learner_status(self._learner),
            "services": [asdict(member) for pool in self._workers.pools[1:] for member in pool.members()],
        }

    def _resize(self, is_asked: bool) -> None:
        device, shards = self._workers.pool.role.compute.device, shard_count(self._settings)
        size = (
            auto_workers(self._settings, self._cluster.nodes(), device) if self._wanted == "auto" else int(self._wanted)
        )
        if size == self._size and not is_asked:
            return
        if self._size:
            log.info("Scaling from %d to %d rollout workers.", self._size, size)
        if size > shards:
            log.warning("%s", too_many_workers(size, shards))
        self._workers.pool.resize(size)
        self._size = size

    def _mention_pending(self) -> None:
        pending = self._workers.pool.count("pending")
        self._pending_since = (self._pending_since or time.monotonic()) if pending else None
        if self._pending_since and time.monotonic() - self._pending_since > 15:
            log.warning("%d of %d rollout workers are waiting for room on the cluster.", pending, self._size)
            self._pending_since = float("inf")

    def _all_have(self, *states: str) -> bool:
        for pool in self._workers.pools:
            pool.check()
        if all(pool.count(*states) for pool in self._workers.pools):
            return True
        time.sleep(POLL_SECONDS / 4)
        return False

    def _no_room(self) -> InputError:
        roles = [(self._settings.learner.replicas, self._learner.group.role)] if self._learner else []
        return _no_room(roles + [(1, pool.role) for pool in self._workers.pools], self._settings.cluster)
