"""Sample and score with no learner, on the rollout workers: what `audit` and `evaluate` share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..config.errors import RunError
from ..config.sections import LoraSettings
from ..data.prompts import Prompts, Purpose, RolloutRequest
from ..evaluation.cuts import warn_of_cuts
from ..storage.meter import Phase
from ..storage.trajectories import Trajectories
from .defaults import sized
from .needs import Needs, WorkerNeeds, as_planned
from .online.plan import say_prompt_columns
from .online.settings import TrainSettings
from .session import open_session
from .worker_plan import plan_workers, worker_inputs
from .workers import Workers


class Survey:
    def __init__(self, settings: TrainSettings, prompts: Prompts, recorded: Mapping[str, Any]) -> None:
        rollout = settings.rollout
        worker = plan_workers(settings, rollout, None, prompts, recorded, rollout.batch_size, settings.iterations)
        say_prompt_columns(settings, prompts)
        self.settings = settings.model_copy(update={"rollout": worker.rollout})
        self._prompts, self.worker = prompts, replace(worker, lora=LoraSettings())

    def inputs(self) -> dict[str, Any]:
        return worker_inputs(self.settings, self.worker, self._prompts)

    @contextmanager
    def workers(self, group_size: int) -> Iterator[Workers]:
        settings = self.settings
        services = sum(scorer.replicas for scorer in settings.scorers)
        demand = replace(settings.demand, learner=None, services=services, group_size=group_size, staleness=0)
        with open_session(settings, demand) as session:
            compute = as_planned(settings.precision, session.device, session.nodes)

            def needs() -> Needs:
                return Needs(compute, WorkerNeeds(self.worker, {"": self._prompts}, compute), None)

            demand = sized(demand, needs, session.nodes, session.device)
            worker = replace(self.worker, rollout=demand.workers)
            with session.actors(demand, worker, None) as (pool, _):
                yield Workers(pool, worker)


def sample_from_the_start(workers: Workers, requests: list[RolloutRequest], name: str) -> Trajectories:
    workers.versions[0] = []  # the model that they loaded, for which no weights need to travel
    with Phase(f"{name}: sampling"):
        responses = workers.submit(Purpose.EVALUATE, 0, 0, requests).result()
    if not responses.lengths().any() and all(response.is_lost for response in responses):
        raise RunError("The agent failed in every episode before it asked the model, so there is nothing to measure.")
    warn_of_cuts(responses)
    return responses
