"""The sections of `kleash train`'s settings that say how to sample, and how to learn."""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from .agents import TurnSettings
from .algorithms import defaults_of
from .cluster import Replicas, Service
from .functions import checked_function, stored_function
from .sections import (
    Auto,
    Count,
    Memory,
    NonNegative,
    Optimization,
    Positive,
    Reserved,
    Section,
    Share,
    Text,
    Texts,
    Threads,
    Whole,
)
from .traits import A_FUNCTION, A_MODEL, Circumstance, Fixed, Sized
from .vllm import VllmSettings

NEW_TOKENS = 256  # for rollout.max_new_tokens=auto, where the context has room


class KLSettings(Section):
    beta: NonNegative = 0.05  # the price of one nat of KL, in the reward's units
    placement: Literal["reward", "loss"] = "reward"  # where the KL is charged
    target: Positive | None = None  # a KL in nats per response, which makes β adaptive
    horizon: Count = 10_000  # with a target, β changes by about 20% at most over this many responses

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.target is not None and self.beta == 0:
            raise ValueError("a target scales beta, so beta must start above 0")
        if self.target is None and self.horizon != KLSettings.model_fields["horizon"].default:
            raise ValueError("horizon applies only with a target")
        return self


class ReferenceSettings(Service):
    model: Annotated[Text | None, A_MODEL] = None  # the KL's reference: a teacher, or `none`; null is `model`
    always: Annotated[bool, Circumstance()] = False  # at `kl.beta=0`, measure each batch's KL, not only evaluations'

    @property
    def is_off(self) -> bool:
        return self.model in ("none", "None")

    @property
    def teacher(self) -> str | None:
        return None if self.is_off else self.model


class Sampling(NamedTuple):
    """What turns logits into the distribution that is sampled."""

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None

    @property
    def truncates(self) -> bool:
        return bool(self.top_k) or self.top_p not in (None, 1)


class Penalties(NamedTuple):
    """What a response's length takes from its score."""

    missing_eos: float
    overlong_tokens: int
    max_new_tokens: int


class WorkerSettings(Section):
    """The `rollout` keys that say how responses are sampled, whether or not they are trained on."""

    workers: Annotated[Whole | Auto | None, Circumstance()] = None
    """Ray actors that sample: null is 2, or one per free GPU; auto follows the cluster's size; 0 needs no Ray."""
    engine: Text = "native"  # the sampler: `native`, or `vllm`; see vllm.md
    vllm: VllmSettings = VllmSettings()
    max_new_tokens: Count | Auto = "auto"
    """The longest response or turn, stop token included; auto is 256, or what the context leaves."""
    max_prompt_tokens: Count | None = None  # a longer prompt is shortened; null is what fits
    temperature: Annotated[Positive, Fixed()] = 1.0  # for sampling, evaluation and all log-probs
    top_p: Annotated[Annotated[float, Field(gt=0, le=1)] | None, Fixed()] = None  # nucleus sampling; 1 is off
    top_k: Annotated[Whole | None, Fixed()] = None  # sample from this many likeliest tokens; 0 is off
    stop: Texts = ()  # strings that end a response, besides stop tokens; scorers don't see them
    shard_size: Annotated[Count | Auto, Sized()] = "auto"  # responses that a worker gets at once, in whole groups
    kv_cache_tokens: Annotated[Count | Auto | None, Sized()] = "auto"  # per worker; auto sets no limit on a CPU
    threads: Threads = "auto"  # per worker; auto divides the cores among them
    cpus: Reserved = "auto"  # what each worker reserves in Ray, whatever its threads; auto is 0.5
    gpus: Reserved = "auto"  # each worker's share of a GPU; with 0 it computes on the CPU

    @model_validator(mode="after")
    def _suits_its_engine(self) -> Self:
        if self.engine == "vllm" and self.sampling.truncates:
            raise ValueError(
                "the learner needs what top_p and top_k kept, and vLLM doesn't say; unset them, or rollout.engine"
            )
        if self.engine == "vllm" and self.temperature < 0.01:
            raise ValueError("vLLM samples at no temperature below 0.01; raise it, or unset rollout.engine")
        return self

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.top_k)

    @property
    def new_tokens(self) -> int:
        """An `auto` that has not been fitted to the model's context is the most that it can become."""
        return NEW_TOKENS if self.max_new_tokens == "auto" else self.max_new_tokens

    def in_whole_groups(self, group_size: int) -> Self:
        """With the shard size rounded up, so that a scorer gets all the responses to a prompt in one call."""
        if self.shard_size == "auto":
            return self
        return self.model_copy(update={"shard_size": math.ceil(self.shard_size / group_size) * group_size})


class RolloutSettings(TurnSettings, WorkerSettings):
    batch_size: Annotated[Count, Fixed()] = 32  # responses per iteration
    samples_per_prompt: Annotated[Count, Fixed()] = 1  # responses to each prompt
    resample_tied: Whole = 0  # further rounds of prompts that may replace groups whose rewards tie
    max_staleness: Annotated[Whole, Fixed()] = 0  # sample this many versions behind, while the learner trains

    @model_validator(mode="after")
    def _holds_whole_groups(self) -> Self:
        if self.batch_size % self.samples_per_prompt:
            raise ValueError(
                "batch_size counts responses, so it must be a multiple of samples_per_prompt, which is "
                f"{self.samples_per_prompt}"
            )
        if self.resample_tied and self.samples_per_prompt < 2:
            raise ValueError(
                "resample_tied compares the responses to one prompt, so samples_per_prompt must be 2 or more"
            )
        return self


class LearnerSettings(Replicas, Memory):
    pass


# What only a critic, or its generalised advantage estimates, would read.
CRITIC_KEYS = ("critic", "critic_from", "critic_lr", "value_coef", "value_clip", "gamma", "lam", "center_rewards")
GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo")
ADVANTAGES = ("gae", *GROUP_ADVANTAGES, "reinforce_pp")
LOSSES = ("clip", "gspo", "cispo")


def keys_unused_by(advantage: Any) -> tuple[str, ...]:
    used = CRITIC_KEYS if advantage == "gae" else ("gamma", "center_rewards") if advantage == "reinforce_pp" else ()
    return tuple(key for key in CRITIC_KEYS if key not in used)


def epochs_for(advantage: Any) -> int:
    """With no critic to fit, one will do."""
    return 2 if advantage == "gae" else 1


class PPOSettings(Optimization):
    usual_lrs: ClassVar = 1e-5, 2e-4

    lr: Positive | Auto = "auto"
    """AdamW's learning rate; auto is halved until a first step is safe; see method.md."""
    epochs: Count = 2  # passes over each batch
    minibatches: Count = 2  # optimiser steps per pass
    loss: Annotated[Any, A_FUNCTION] = "clip"  # `clip`, `gspo`, `cispo`, or your own as `file.py:name`
    clip: Positive = 0.2  # the ratio is clipped at 1 − this
    clip_high: Positive | None = None  # and at 1 + this; null is `ppo.clip`
    loss_mean: Literal["token", "response", "fixed"] = "token"  # how the tokens' losses are averaged
    mask_truncated: bool = False  # don't train on responses that hit the length limit
    overlong_tokens: Whole = 0  # over this many tokens before the length limit, a penalty grows from 0 to 1
    advantage: Annotated[Any, A_FUNCTION, Fixed(lambda name: name in ADVANTAGES and name)] = "gae"
    """`gae`, which alone has a critic; `grpo`, `dr_grpo`, `rloo`, `reinforce_pp`; or your own as `file.py:name`."""
    gamma: Share = 1.0  # the discount
    lam: Share = 0.95  # GAE's λ
    critic: Annotated[Literal["separate", "shared"], Fixed()] = "separate"  # a second model, or a head on the policy
    critic_from: Annotated[Literal["policy", "reward"], Fixed()] = "policy"  # what the critic starts as
    critic_lr: Positive | None = None  # null is `ppo.lr`, or 3e-4 for a shared critic
    value_coef: NonNegative = 0.5  # the value loss's weight; Adam undoes most of it, so tune `ppo.critic_lr` first
    value_clip: Positive | None = 0.2  # how far a value may move in one update, in whitened rewards; null is off
    entropy_coef: NonNegative = 0.0  # the entropy bonus's weight
    whiten_advantages: bool = True  # to mean 0 and variance 1 over the batch's tokens, unless all scores tie
    center_rewards: bool = True  # take off the running mean of the scores
    whiten_rewards: bool | Auto = "auto"
    """Divide rewards, KL included, by the scores' running spread; auto is true, except with your own advantage."""
    missing_eos_penalty: NonNegative = 0.0  # taken from the score of a response that hit the length limit
    max_approx_kl: Positive | None = None  # end an iteration's epochs once a step's `approx_kl` is above this
    importance_cap: Annotated[float, Field(ge=1)] | Auto | None = "auto"
    """On importance weights; auto is 2 with bf16 or `rollout.max_staleness`, and else null, which is off."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_epochs(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("epochs", "auto") == "auto":
            return given | {"epochs": epochs_for(given.get("advantage", "gae"))}
        return given

    @field_validator("loss")
    @classmethod
    def _is_a_loss(cls, loss: Any) -> Any:
        if defaults_of(loss) and loss not in LOSSES:
            raise ValueError(f"that is a whole algorithm, so set algorithm={loss}")
        return checked_function(loss, *LOSSES)

    @field_validator("advantage")
    @classmethod
    def _is_an_advantage(cls, advantage: Any) -> Any:
        return checked_function(advantage, *ADVANTAGES)

    @field_serializer("loss", "advantage")
    def _stored(self, function: Any) -> str:
        return stored_function(function)

    @model_validator(mode="after")
    def _has_the_critic_that_it_sets(self) -> Self:
        unused = keys_unused_by(self.advantage)
        if changed := [key for key in unused if getattr(self, key) != PPOSettings.model_fields[key].default]:
            raise ValueError(
                f"{changed[0]} has no effect with advantage={stored_function(self.advantage)}, which has no critic"
            )
        if self.critic == "shared" and self.critic_from == "reward":
            raise ValueError("a shared critic reads the policy's trunk, so it can't start from the reward model")
        return self

    @property
    def whitens_rewards(self) -> bool:
        """Under `auto`, a user's advantage function gets the rewards as they were given."""
        return self.advantage in ADVANTAGES if self.whiten_rewards == "auto" else self.whiten_rewards

    @property
    def has_separate_critic(self) -> bool:
        return self.advantage == "gae" and self.critic == "separate"
