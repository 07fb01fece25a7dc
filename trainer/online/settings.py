"""The settings of `kleash train`, and how its sections must fit together."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import ValidationError, ValidationInfo, model_validator

from ...cluster.resources import Demand
from ...config.agents import AgentSettings, TurnSettings
from ...config.algorithms import Algorithm, with_defaults
from ...config.errors import InputError
from ...config.functions import is_function
from ...config.guard import AuditSettings, EvalSettings, GuardSettings
from ...config.sections import Count, DataSource, Text
from ...config.tasks import naming
from ...config.train import (
    GROUP_ADVANTAGES,
    KLSettings,
    LearnerSettings,
    Penalties,
    PPOSettings,
    ReferenceSettings,
    RolloutSettings,
)
from ...config.traits import A_MODEL, Circumstance, Fixed
from ...data.layouts import Chat
from ...data.prompts import Prompts, load_prompts
from ...evaluation.audit.terms import Terms
from ...evaluation.verdict import Objective
from ...rewards.kinds import AnyScorer
from ..settings import ScoredSettings
from .tasks import OF_A_TASK, Tasks

if TYPE_CHECKING:
    from .job import OnlineJob

TOO_OVERLONG = "ppo.overlong_tokens are the last of rollout.max_new_tokens, so it can't be more than that"
_KEEPS_ITS_TASKS = "A run can't gain, lose or rename a task. Start a new run from it, with model=RUN."
_IN_A_MIX = "in a mix"  # the context in which one task's settings are checked


class TrainSettings(ScoredSettings, AgentSettings):
    command: ClassVar = "train"
    inputs_key: ClassVar = "inputs"

    prompts: DataSource | None  # a file or a data source; an environment or an agent may do without
    algorithm: Algorithm = "ppo"  # it chooses other keys' defaults
    reward: list[AnyScorer]  # pyright: ignore[reportGeneralTypeIssues]
    """A scorer or a list of them, to train on; a teacher, an environment or an agent may do without."""
    tasks: Annotated[Tasks, Fixed(lambda stored: list(stored or ()), _KEEPS_ITS_TASKS)] = {}  # noqa: RUF012
    """Several tasks by name, each with its own prompts, reward and agent; see tasks.md."""
    reference: ReferenceSettings = ReferenceSettings()
    iterations: Count = 100  # batches to sample and train on
    kl: KLSettings = KLSettings()
    rollout: RolloutSettings = RolloutSettings()
    learner: LearnerSettings = LearnerSettings()
    ppo: PPOSettings = PPOSettings()
    eval: EvalSettings = EvalSettings()
    guard: GuardSettings = GuardSettings()
    audit: Annotated[AuditSettings, Circumstance()] = AuditSettings()

    def job(self, recorded: Mapping[str, Any]) -> "OnlineJob":
        prompts = {name: its.dated(recorded.get("date")) for name, its in self.load_tasks().items()}

        from .job import OnlineJob
        from .plan import plan_run

        return OnlineJob(plan_run(self, prompts, recorded))

    @property
    def by_task(self) -> dict[str, Self]:
        """Each task's settings, as those of a run of its own. Without `tasks` there is one, with the name ""."""
        tasks = {}
        for name, task in self.tasks.items():
            own = {key: getattr(task, key) for key in OF_A_TASK}
            tasks[name] = self.model_copy(
                update=own | {"tasks": {}, "eval": self.eval.model_copy(update=dict(task.eval))}
            )
        return tasks or {"": self}

    @property
    def weights(self) -> dict[str, float]:
        return {name: task.weight for name, task in self.tasks.items()} or {"": 1.0}

    def load_tasks(self) -> dict[str, Prompts]:
        prompts = {}
        for name, task in self.by_task.items():
            with naming(name):
                prompts[name] = task.load_prompts()
        return prompts

    def load_prompts(self) -> Prompts:
        if self.tasks:
            raise InputError("This takes one task at a time. Give its prompts and reward in place of tasks.")
        return load_prompts(self.prompts, self.eval, Chat.of(self), has_environment=self.makes_its_tasks)

    @classmethod
    def changes_on_resume(cls, changes: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """Naming the run's algorithm again must not reset the keys that it chooses."""
        if changes.get("algorithm", was := stored["algorithm"]) != was:
            raise InputError(f"algorithm can't change when resuming: the run has {was}. Start a new run for another.")
        return {key: value for key, value in changes.items() if key != "algorithm"}

    @property
    def demand(self) -> Demand:
        rollout = self.rollout
        return Demand(
            self.uses_ray,
            self.learner,
            self.learner.microbatch_tokens,
            False if self.deterministic else self.compile,
            rollout,
            self.service_replicas,
            rollout.batch_size,
            rollout.samples_per_prompt,
            rollout.max_staleness,
        )

    @property
    def objective(self) -> Objective:
        reference = "none" if self.reference.is_off else "teacher" if self.reference.teacher else "start"
        return Objective(self.kl.beta, self.has_reward, reference, self.kl.target, self.is_its_own_judge)

    @property
    def audit_terms(self) -> Terms:
        weights, judging = (
            [scorer.weight for scorer in self.reward],
            (self.has_judge, self.is_its_own_judge),
        )
        return Terms(self.audit, self.guard, self.seed, self.kl.beta, self.penalties, weights, *judging)

    @property
    def uses_ray(self) -> bool:
        return self.rollout.workers != 0

    @property
    def scorers(self) -> list[AnyScorer]:
        return [scorer for task in self.by_task.values() for scorer in (*task.reward, task.judge) if scorer]

    @property
    def service_replicas(self) -> int:
        """How many actors run frozen models apart from the workers."""
        return sum(part.replicas for part in (self.reference, *self.scorers))

    @property
    def makes_its_tasks(self) -> bool:
        """From a row and a seed, so that the prompt may be blank, or the same in all rows."""
        return bool(self.environment or self.agent)

    @property
    def has_reward(self) -> bool:
        """An environment that gives none is refused, unless there is another reward."""
        return any(task.reward or task.makes_its_tasks for task in self.by_task.values())

    @property
    def probes_evaluations(self) -> bool:
        """By default, not if each query may cost money."""
        is_free = not any(scorer.is_metered for scorer in self.reward)
        return bool(self.reward) and (is_free if self.guard.probes == "auto" else self.guard.probes)

    @property
    def penalties(self) -> Penalties:
        return Penalties(self.ppo.missing_eos_penalty, self.ppo.overlong_tokens, self.rollout.new_tokens)

    @model_validator(mode="before")
    @classmethod
    def _with_the_algorithms_defaults(cls, tree: Any) -> Any:
        """A teacher is something to learn from too, so with one the reward may be left out.

        An environment or an agent may bring its own rewards, and its own prompts.
        """
        if not isinstance(tree, dict):
            return tree
        if tree.get("algorithm") in ("dpo", "ipo"):
            raise ValueError("DPO trains on pairs and has a command of its own, `kleash dpo`")
        has_teacher = False
        if isinstance(reference := tree.get("reference"), dict) and reference.get("model"):
            tree = {**tree, "reward": tree.get("reward") or []}
            has_teacher = not ReferenceSettings.model_construct(model=reference["model"]).is_off
        if tree.get("environment") or tree.get("agent") or tree.get("tasks"):
            tree = {"prompts": None, "reward": [], **tree}
        return with_defaults(tree, has_teacher)

    @model_validator(mode="after")
    def _has_sound_tasks(self) -> Self:
        if not self.tasks:
            return self
        if beside := [key for key in OF_A_TASK if getattr(self, key)] + ["eval.prompts"] * bool(self.eval.prompts):
            raise ValueError(f"with tasks, each has its own {beside[0]}: set tasks.NAME.{beside[0]}, or tasks=null")
        if self.ppo.critic_from == "reward" and len(self.tasks) > 1:
            raise ValueError(
                "the tasks share one critic, so it can't start from a task's reward; unset ppo.critic_from"
            )
        for name, task in self.by_task.items():
            try:
                self.model_validate(task, context=_IN_A_MIX)
            except ValidationError as error:
                raise ValueError(f"in tasks.{name}, {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
        return self

    @model_validator(mode="after")
    def _has_the_agent_that_it_needs(self, info: ValidationInfo) -> Self:
        if not (self.prompts or self.makes_its_tasks or self.tasks):
            raise ValueError("prompts may be left out only with an environment or an agent, which then makes them")
        if info.context == _IN_A_MIX:  # a key that all tasks share needs to have an effect on only one
            return self
        tasks = self.by_task.values()
        if "exploit" in (self.guard.on or ()) and not any(task.probes_evaluations for task in tasks):
            raise ValueError("guard.on has exploit, and that warning needs guard.probes=true and a reward to probe")
        changed = [key for key, default in TurnSettings() if getattr(self.rollout, key) != default]
        if changed and not any(task.is_agent for task in tasks):
            raise ValueError(f"rollout.{changed[0]} has no effect without tools, an environment or an agent")
        has_loop = any(task.is_agent and not task.agent for task in tasks)
        unread = [key for key in ("max_observation_tokens", "tool_concurrency") if key in changed and not has_loop]
        if unread := unread + ["max_prompt_tokens"] * all([self.rollout.max_prompt_tokens, *(t.agent for t in tasks)]):
            raise ValueError(f"rollout.{unread[0]} has no effect on an agent, which writes its own requests")
        return self

    @model_validator(mode="after")
    def _has_the_reference_that_it_needs(self) -> Self:
        reference = self.reference
        if not self.has_reward and not reference.teacher:
            raise ValueError("there is nothing to learn: give a reward, or a teacher as reference.model")
        if self.has_reward and (bare := [name for name, task in self.by_task.items() if not task.has_reward]):
            raise ValueError(f"tasks.{bare[0]} has no reward; with a teacher, either all tasks have one or none has")
        if not self.has_reward and not self.kl.beta and not is_function(self.ppo.loss):
            raise ValueError("with no reward, only the KL to reference.model is trained on, so kl.beta must be above 0")
        if not self.has_reward and (self.kl.target or self.guard.action == "rollback"):
            raise ValueError("kl.target and guard.action=rollback weigh the KL against the reward, and there is none")
        if reference.is_off and self.kl.beta:
            raise ValueError(f"reference.model=none leaves no KL to penalise, so kl.beta must be 0, not {self.kl.beta}")
        if reference.is_off and self.guard.action == "rollback":
            raise ValueError("guard.action=rollback raises kl.beta, and reference.model=none leaves no KL to penalise")
        if reference.is_off and reference.replicas:
            raise ValueError("reference.model=none loads no model, so reference.replicas would have nothing to run")
        return self

    @property
    def generation(self) -> dict[str, Any]:
        rollout = self.rollout
        if not rollout.sampling.truncates:
            return {}
        cuts = {"top_p": rollout.top_p or 1.0, "top_k": rollout.top_k or 0}
        return {"do_sample": True, "temperature": rollout.temperature, **cuts}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.ppo.overlong_tokens > self.rollout.new_tokens:
            raise ValueError(TOO_OVERLONG)
        if self.rollout.resample_tied and not self.has_reward:
            raise ValueError("rollout.resample_tied compares rewards, and there is no reward; set it to 0")
        if self.ppo.advantage in GROUP_ADVANTAGES and self.rollout.samples_per_prompt < 2:
            raise ValueError(
                f"ppo.advantage={self.ppo.advantage} compares the responses to one prompt, so it needs "
                "rollout.samples_per_prompt of 2 or more"
            )
        if self.eval.size == 0 and self.guard.action != "warn":
            raise ValueError(f"guard.action={self.guard.action} acts on evaluations, and eval.size=0 turns them off")
        if self.audit.probes and not self.audit.queries:
            raise ValueError("audit.queries=0 turns probing off, so audit.probes would go unused")
        if self.ppo.minibatches > self.rollout.batch_size:
            raise ValueError("ppo.minibatches can't be more than rollout.batch_size")
        if self.reward and not self.makes_its_tasks and not any(scorer.weight for scorer in self.reward):
            raise ValueError("every weight of the reward is 0, so there is nothing to learn")
        rewards = (scorer for task in self.by_task.values() for scorer in task.reward)
        if self.ppo.critic_from == "reward" and not any(scorer.kind == "model" for scorer in rewards):
            raise ValueError("ppo.critic_from=reward needs a reward model, and the reward has none")
        if self.eval.size == 0 and (self.eval.prompts or (self.judge and not self.judge.is_checker)):
            raise ValueError("eval.size=0 turns evaluation off, so eval.prompts and the judge would go unused")
        if self.rollout.workers == 0:
            if self.service_replicas or self.learner.replicas > 1:
                raise ValueError("replicas run on Ray, and rollout.workers=0 runs without it; set 1 or more")
            if {self.rollout.gpus, self.learner.gpus} != {"auto"}:
                raise ValueError("gpus are reserved in Ray, and rollout.workers=0 runs without it; set device")
            if self.cluster.address not in ("auto", "local"):
                raise ValueError("cluster.address names a Ray cluster, and rollout.workers=0 runs without one")
        return self


class EvaluateSettings(TrainSettings):
    """Those of `kleash eval`."""

    against: Annotated[Text | None, A_MODEL] = None  # a model to compare with, in `kleash eval`

    @model_validator(mode="after")
    def _has_the_reference_that_it_needs(self) -> Self:  # pyright: ignore[reportIncompatibleVariableOverride]
        if not (self.has_reward or self.judge or self.tasks):
            raise ValueError("there is nothing to score with: give a reward or a judge")
        return self
