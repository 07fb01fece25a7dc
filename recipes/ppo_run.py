"""Start or continue a PPO run: connect, open the run folder, start the actors, and hand over to the driver."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..cluster.driver import Driver
from ..cluster.in_process import start_in_process
from ..cluster.interrupts import Interrupts, catching_interrupts
from ..cluster.protocols import Learner, WorkerPool
from ..cluster.resources import Node, local_cores, resolved
from ..config.errors import InputError
from ..config.loading import to_yaml
from ..config.train import TrainSettings
from ..data.checkpoints import Checkpoint
from ..data.files import write_file
from ..data.live import LiveRun
from ..data.prompts import Prompts
from ..data.run_folder import RunFolder
from ..models.compute import Compute, choose_device
from ..monitor.callbacks import Callback
from .plan import Plan, make_plan

if TYPE_CHECKING:
    from ..cluster.connection import Cluster

log = logging.getLogger(__name__)


def start_run(settings: TrainSettings, out: Path, prompts: Prompts, callbacks: Sequence[Callback]) -> None:
    plan = make_plan(settings, prompts, revisions={})
    summary = {"verdict": None, "start": None, "end": None, "best": None, "held_out": prompts.is_held_out}
    with (
        _session(settings, plan) as session,
        RunFolder.create(out, to_yaml(session.settings), {**summary, "inputs": plan.inputs()}) as folder,
        folder.noting_failure(),
        session.actors(folder) as actors,
    ):
        session.drive(folder, actors, None, callbacks)


def continue_run(
    settings: TrainSettings,
    folder: RunFolder,
    prompts: Prompts,
    checkpoint: Checkpoint | None,
    callbacks: Sequence[Callback],
) -> None:
    recorded = folder.run.summary["inputs"]
    plan = make_plan(settings, prompts, recorded["revisions"])
    _compare_inputs(recorded, plan)
    # The folder stays as it was until the actors are up: a resume that can't start changes nothing.
    with _session(settings, plan) as session, session.actors(folder) as actors, folder.noting_failure():
        log.info("Resuming %s after iteration %d.", folder.path, checkpoint.iteration if checkpoint else 0)
        write_file(folder.path / "config.yaml", to_yaml(session.settings))
        folder.update_summary(inputs=plan.inputs(), held_out=prompts.is_held_out)
        session.drive(folder, actors, checkpoint, callbacks)


def _compare_inputs(recorded: dict[str, Any], plan: Plan) -> None:
    now = plan.inputs()
    if now["model"] != recorded["model"]:
        raise InputError(
            f"{plan.model.name} is not the model that this run started from, and the KL is measured against "
            "that one. Put it back, or say where it is now with model=FOLDER."
        )
    for part, name in (("prompts", "prompts"), ("scorers", "scorers"), ("versions", "library versions")):
        if now[part] != recorded[part]:
            log.warning("The %s have changed since this run was last started; going on with the new ones.", name)


@dataclass(frozen=True)
class _Session:
    settings: TrainSettings
    plan: Plan
    compute: Compute
    cluster: "Cluster | None"
    interrupts: Interrupts

    @contextmanager
    def actors(self, folder: RunFolder) -> Iterator[tuple[WorkerPool, Learner]]:
        parts, live = (self.plan.worker, self.plan.learner, self.settings, self.compute), LiveRun(folder.path)
        log.info("Loading the models on %s.", self.compute.device)
        if self.cluster is None:
            with live.following(lambda _: {"wanted": 0}), start_in_process(*parts) as actors:
                yield actors
        else:
            from ..cluster.on_ray import start_on_ray

            with start_on_ray(*parts, self.cluster, live) as actors:
                yield actors

    def drive(
        self,
        folder: RunFolder,
        actors: tuple[WorkerPool, Learner],
        checkpoint: Checkpoint | None,
        callbacks: Sequence[Callback],
    ) -> None:
        plan = self.plan
        driver = Driver(self.settings, plan.prompts, plan.scorers, folder, *actors, callbacks, self.interrupts)
        with self.interrupts.deferred():
            status = driver.run(checkpoint)
        folder.update_summary(status=status)
        if status == "interrupted":
            log.warning("Saved. Continue with `kleash resume %s`.", folder.path)


@contextmanager
def _session(settings: TrainSettings, plan: Plan) -> Iterator[_Session]:
    with catching_interrupts() as interrupts, ExitStack() as stack:
        if settings.rollout.workers == 0:
            log.info("Running in this process, without Ray.")
            cluster, nodes, device = None, [Node("", local_cores(), 0)], choose_device(settings.device)
        else:
            from ..cluster.connection import connect

            cluster = stack.enter_context(connect(settings.cluster.address))
            nodes = cluster.nodes()
            device = choose_device(settings.device, sum(node.gpus for node in nodes))
        yield _Session(resolved(settings, nodes), plan, Compute(device, settings.precision), cluster, interrupts)
    if interrupts.requested:
        raise KeyboardInterrupt
