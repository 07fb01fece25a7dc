"""What the learner reports about one iteration's update."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class StepStats:
    """One minibatch. Losses and the like are means over its tokens, taken before its optimiser step."""

    applied: bool  # false if a gradient was not finite
    grad_norm: float
    critic_grad_norm: float | None
    policy_loss: float
    entropy: float
    # Of the responses that went through the model. Those with no gradient don't.
    clip_fraction: float | None = None
    approx_kl: float | None = None
    logprob_gap: float | None = None
    value_loss: float | None = None


@dataclass(frozen=True)
class Rate:
    lr: float
    kl: float  # in nats a token, by which a first step at that rate moves the policy


@dataclass(frozen=True)
class Update:
    steps: Sequence[StepStats]
    beta: float
    lr: float
    tried_rates: Sequence[Rate]  # in the update in which `ppo.lr=auto` takes the last of them
    step_size: float  # what the policy's learning rate was multiplied by, for batches whose scores tie
    explained_variance: float | None
    logprob_gap: float | None  # between the sampler and the learner as it was before the update
    truncated: float | None  # the share of importance weights that met their cap
    outliers: Sequence[int]  # places in the batch
