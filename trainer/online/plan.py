"""Check an RL run's models, prompts and scorers, and describe its parts, before Ray starts or weights load."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...cluster.resources import Node
from ...config.algorithms import ALGORITHMS
from ...config.errors import InputError
from ...config.functions import is_function, stored_function
from ...config.tasks import about, each_task, naming
from ...data.layouts import say_prompt_column
from ...data.prompts import Prompts, Purpose
from ...learner.engine import EngineSpec
from ...learner.ppo import PPOSpec, RewardCritic
from ...learner.user_functions import UserFunctions, checked_functions
from ...models.critic import check_can_be_critic
from ...models.footprint import footprint
from ...rollout_workers.stages import ReferenceSpec
from ...rollout_workers.worker import WorkerSpec
from ..defaults import sized
from ..inputs import joined_inputs
from ..needs import LearnerNeeds, Needs, WorkerNeeds, as_planned
from ..sizing import Place, check_fits, lay_out
from ..worker_plan import plan_workers, worker_inputs
from ..workers import scorers_of
from .settings import TOO_OVERLONG, TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    prompts: Prompts  # of its first task
    worker: WorkerSpec
    critic: RewardCritic | None
    functions: UserFunctions
    tasks: Mapping[str, "Plan"] = field(default_factory=dict)  # of a mix: each as it would be alone, and not sized

    @property
    def task_prompts(self) -> dict[str, Prompts]:
        return {name: plan.prompts for name, plan in (self.tasks or {"": self}).items()}

    @property
    def learner(self) -> PPOSpec:
        settings, rollout = self.settings, self.settings.rollout
        by_name = {key: stored_function(getattr(settings.ppo, key)) for key in ("loss", "advantage")}
        return PPOSpec(
            EngineSpec.of(settings, settings.ppo, settings.learner, settings.iterations),
            self.worker.model,
            self.critic,
            settings.ppo.model_copy(update=by_name),  # a callable travels in `functions` alone
            settings.kl,
            self.functions,
            settings.penalties,
            rollout.temperature,
            is_stale=rollout.max_staleness > 0,
            has_cpu_workers=rollout.gpus == 0,
        )

    def inputs(self) -> dict[str, Any]:
        tasks = (self.tasks or {"": self}).items()
        inputs = joined_inputs({name: worker_inputs(its.settings, its.worker, its.prompts) for name, its in tasks})
        return inputs | {"functions": self.functions.fingerprints}

    def needs(self, nodes: Sequence[Node], device: str) -> Needs:
        settings = self.settings
        workers = WorkerNeeds(self.worker, self.task_prompts, compute := as_planned(settings.precision, device, nodes))
        models = {"policy": workers.policy}
        if settings.ppo.has_separate_critic:
            critic = footprint(self.critic.model, settings.lora, is_classifier=True) if self.critic else workers.policy
            trained = critic.trained - (0 if settings.lora.rank else critic.untied_head)
            models["critic"] = replace(critic, parameters=critic.parameters - critic.untied_head, trained=trained)
        group = settings.rollout.samples_per_prompt
        batch = workers.tokens_of(settings.rollout.batch_size, group)
        total, step = settings.iterations * settings.ppo.epochs * batch, batch / settings.ppo.minibatches
        sizes = total, step, workers.sequence, group, workers.prompt
        learner = LearnerNeeds(models, settings.learner.gradient_checkpointing, *sizes)
        return Needs(compute, workers, learner)

    def sized(self, nodes: Sequence[Node], device: str) -> "Plan":
        demand = sized(self.settings.demand, partial(self.needs, nodes, device), nodes, device)
        assert demand.learner and demand.workers
        learner = demand.learner.filled(microbatch_tokens=demand.microbatch_tokens)
        sizes = {"rollout": demand.workers, "learner": learner, "compile": demand.compile}
        return replace(
            self, settings=self.settings.model_copy(update=sizes), worker=replace(self.worker, rollout=demand.workers)
        )

    def places(self, nodes: Sequence[Node], device: str) -> list[Place]:
        return lay_out(self.settings.demand, self.needs(nodes, device), nodes)

    def check_fits(self, places: Sequence[Place]) -> None:
        check_fits(places, partial(_remedies, self.settings))


def plan_run(settings: TrainSettings, prompts: Mapping[str, Prompts], recorded: Mapping[str, Any]) -> Plan:
    """`prompts` are by task."""
    plans, inputs = {}, each_task(recorded)
    for name, task in settings.by_task.items():
        with naming(name):
            plans[name] = make_plan(task, prompts[name], inputs.get(name, recorded))
        _warn_of_blind_spots(name, task, prompts[name], settings.weights[name] / sum(settings.weights.values()))
    tightest = min(plans.values(), key=lambda plan: plan.worker.rollout.new_tokens)
    settings = settings.model_copy(update={"rollout": tightest.worker.rollout})
    if any(plan.worker.rollout != settings.rollout for plan in plans.values()):  # max_new_tokens=auto must suit all
        return plan_run(settings, prompts, recorded)
    worker = WorkerSpec.of({name: plan.worker for name, plan in plans.items()})
    return replace(next(iter(plans.values())), settings=settings, worker=worker, tasks=plans if settings.tasks else {})


def _warn_of_blind_spots(name: str, task: TrainSettings, prompts: Prompts, share: float) -> None:
    if name and task.eval.size and not prompts.is_held_out:
        log.warning(
            "Task %s is evaluated on prompts that it trains on. Set tasks.%s.eval.prompts to others.", name, name
        )
    if task.guard.action != "warn" and not (task.has_judge or task.probes_evaluations):
        text = "With no judge and no probes, the guard can't see a hack. It acts only if the reward falls."
        log.warning("%s", about(name, text))
    if share < 1 and share * task.rollout.batch_size < 2 and task.rollout.samples_per_prompt == 1:
        log.warning(
            "Task %s gets under two responses in a batch. One that goes unscored then has no worst reward to take, "
            "and is left out, which may pay. Raise its weight or rollout.batch_size.",
            name,
        )


def make_plan(settings: TrainSettings, prompts: Prompts, recorded: Mapping[str, Any]) -> Plan:
    """Of one task."""
    ppo, rollout, reference = settings.ppo, settings.rollout, settings.reference
    _warn_of_idle_settings(settings)
    worker = plan_workers(settings, rollout, reference, prompts, recorded, rollout.batch_size, settings.iterations)
    settings = settings.model_copy(update={"rollout": worker.rollout})
    if ppo.overlong_tokens > worker.rollout.new_tokens:
        raise InputError(f"{TOO_OVERLONG}, which is {worker.rollout.new_tokens} in this model's context.")
    _check_the_agents_rewards(settings, worker)
    say_prompt_columns(settings, prompts)
    critic = None
    if ppo.critic_from == "reward":
        critic = next(
            RewardCritic(scorer.model, scorer.settings.weight) for scorer in scorers_of(worker) if scorer.model
        )
        check_can_be_critic(critic.model, worker.model)
    functions = checked_functions(ppo, rollout.samples_per_prompt, not reference.is_off, must_travel=settings.uses_ray)
    is_kl_read = bool(settings.kl.beta or reference.always or functions.loss or settings.guard.action == "rollback")
    uses = (Purpose.TRAIN,) * is_kl_read + (Purpose.EVALUATE,) * bool(settings.eval.size)
    stages = [replace(stage, purposes=uses) if isinstance(stage, ReferenceSpec) else stage for stage in worker.stages]
    return Plan(settings, prompts, replace(worker, stages=stages, has_critic=ppo.critic == "shared"), critic, functions)


def say_prompt_columns(settings: TrainSettings, prompts: Prompts) -> None:
    if settings.prompts:
        say_prompt_column(prompts.training.rows, settings.prompts.column, "prompts")
    if settings.eval.prompts:
        say_prompt_column(prompts.evaluation.rows, settings.eval.prompts.column, "eval.prompts")


def _check_the_agents_rewards(settings: TrainSettings, worker: WorkerSpec) -> None:
    if (
        settings.environment
        and worker.agent
        and not worker.agent.reward
        and not any(part.weight for part in settings.reward)
    ):
        raise InputError("There is nothing to learn: give a reward, or give the environment a get_reward method.")
    reads_environments = any(scorer.environment for scorer in scorers_of(worker))
    if reads_environments and ("exploit" in (settings.guard.on or ()) or settings.guard.probes is True):
        raise InputError(
            "A reward that reads `environments` can't be probed in training. Unset guard.on and guard.probes."
        )


def _warn_of_idle_settings(settings: TrainSettings) -> None:
    ppo, teacher = settings.ppo, settings.reference.teacher
    if teacher and not settings.kl.beta and not is_function(ppo.loss):
        log.warning("kl.beta is 0, so the KL to reference.model is measured, but nothing is learned from it.")
    if settings.guard.action != "warn" and settings.eval.every >= settings.iterations:
        log.warning("The guard acts at evaluations, and none comes before the run's end. Lower eval.every.")
    if settings.guard.on and settings.guard.action == "warn":
        log.warning("guard.on has no effect while guard.action is warn. Set that to stop or rollback.")
    if teacher and settings.rollout.sampling.truncates:
        log.warning("Tokens that top_p or top_k cut get no gradient, however much reference.model likes them.")
    unused = ("clip", "clip_high") if is_function(ppo.loss) else ("clip",) * bool(ppo.loss == "cispo" and ppo.clip_high)
    for key in (key for key in unused if getattr(ppo, key) != ALGORITHMS[settings.algorithm][f"ppo.{key}"]):
        log.warning("ppo.%s has no effect on the loss %s.", key, stored_function(ppo.loss))


def _remedies(settings: TrainSettings, place: Place) -> list[str]:
    roles, learner = Counter(resident.role for resident in place.residents), settings.learner
    learns, samples = "learner" in roles, "rollout worker" in roles
    remedies = {
        "lora.rank=16": not settings.lora.rank,
        "ppo.critic=shared": learns and settings.ppo.has_separate_critic,
        "learner.fsdp=true": learns and not learner.fsdp and learner.replicas > 1,
        "more learner.replicas on further GPUs or nodes, with learner.fsdp=true": learns,
        "learner.gradient_checkpointing=true": learns and not learner.gradient_checkpointing,
        "a lower learner.microbatch_tokens": learns,
        "fewer rollout.workers": roles["rollout worker"] > 1,
        "reference.replicas=1 and reward.replicas=1, on GPUs of their own": samples and place.is_gpu,
        "a lower rollout.kv_cache_tokens": samples,
        "a smaller model": True,
    }
    return [remedy for remedy, applies in remedies.items() if applies]
