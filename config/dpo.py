"""The settings of `kleash dpo`. docs/settings.md explains each one."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from .guard import EvalSettings, GuardSettings, VerdictSettings
from .scorers import ScorerSettings
from .sections import DataSource, Job, Memory, Positive
from .supervised import HeldOutSettings, PairSource, SupervisedSettings
from .train import (
    KLSettings,
    LearnerSettings,
    PPOSettings,
    RolloutSettings,
    TrainSettings,
    WorkerSettings,
)


class DPOEvalSettings(HeldOutSettings[PairSource]):
    prompts: DataSource | None = None


class DPOGuardSettings(VerdictSettings):
    action: Literal["warn", "stop"] = "warn"


class DPOSettings(SupervisedSettings):
    command: ClassVar = "dpo"

    data: PairSource
    eval: DPOEvalSettings = DPOEvalSettings()
    lr: Positive = 5e-6
    beta: Positive = 0.1
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    reward: list[ScorerSettings] = Field(default_factory=list)
    judge: ScorerSettings | None = None
    rollout: WorkerSettings = WorkerSettings()
    guard: DPOGuardSettings = DPOGuardSettings()

    @property
    def scorers(self) -> list[ScorerSettings]:
        """With any, evaluations also sample responses."""
        return [*self.reward, *filter(None, [self.judge])]

    @property
    def uses_ray(self) -> bool:
        has_services = any(scorer.replicas for scorer in self.scorers)
        return super().uses_ray or has_services or self.rollout.workers not in (None, 0)

    def for_sampling(self, iterations: int, prompts: int) -> TrainSettings:
        """Those of a PPO run that would sample and judge its `prompts` evaluation prompts in the same way."""
        workers = int(self.uses_ray) if self.rollout.workers is None else self.rollout.workers
        return TrainSettings.model_construct(
            **{key: getattr(self, key) for key in (*Job.model_fields, "reward", "judge", "checkpoint", "cluster")},
            prompts=self.eval.prompts or self.eval.data or self.data,
            iterations=iterations,
            kl=KLSettings(beta=self.beta),
            ppo=PPOSettings(advantage="reinforce_pp", minibatches=1),  # there is no critic to plan for
            rollout=RolloutSettings(**{**dict(self.rollout), "workers": workers}, batch_size=prompts),
            learner=LearnerSettings(**dict(self.learner), **{key: getattr(self, key) for key in Memory.model_fields}),
            eval=EvalSettings(prompts=self.eval.prompts, size=self.eval.size, every=self.eval.every),
            guard=GuardSettings(**dict(self.guard), probes=False),
        )

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_reference(cls, tree: Any) -> Any:
        if isinstance(tree, dict) and "reference" in tree:
            raise ValueError("DPO has no reference setting: its reference is always the starting model")
        return tree

    @model_validator(mode="after")
    def _samples_only_for_scorers(self) -> Self:
        changed = {"rollout": self.rollout != WorkerSettings(), "guard": self.guard != DPOGuardSettings()}
        unused = [key for key, is_set in {**changed, "eval.prompts": self.eval.prompts}.items() if is_set]
        if unused and not self.scorers:
            raise ValueError(f"{unused[0]} has no effect: DPO samples only to evaluate with a reward or a judge")
        if self.scorers and self.eval.size == 0:
            raise ValueError("eval.size=0 turns evaluation off, so the reward and the judge would go unused")
        if self.judge and self.judge.weight != 1:
            raise ValueError("judge.weight has no effect: a judge is measured, never trained on")
        if self.uses_ray and self.rollout.workers == 0:
            raise ValueError("this run uses Ray, and rollout.workers=0 samples without it; set 1 or more")
        if not self.uses_ray and self.rollout.gpus != "auto":
            raise ValueError("rollout.gpus is reserved in Ray, which this run doesn't use; set rollout.workers")
        return self
