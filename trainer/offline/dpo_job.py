"""DPO's job: each pair gets the reference's log-probs; and with scorers, evaluations also sample and are judged."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...cluster.resources import Demand
from ...cluster.signals import catching_interrupts
from ...config.guard import GuardSettings
from ...config.train import ReferenceSettings
from ...data.examples import Examples
from ...data.layouts import say_prompt_column
from ...data.order import batch_indices
from ...data.prompts import Prompts
from ...evaluation.answers import HeldOutAnswers
from ...evaluation.evaluator import Evaluator, Record
from ...evaluation.guard import Decision, Guard
from ...evaluation.guarded import GuardedEvaluator
from ...evaluation.tasks import Guards, TaskAnswers
from ...evaluation.verdict import DPO_ADVICE, Objective
from ...learner.dpo import DPO, DPOLearner, DPOSpec, Side
from ...learner.supervised import MODEL
from ...rollout_workers.worker import WorkerSpec
from ...storage.checkpoints import Checkpoint
from ...storage.meter import Phase, counted
from ...storage.run import Metrics
from ...storage.run_folder import RunFolder
from ...storage.samples import Sample
from ..needs import Needs, WorkerNeeds
from ..results import save_best
from ..session import Session
from ..worker_plan import plan_workers, worker_inputs
from ..workers import TrainedPolicy, Workers
from .dpo import DPOSettings
from .job import OfflineJob


class _Sampling(NamedTuple):
    prompts: Prompts
    worker: WorkerSpec


class _Judged(NamedTuple):
    """An evaluator. The workers hold the policy's weights only while it samples."""

    guarded: GuardedEvaluator
    policy: TrainedPolicy

    def evaluate(self, iteration: int) -> Metrics:
        try:
            self.policy.sample_from(iteration)
            return self.guarded.evaluate(iteration)
        finally:
            self.policy.workers.versions.clear()


class DPOJob(OfflineJob[DPOSettings]):
    """The reference is the starting model. It scores the pairs before the first step, and then need not be held."""

    def __init__(
        self, settings: DPOSettings, examples: Examples, recorded: Mapping[str, Any], prompts: Prompts | None
    ) -> None:
        """With scorers, it has `prompts` to sample from."""
        super().__init__(
            settings, examples, recorded, lambda model: DPO(model, settings.max_tokens, settings.beta, settings.loss)
        )
        self._reference: dict[int, list[float]] = {}  # by a training pair's index
        self._sampling = self._guard = None
        if prompts:
            sizes = len(prompts.evaluation.prompts), self.iterations
            as_trained = {**recorded, "chat": super().summary()["made_from"]["chat"]}
            worker = plan_workers(settings, settings.rollout, ReferenceSettings(), prompts, as_trained, *sizes)
            self._sampling = _Sampling(prompts, worker)
            self.evaluates_when_interrupted = False  # the guard would count that one, and might then decide otherwise
            if settings.eval.prompts:
                say_prompt_column(prompts.evaluation.rows, settings.eval.prompts.column, "eval.prompts")

    def _samples(self, index: int) -> tuple[list[Sample], bool]:
        samples, was_cut = super()._samples(index)
        return _with_reference(samples, self._reference[index]), was_cut

    def _with_starting_weights(self, record: Record, checkpoint: Checkpoint | None) -> list[Evaluator]:
        with catching_interrupts():  # nothing has been trained yet, so the first signal may end the run
            self._score_with_the_reference(checkpoint.iteration if checkpoint else 0)
        if not self._sampling:
            return []
        (prompts, worker), settings = self._sampling, self.settings
        workers = Workers(self._workers, worker)
        policy = TrainedPolicy(self._learner, workers, DPOLearner.policy_files)
        objective = Objective(settings.beta, bool(settings.reward), is_its_own_judge=settings.is_its_own_judge)
        self._guard = Guard(
            GuardSettings(**dict(settings.guard)), objective, self.iterations, prompts.is_held_out, DPO_ADVICE
        )
        answers, guards = TaskAnswers({"": HeldOutAnswers(workers, prompts)}), Guards({"": self._guard}, {"": 1})
        return [_Judged(GuardedEvaluator(answers, guards, policy, record, bool(checkpoint)), policy)]

    def _score_with_the_reference(self, done: int) -> None:
        """Always in the first epoch's batches, so that a resumed run rounds as the first one did."""
        if self._held_out and not isinstance(self._held_out[0], Side):
            self._held_out = _with_reference(self._held_out, self._learner.call(DPOLearner.log_probs, self._held_out))
        training, size = self._examples.training, self._batch_size
        remaining = range(done + 1, self.iterations + 1)[: 2 * len(training) // size + 1]
        needed = {index for iteration in remaining for index in self._indices(iteration)} - self._reference.keys()
        order = batch_indices(self.settings.seed, len(training), len(training), 1)
        batches = [order[at : at + size] for at in range(0, len(training), size)]
        batches = [batch for batch in batches if needed.intersection(batch)]
        with Phase("the reference's log-probs"):
            for batch in counted(batches, len(batches)):
                sides = [side for index in batch for side in self._encode(training[index])[0]]
                found = self._learner.call(DPOLearner.log_probs, sides)
                self._reference |= {index: found[2 * at : 2 * at + 2] for at, index in enumerate(batch)}

    def decide(self, iteration: int, metrics: Metrics) -> Decision:
        return self._guard.decide(iteration, self.settings.beta) if self._guard else Decision()

    def save(self, folder: RunFolder, status: str) -> None:
        super().save(folder, status)
        if self._sampling and status != "interrupted":
            save_best(folder, MODEL, self._task.model, self.settings)

    def summary(self) -> dict[str, Any]:
        summary = super().summary()
        if self._sampling:
            inputs = worker_inputs(self.settings, self._sampling.worker, self._sampling.prompts)
            summary["made_from"] |= {key: inputs[key] for key in ("scorers", "scoring", "revisions")}
            summary["held_out"] = self._sampling.prompts.is_held_out
        return summary

    def specs(self) -> tuple[WorkerSpec | None, DPOSpec]:
        learner = DPOSpec(**vars(super().specs()[1]), has_cpu_workers=self.settings.rollout.gpus == 0)
        return self._sampling and self._sampling.worker, learner

    @property
    def demand(self) -> Demand:
        if not self._sampling:
            return super().demand
        settings, rollout = self.settings, self._sampling.worker.rollout
        if rollout.workers is None:
            rollout = rollout.model_copy(update={"workers": int(settings.uses_ray)})
        services, prompts = sum(scorer.replicas for scorer in settings.scorers), self._sampling.prompts.evaluation
        return replace(super().demand, workers=rollout, services=services, batch_size=len(prompts.prompts))

    def _take(self, demand: Demand) -> None:
        super()._take(demand)
        if self._sampling:
            self._settings = self._settings.model_copy(update={"rollout": demand.workers})
            self._sampling = self._sampling._replace(worker=replace(self._sampling.worker, rollout=demand.workers))

    def _needs(self, session: Session) -> Needs:
        needs, sampling = super()._needs(session), self._sampling
        return needs._replace(workers=sampling and WorkerNeeds(sampling.worker, {"": sampling.prompts}, needs.compute))


def _with_reference(samples: Sequence[Sample], logprobs: Sequence[float]) -> list[Sample]:
    return [Side(**vars(sample), ref_logprob=logprob) for sample, logprob in zip(samples, logprobs, strict=True)]
