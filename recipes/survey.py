"""Sample and score with no learner, on the rollout workers: what `audit` and `evaluate` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ..config.train import TrainSettings
from ..data.prompts import Prompts, RolloutRequest
from ..monitor.progress import ProgressReporter
from ..rollout_workers.stages import ScoringSpec, with_totals
from ..storage.trajectories import Trajectories
from ..trainer.defaults import compute_for
from ..trainer.plan import Plan, make_plan
from ..trainer.ppo_run import sized_for
from ..trainer.rollouts import Rollouts
from ..trainer.session import open_session


class Survey(NamedTuple):
    plan: Plan
    rollouts: Rollouts

    def sample(self, requests: list[RolloutRequest], name: str) -> Trajectories:
        futures = self.rollouts.survey(requests)
        progress, shards = ProgressReporter(name, len(futures)), []
        for future in futures:
            shards.append(future.result())
            progress.report({"iteration": len(shards)})
        return with_totals(Trajectories.join(shards), self.plan.scorers)


def survey_plan(settings: TrainSettings, prompts: Prompts, revisions: dict[str, str]) -> Plan:
    """There is no learner to leave a GPU for."""
    learner = settings.learner.model_copy(update={"gpus": 0, "replicas": 1})
    return make_plan(
        settings.model_copy(update={"learner": learner, "compile": settings.compile is True}), prompts, revisions
    )


@contextmanager
def surveying(plan: Plan, group_size: int) -> Iterator[Survey]:
    with open_session(plan.settings) as session:
        plan = sized_for(session, plan)
        worker = replace(plan.worker, stages=[stage for stage in plan.worker.stages if isinstance(stage, ScoringSpec)])
        with session.actors(plan.settings, compute_for(plan.settings, session.device), worker) as (workers, _):
            yield Survey(plan, Rollouts(workers, replace(plan, settings=plan.settings.in_whole_groups(group_size))))
