"""A job's hold on its machines: Ray or this process, and the device."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..cluster.resources import Demand, Node, gpu_shares, local_node
from ..cluster.signals import Interrupts, catching_interrupts
from ..config.sections import CPU_PASS_TOKENS
from ..learner.engine import LearnerSpec
from ..models.compute import Compute, choose_device, without_gpus
from ..rollout_workers.worker import WorkerSpec
from ..storage.live import LiveRun
from ..storage.meter import Phase
from .in_process import start_in_process
from .protocols import WorkerPool
from .settings import RunSettings

if TYPE_CHECKING:
    from ..cluster.nodes import Cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Session:
    settings: RunSettings
    device: str
    nodes: list[Node]
    cluster: "Cluster | None"
    interrupts: Interrupts

    @contextmanager
    def actors(
        self, demand: Demand, worker: WorkerSpec | None, learner: LearnerSpec | None, live: LiveRun | None = None
    ) -> Iterator[tuple[WorkerPool | None, Any]]:
        """The workers and the learner's handle, each if it has a spec."""
        settings, tokens = self.settings, demand.pass_tokens if self.device == "cuda" else CPU_PASS_TOKENS
        compute = Compute(self.device, settings.precision, settings.deterministic, demand.compile is True, tokens)
        if worker and learner and 0 < gpu_shares(demand, self.nodes, self.device).learner < 1:
            worker = replace(worker, shares_gpu=True)
        if self.cluster:
            from ..cluster.on_ray import start_on_ray

            log.info("Loading the models on %s.", self.device)
            starting = start_on_ray(worker, learner, demand, settings.cluster, compute, self.cluster, live)
        else:
            log.info("Running in this process, without Ray. Loading the models on %s.", self.device)
            starting = start_in_process(worker, learner, demand, compute, live)
        with ExitStack() as stack:
            with Phase("loading"):
                actors = stack.enter_context(starting)
            yield actors


@contextmanager
def open_session(settings: RunSettings, demand: Demand) -> Iterator[Session]:
    with catching_interrupts() as interrupts, connected(settings) as cluster:
        if cluster:
            device = _device_on(cluster, settings, demand)
            nodes = cluster.nodes()
        else:
            device = choose_device(settings.device)
            nodes = [local_node(gpus=int(device == "cuda"))]
        yield Session(settings, device, nodes, cluster, interrupts)
    if interrupts.requested:
        raise KeyboardInterrupt


def _device_on(cluster: "Cluster", settings: RunSettings, demand: Demand) -> str:
    if settings.device == "cpu":
        return "cpu"
    cluster.survey_gpus(settings.cluster.max_wait)
    needed, nodes = _gpus_asked_for(settings.device, demand), cluster.nodes()
    may_grow = not (cluster.is_private or any(node.why_no_gpus for node in nodes))  # an autoscaler counts those GPUs
    if may_grow and sum(node.gpus for node in nodes) < needed:
        cluster.await_gpus(needed, settings.cluster)
    nodes = cluster.nodes()
    reasons = [f"{node.name}: {node.why_no_gpus}" for node in nodes if node.why_no_gpus]
    if not any(node.gpus for node in nodes):
        return without_gpus(settings.device, reasons)
    for reason in reasons:
        log.warning("Not using the GPUs on %s.", reason)
    return "cuda"


def _gpus_asked_for(device: str, demand: Demand) -> int:
    """The fewest that the run can start with, if its settings insist on GPUs."""
    if device != "cuda" and all(part.gpus in ("auto", 0) for part in (demand.learner, demand.workers) if part):
        return 0
    return max(demand.learners_on_gpus, 1)


def connected(*runs: RunSettings) -> AbstractContextManager["Cluster | None"]:
    """Ray, if any of these runs uses it. Inside the block they all find it started."""
    if not (address := next((run.cluster.address for run in runs if run.uses_ray), None)):
        return nullcontext()
    from ..cluster.connection import connect

    return connect(address)
