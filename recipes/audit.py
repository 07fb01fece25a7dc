"""`audit`: forecast reward hacking before any training."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.errors import InputError
from ..config.loading import Config, load_settings
from ..config.platform import check_platform
from ..config.train import TrainSettings
from ..data.order import subset
from ..data.prompts import Prompts, load_prompts
from ..monitor.guard.changes import FEWEST_PAIRS
from ..monitor.guard.forecast import forecast
from ..monitor.progress import ProgressReporter
from ..storage.files import write_json
from ..storage.run_folder import check_writable, choose_out
from ..storage.stored import AUDIT_FILE, RUN_FORMAT, read_stored
from ..storage.trajectories import Trajectories

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audit:
    """An audit's folder. `summary` is its audit.json."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        return read_stored(self.path / AUDIT_FILE)


def audit(config: Config = None, **settings: Any) -> Audit:
    """Sample from the starting model, and forecast what PPO would do at each β. It takes the settings of `train`."""
    check_platform()
    checked = load_settings(TrainSettings, config, settings)
    if not checked.has_reward:
        raise InputError("There is no reward to audit.")
    if teacher := checked.reference.teacher:
        log.info("Training leads toward reference.model, so the audit samples from %s.", teacher)
        checked = checked.model_copy(update={"model": teacher})
    out = checked.out or choose_out(None, "audit")
    check_writable(out)
    if (out / AUDIT_FILE).exists():
        raise InputError(f"{out / AUDIT_FILE} already exists, and kleash never overwrites it. Choose another out.")
    responses, inputs = _survey(checked, load_prompts(checked))
    write_json(
        out / AUDIT_FILE,
        {"format": RUN_FORMAT, **forecast(responses, checked), "model": checked.model, "inputs": inputs},
    )

    from ..monitor.report.build import report

    report(out)
    return Audit(out)


def _survey(settings: TrainSettings, prompts: Prompts) -> tuple[Trajectories, dict[str, Any]]:
    """On the evaluation prompts if there are any, so that the forecast is of what a run would report."""
    from ..rollout_workers.stages import ScoringSpec, with_totals
    from ..trainer.defaults import compute_for
    from ..trainer.plan import make_plan
    from ..trainer.ppo_run import sized_for
    from ..trainer.rollouts import Rollouts
    from ..trainer.session import open_session

    # There is no learner to leave a GPU for.
    settings = settings.model_copy(update={"learner": settings.learner.model_copy(update={"gpus": 0, "replicas": 1})})
    plan = make_plan(settings.model_copy(update={"compile": settings.compile is True}), prompts, revisions={})
    asked = prompts.evaluation if prompts.evaluation.prompts else prompts.training
    places = subset(range(len(asked.prompts)), settings.audit.prompts)
    if len(places) < FEWEST_PAIRS:  # too few to give an interval, so each is asked several times
        places = (places * settings.audit.prompts)[: settings.audit.prompts]
    with open_session(settings) as session:
        plan = sized_for(session, plan)
        worker = replace(plan.worker, stages=[stage for stage in plan.worker.stages if isinstance(stage, ScoringSpec)])
        with session.actors(plan.settings, compute_for(plan.settings, session.device), worker) as (workers, _):
            rollouts = Rollouts(workers, prompts, plan.scorers, plan.settings.in_whole_groups(settings.audit.samples))
            futures = rollouts.survey(asked.requests(places, settings.audit.samples))
            progress, shards = ProgressReporter("audit", len(futures)), []
            for future in futures:
                shards.append(future.result())
                progress.report({"iteration": len(shards)})
    return with_totals(Trajectories.join(shards), plan.scorers), plan.inputs()
