"""The settings of `kleash train`. docs/settings.md explains each one."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from .scorers import ScorerSettings, Service
from .sections import (
    Auto,
    Count,
    DataSource,
    Job,
    Memory,
    NonNegative,
    Optimization,
    Positive,
    Section,
    Share,
    Text,
    Texts,
    Whole,
)


class KLSettings(Section):
    beta: NonNegative = 0.05
    placement: Literal["reward", "loss"] = "reward"
    target: Positive | None = None
    horizon: Count = 10_000

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.target is not None and self.beta == 0:
            raise ValueError("a target scales beta, so beta must start above 0")
        if self.target is None and self.horizon != KLSettings.model_fields["horizon"].default:
            raise ValueError("horizon applies only with a target")
        return self


class RolloutSettings(Section):
    workers: Whole | Auto = 2
    batch_size: Count = 32
    samples_per_prompt: Count = 1
    max_new_tokens: Count = 24
    max_prompt_tokens: Count | None = None
    temperature: Positive = 1.0
    stop: Texts = ()
    max_staleness: Whole = 0
    shard_size: Count | Auto = "auto"
    threads: Count | Auto = "auto"
    cpus: NonNegative | Auto = "auto"
    gpus: NonNegative | Auto = "auto"

    @model_validator(mode="after")
    def _holds_whole_groups(self) -> Self:
        if self.batch_size % self.samples_per_prompt:
            raise ValueError("batch_size counts responses, so it must be a multiple of samples_per_prompt")
        return self


class LearnerSettings(Memory):
    replicas: Annotated[int, Field(ge=1, le=1)] = 1
    fsdp: bool = False
    threads: Count | Auto = "auto"
    cpus: NonNegative | Auto = "auto"
    gpus: NonNegative | Auto = "auto"

    @field_validator("fsdp")
    @classmethod
    def _is_not_sharded(cls, fsdp: bool) -> bool:
        if fsdp:
            raise ValueError("this version trains with one unsharded learner")
        return fsdp


class PPOSettings(Optimization):
    epochs: Count = 2
    minibatches: Count = 2
    clip: Positive = 0.2
    advantage: Literal["gae"] = "gae"
    gamma: Share = 1.0
    lam: Share = 0.95
    critic: Literal["separate"] = "separate"
    critic_from: Literal["policy", "reward"] = "policy"
    critic_lr: Positive | None = None
    value_coef: NonNegative = 0.5
    value_clip: Positive | None = 0.2
    entropy_coef: NonNegative = 0.0
    whiten_advantages: bool = True
    center_rewards: bool = True
    whiten_rewards: bool = False
    missing_eos_penalty: NonNegative = 0.0
    max_approx_kl: Positive | None = None


class EvalSettings(Section):
    prompts: DataSource | None = None
    size: Whole = 256
    every: Count = 10


class CheckpointSettings(Section):
    every: Count = 10
    keep: Count = 2


class ClusterSettings(Section):
    address: Text = "auto"
    placement_timeout: Positive = 60
    min_deadline: Positive = 30
    max_wait: Positive = 1800
    retries: Whole = 5

    @field_validator("address")
    @classmethod
    def _is_an_address(cls, address: str) -> str:
        host, _, port = address.rpartition(":")
        is_host_and_port = host and "/" not in host and port.isdecimal() and int(port) < 2**16
        if address not in ("auto", "local") and not is_host_and_port:
            raise ValueError("it must be auto, local or HOST:PORT")
        return address


class TrainSettings(Job):
    prompts: DataSource
    reward: Annotated[list[ScorerSettings], Field(min_length=1)]
    judge: ScorerSettings | None = None
    reference: Service = Service()
    iterations: Count = 100
    kl: KLSettings = KLSettings()
    rollout: RolloutSettings = RolloutSettings()
    learner: LearnerSettings = LearnerSettings()
    ppo: PPOSettings = PPOSettings()
    eval: EvalSettings = EvalSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    cluster: ClusterSettings = ClusterSettings()

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.ppo.minibatches > self.rollout.batch_size:
            raise ValueError("ppo.minibatches can't be more than rollout.batch_size")
        if not any(scorer.weight for scorer in self.reward):
            raise ValueError("every weight of the reward is 0, so there is nothing to learn")
        if self.ppo.critic_from == "reward" and not any(scorer.model for scorer in self.reward):
            raise ValueError("ppo.critic_from=reward needs a reward model, and the reward has none")
        if self.judge and self.judge.weight != 1:
            raise ValueError("judge.weight has no effect: a judge is measured, never trained on")
        if self.eval.size == 0 and (self.eval.prompts or (self.judge and not self.judge.is_checker)):
            raise ValueError("eval.size=0 turns evaluation off, so eval.prompts and the judge would go unused")
        if self.rollout.workers == 0:
            if any(part and part.replicas for part in (self.reference, self.judge, *self.reward)):
                raise ValueError("replicas run on Ray, and rollout.workers=0 runs without it")
            if {self.rollout.gpus, self.learner.gpus} != {"auto"}:
                raise ValueError("gpus are reserved in Ray, and rollout.workers=0 runs without it; set device")
            if self.cluster.address not in ("auto", "local"):
                raise ValueError("cluster.address names a Ray cluster, and rollout.workers=0 runs without one")
        return self
