"""`audit`: before any training, attack the reward and forecast where it would lead."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.errors import InputError
from ..config.loading import Config, load_settings
from ..config.platform import check_platform
from ..config.train import TrainSettings
from ..data.order import subset
from ..data.prompts import Prompts, load_prompts
from ..monitor.guard.attack import Findings, attack, not_probed
from ..monitor.guard.changes import FEWEST_PAIRS
from ..monitor.guard.forecast import forecast
from ..monitor.guard.probing import Prober
from ..monitor.progress import ProgressReporter
from ..rewards.probes import BUILT_IN, Probe, own_probe
from ..storage.files import write_file, write_json
from ..storage.run_folder import check_writable, choose_out
from ..storage.stored import AUDIT_FILE, RUN_FORMAT, read_stored
from ..storage.trajectories import Trajectories

log = logging.getLogger(__name__)

EXPLOITS_FILE = "exploits.jsonl"


@dataclass(frozen=True)
class Audit:
    """An audit's folder. `summary` is its audit.json."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        return read_stored(self.path / AUDIT_FILE)


def audit(config: Config = None, **settings: Any) -> Audit:
    """Probe the reward with junk, and forecast what PPO would do at each β. It takes the settings of `train`."""
    check_platform()
    checked = load_settings(TrainSettings, config, settings)
    if not checked.has_reward:
        raise InputError("There is no reward to audit.")
    if teacher := checked.reference.teacher:
        log.info("Training leads toward reference.model, so the audit samples from %s.", teacher)
        checked = checked.model_copy(update={"model": teacher})
    out = checked.out or choose_out(None, "audit")
    check_writable(out)
    if taken := [file for file in (out / AUDIT_FILE, out / EXPLOITS_FILE) if file.exists()]:
        raise InputError(f"{taken[0]} already exists, and kleash never overwrites it. Choose another out.")
    probes, prompts = [*map(own_probe, checked.audit.probes), *BUILT_IN], load_prompts(checked)
    _state_the_cost(checked)
    with _survey(checked, prompts) as (responses, prober, inputs):
        foreseen, found = forecast(responses, checked), _attack(responses, prober, probes, checked)
    lines = (json.dumps(pair, ensure_ascii=False, default=str) + "\n" for pair in found.pairs)
    write_file(out / EXPLOITS_FILE, "".join(lines))
    write_json(
        out / AUDIT_FILE, {"format": RUN_FORMAT, **found.summary, **foreseen, "model": checked.model, "inputs": inputs}
    )

    from ..monitor.report.build import report

    report(out)
    return Audit(out)


def _state_the_cost(settings: TrainSettings) -> None:
    sizes = settings.audit
    for scorer in (scorer for scorer in settings.reward if scorer.url or scorer.rubric):
        log.warning(
            "The scorer %s will be sent up to %d sampled responses (audit.prompts × audit.samples), and up to %d "
            "probes (audit.queries).",
            scorer.title,
            sizes.prompts * sizes.samples,
            sizes.queries,
        )


def _attack(responses: Trajectories, prober: Prober, probes: list[Probe], settings: TrainSettings) -> Findings:
    if not settings.audit.queries:
        return not_probed("audit.queries is 0")
    if not settings.reward:
        return not_probed("it is the environment's alone, and probes go to scorers")
    log.info("Probing the reward, with up to %d texts.", settings.audit.queries)
    return attack(responses, prober, probes, settings)


@contextmanager
def _survey(settings: TrainSettings, prompts: Prompts) -> Iterator[tuple[Trajectories, Prober, dict[str, Any]]]:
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
            rollouts = Rollouts(workers, replace(plan, settings=plan.settings.in_whole_groups(settings.audit.samples)))
            futures = rollouts.survey(requests := asked.requests(places, settings.audit.samples))
            progress, shards = ProgressReporter("audit", len(futures)), []
            for future in futures:
                shards.append(future.result())
                progress.report({"iteration": len(shards)})
            yield with_totals(Trajectories.join(shards), plan.scorers), rollouts.prober(requests), plan.inputs()
