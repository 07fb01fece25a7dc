"""Start or continue a PPO run: connect, open the run folder, start the actors, and run the loop."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.errors import InputError
from ..config.loading import to_yaml
from ..config.train import TrainSettings
from ..data.prompts import Prompts
from ..monitor.callbacks import Callback
from ..storage.checkpoints import Checkpoint
from ..storage.files import write_file
from ..storage.live import LiveRun
from ..storage.run_folder import RunFolder
from .defaults import compute_for, ppo_defaults
from .needs import Needs, as_planned
from .plan import Plan, check_same_inputs, make_plan
from .ppo_loop import PPOLoop
from .results import save_best, save_policy, write_report
from .session import Session, open_session
from .sizing import Place, check_fits, lay_out
from .stored_evaluations import note_outdated_scores, scores_differ, scoring_inputs

log = logging.getLogger(__name__)


def start_run(settings: TrainSettings, out: Path, prompts: Prompts, callbacks: Sequence[Callback]) -> None:
    plan = make_plan(settings.in_whole_groups(), prompts, revisions={})
    summary = {"verdict": None, "start": None, "end": None, "best": None, "held_out": prompts.is_held_out}
    with open_session(settings) as session:
        plan = _checked_for(session, plan)
        with (
            RunFolder.create(out, to_yaml(plan.settings), {**summary, "inputs": _inputs(plan)}) as folder,
            folder.noting_failure(),
        ):
            with _loop(session, plan, folder) as loop:
                status = loop.run(None, callbacks, session.interrupts)
            _finish(folder, plan, status)


def continue_run(
    settings: TrainSettings,
    folder: RunFolder,
    prompts: Prompts,
    checkpoint: Checkpoint | None,
    callbacks: Sequence[Callback],
    only_for_new_scorers: bool,
) -> None:
    recorded = folder.run.summary["inputs"]
    plan = make_plan(settings, prompts.dated(recorded.get("date")), recorded["revisions"])
    check_same_inputs(recorded, plan.inputs(), plan.model.name)
    has_new_scorers = scores_differ(recorded, _inputs(plan), folder)
    if only_for_new_scorers and not has_new_scorers:
        return
    with open_session(settings) as session:
        plan = _checked_for(session, plan)
        # The folder stays as it was until the actors are up: a resume that can't start changes nothing.
        with _loop(session, plan, folder) as loop, folder.noting_failure():
            log.info("Resuming %s after iteration %d.", folder.path, checkpoint.iteration if checkpoint else 0)
            if has_new_scorers:
                note_outdated_scores(recorded, plan.inputs(), folder)
            write_file(folder.path / "config.yaml", to_yaml(plan.settings))
            folder.update_summary(inputs=_inputs(plan), held_out=prompts.is_held_out)
            status = loop.run(checkpoint, callbacks, session.interrupts)
        with folder.noting_failure():
            _finish(folder, plan, status)


def _inputs(plan: Plan) -> dict[str, Any]:
    return {**plan.inputs(), "scoring": scoring_inputs(plan.settings)}


def size_run(settings: TrainSettings, prompts: Prompts) -> tuple[list[Place], TrainSettings]:
    """Where everything would go, and the settings with their defaults sized for these machines."""
    plan = make_plan(settings.in_whole_groups(), prompts, revisions={})
    with open_session(settings) as session:
        if not any(node.cores for node in session.nodes):
            raise InputError("The cluster has no node with CPUs yet, so there is nothing to plan for.")
        plan = sized_for(session, plan)
        return _places(session, plan), plan.settings


def sized_for(session: Session, plan: Plan) -> Plan:
    return replace(plan, settings=ppo_defaults(plan, session.nodes, session.device))


def _checked_for(session: Session, plan: Plan) -> Plan:
    plan = sized_for(session, plan)
    if plan.settings.cluster.check_memory and any(node.cores for node in session.nodes):
        check_fits(_places(session, plan), plan.settings)
    return plan


def _places(session: Session, plan: Plan) -> list[Place]:
    needs = Needs(plan, as_planned(plan.settings.precision, session.device, session.nodes))
    return lay_out(plan.settings, needs, session.nodes)


@contextmanager
def _loop(session: Session, plan: Plan, folder: RunFolder) -> Iterator[PPOLoop]:
    settings = plan.settings
    compute = compute_for(settings, session.device)
    with session.actors(settings, compute, plan.worker, plan.learner, LiveRun(folder.path)) as (workers, learner):
        if settings.guard.action != "warn" and not settings.has_judge and not settings.guard.on:
            log.warning(
                "With no judge the guard acts only if the reward falls. To act on a hack, set guard.on=exploit."
            )
        with closing(PPOLoop(plan, folder, workers, learner)) as loop:
            yield loop


def _finish(folder: RunFolder, plan: Plan, status: str) -> None:
    if status == "interrupted":
        folder.update_summary(status=status)
        log.warning("Saved. Continue with `kleash resume %s`.", folder.path)
        return
    final = folder.checkpoints.model_files(folder.run.summary["iterations"], "policy")
    save_policy(folder.path / "final", final, plan.model, plan.settings.lora)
    save_best(folder, "policy", plan.model, plan.settings.lora)
    folder.update_summary(status=status)
    write_report(folder)
