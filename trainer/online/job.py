"""The RL job. One iteration of PPO, or of any other algorithm, is `next_batch` and then `step`."""

from collections.abc import Iterator
from typing import Any

from ...cluster.resources import Demand
from ...config.notices import UNSCORED, said_about
from ...evaluation.answers import HeldOutAnswers
from ...evaluation.evaluator import Evaluator, Record
from ...evaluation.guard import Decision, Guard, Rollback
from ...evaluation.guarded import GuardedEvaluator
from ...evaluation.tasks import Guards, TaskAnswers
from ...learner.ppo import PPOLearner, PPOSpec
from ...monitor.metrics import metrics_of, mixed_rollout_metrics, update_metrics
from ...monitor.progress import Stopwatch
from ...rollout_workers.worker import WorkerSpec
from ...storage.checkpoints import Checkpoint
from ...storage.files import FileChunk
from ...storage.run import Metrics
from ...storage.run_folder import RunFolder
from ...storage.trajectories import Batch, Trajectories
from ..job import Job, Step
from ..probing import opening_audit
from ..protocols import Actors, restore
from ..results import save_best, save_policy, say_if_it_grew
from ..session import Session
from ..workers import TrainedPolicy, Workers
from .levels import Levels
from .notices import Notices, say_if_the_rate_was_lowered
from .plan import Plan
from .rollouts import Rollouts
from .settings import TrainSettings


class OnlineJob(Job[dict[str, Batch]]):
    logs_times = True

    def __init__(self, plan: Plan) -> None:
        self._plan, self.iterations = plan, plan.settings.iterations
        self._watch = Stopwatch()
        self._prompts, self._notices = plan.task_prompts, {}
        for name, task in plan.settings.by_task.items():
            has_chats = any(isinstance(prompt, list) for _, prompt in self._prompts[name].training.prompts)
            self._notices[name] = Notices(task, has_chats, name)

    def next_batch(self, iteration: int) -> dict[str, Batch]:
        """The workers sample with their copy of the policy, and score with the frozen models."""
        with self._watch("rollout"):
            return self._rollouts.collect(iteration)

    def step(self, iteration: int, batch: dict[str, Batch]) -> Step:
        """The learner takes its epochs, and the workers get its weights."""
        trained_on = Trajectories.join(task.chosen for task in batch.values()).scored()
        with self._watch("update"):
            centred = self._levels.centred(trained_on)
            update = self._learner.call(PPOLearner.update, iteration, centred) if len(centred) else None
        with self._watch("broadcast"):
            self._rollouts.broadcast(iteration, self._learner.publish(PPOLearner.publish))

        self._folder.write_responses("trajectories", iteration, trained_on)
        metrics = mixed_rollout_metrics(iteration, batch, self._workers.pool.ready())
        of_update = update_metrics(update, on_policy=metrics["rollout/staleness"] == 0) if update else {}
        say_if_the_rate_was_lowered(update)
        for task in batch:
            self._notices[task].check(iteration, trained_on, update, metrics_of(task, metrics) | of_update)
        return Step(metrics | of_update | self._watch.laps, _why_idle(of_update))

    def is_evaluation_due(self, iteration: int) -> bool:
        return self.settings.eval.size > 0 and (
            iteration % self.settings.eval.every == 0 or iteration == self.iterations
        )

    def decide(self, iteration: int, metrics: Metrics) -> Decision:
        return self._guarded.guards.decide(iteration, metrics.get("kl/beta", self.settings.kl.beta))

    def roll_back(self, rollback: Rollback, pinned: Checkpoint) -> None:
        self._learner.call(PPOLearner.begin_rollback, rollback.beta, pinned.files)
        restore(self._learner, pinned)
        self._rollouts.roll_back(rollback.iteration, self._learner.publish(PPOLearner.publish))
        self._guarded.note(rollback)

    def attach(self, actors: Actors, folder: RunFolder) -> None:
        self._learner, self._folder, self._workers = actors.learner, folder, Workers(actors.workers, self._plan.worker)
        self._rollouts = Rollouts(self._workers, self._prompts, self.settings)

    def start(self, record: Record, checkpoint: Checkpoint | None) -> list[Evaluator]:
        settings, answers, guards = self.settings, {}, {}
        for name, task in settings.by_task.items():
            prompts, probing = self._prompts[name], task.guard if task.probes_evaluations else None
            audit = opening_audit(task, prompts, self._workers.by_task[name], self._folder, name)
            answers[name] = HeldOutAnswers(self._workers.by_task[name], prompts, probing, audit)
            guards[name] = Guard(task.guard, task.objective, task.iterations, prompts.is_held_out)
        # Only a rollback needs more of the best state than the policy.
        pinned = PPOLearner.checkpoint if settings.guard.action == "rollback" else PPOLearner.policy_files
        self._guarded = GuardedEvaluator(
            TaskAnswers(answers),
            Guards(guards, settings.weights),
            TrainedPolicy(self._learner, self._workers, pinned),
            record,
            renews=bool(checkpoint and settings.eval.size),
        )
        restore(self._learner, checkpoint)
        self._levels = Levels(settings, checkpoint)
        self._rollouts.restore(self._learner, checkpoint)
        self._rollouts.broadcast(checkpoint.iteration if checkpoint else 0, self._learner.publish(PPOLearner.publish))
        return [self._guarded] if settings.eval.size else []

    def checkpoint_files(self) -> Iterator[FileChunk]:
        yield from self._rollouts.older_weights(self._learner)
        yield from self._levels.checkpoint_files()

    def drop_work(self) -> None:
        self._rollouts.cancel()

    def close(self) -> None:
        self._rollouts.close()

    def save(self, folder: RunFolder, status: str) -> None:
        if status != "interrupted":
            final = folder.checkpoints.model_files(folder.run.summary["iterations"], "policy")
            save_policy(folder.path / "final", final, self._plan.worker.model, self.settings)
            save_best(folder, "policy", self._plan.worker.model, self.settings)
            say_if_it_grew(folder.path, self._plan.worker.model, self.settings)

    def size(self, session: Session) -> None:
        plan = self._plan = self._plan.sized(session.nodes, session.device)
        if plan.settings.cluster.check_memory and any(node.cores for node in session.nodes):
            plan.check_fits(plan.places(session.nodes, session.device))

    def summary(self) -> dict[str, Any]:
        return {"inputs": self._plan.inputs(), "held_out": all(each.is_held_out for each in self._prompts.values())}

    def specs(self) -> tuple[WorkerSpec, PPOSpec]:
        return self._plan.worker, self._plan.learner

    @property
    def settings(self) -> TrainSettings:
        return self._plan.settings

    @property
    def demand(self) -> Demand:
        return self.settings.demand


def _why_idle(metrics: Metrics) -> str | None:
    if "ppo/steps" not in metrics:
        why = said_about(UNSCORED).removesuffix(".") or "The reward gives None or NaN for all of them"
        return f"no response got a score. {why}"
    if metrics["ppo/skipped_steps"] and not metrics["ppo/steps"]:  # with neither, all were masked; a notice says so
        return "every gradient was infinite or NaN. Check the size of the rewards, or lower ppo.lr"
    return None
