"""The terms of the losses. Tensors are [actions], whole responses end to end, unless a docstring says otherwise."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .experience import Experience, TokenTargets


class Clip(NamedTuple):
    """The ratio's range is 1 − low to 1 + high."""

    low: float
    high: float

    def excludes(self, ratio: Tensor) -> Tensor:
        return (ratio < 1 - self.low) | (ratio > 1 + self.high)


class Surrogate(NamedTuple):
    loss: Tensor
    is_clipped: Tensor


# What `ppo.loss` names. It gets the policy's log-probs of some whole responses, and those responses.
SurrogateLoss = Callable[[Tensor, Experience, Clip], Surrogate]


def ppo_loss(logprobs: Tensor, batch: Experience, clip: Clip) -> Surrogate:
    """One ratio for each token."""
    ratio = (logprobs - batch.targets.old_logprobs).exp()
    return Surrogate(-clipped_surrogate(ratio, batch.targets.advantages, clip), clip.excludes(ratio))


def gspo_loss(logprobs: Tensor, batch: Experience, clip: Clip) -> Surrogate:
    """One ratio for a response: the geometric mean of its tokens'.

    Its gradient goes through each token's own log-prob. That is the same gradient where a response has one
    advantage, and also suits a critic's, which differ from token to token.
    """
    fixed = logprobs.detach()
    ratio = (batch.response_means(fixed - batch.targets.old_logprobs) + (logprobs - fixed)).exp()
    return Surrogate(-clipped_surrogate(ratio, batch.targets.advantages, clip), clip.excludes(ratio))


def cispo_loss(logprobs: Tensor, batch: Experience, clip: Clip) -> Surrogate:
    """The capped ratio is a constant weight on A·log π, so no token loses its gradient."""
    ratio, cap = (logprobs.detach() - batch.targets.old_logprobs).exp(), 1 + clip.high
    return Surrogate(-ratio.clamp(max=cap) * batch.targets.advantages * logprobs, ratio > cap)


SURROGATES: dict[str, SurrogateLoss] = {"clip": ppo_loss, "gspo": gspo_loss, "cispo": cispo_loss}


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Clip) -> Tensor:
    """PPO's objective, min(ρA, clip(ρ)·A)."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip.low, 1 + clip.high) * advantage)


def policy_loss(surrogate: Tensor, logprobs: Tensor, targets: TokenTargets, importance_cap: float) -> Tensor:
    """The surrogate's loss and the KL term, corrected for a sampler that differs from the learner.

    With the KL in the reward, `kl_weights` is zero.
    """
    kl = kl_loss((logprobs - targets.old_logprobs).exp(), logprobs - targets.ref_logprobs, targets.later_kl)
    importance = (targets.old_logprobs - targets.sampled_logprobs).exp().clamp(max=importance_cap)
    return importance * (targets.kl_weights * kl + surrogate)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """(V − R)², with no credit for moving V further than `clip` from its value before the update."""
    error = (values - returns).square()
    if clip is None:
        return error
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum(error, (clipped - returns).square())


def kl_loss(ratio: Tensor, log_ratio_to_reference: Tensor, later_kl: Tensor) -> Tensor:
    """A term whose expected gradient is that of the KL between whole responses.

    A token changes the KL twice: by its own log-ratio k, and by the states it leads to, whose log-ratios
    sum to `later_kl`. The gradient here is ρ·∇log π·(k + later_kl). The usual estimators k1 and k3 have
    the right value but another gradient, so they lead to another optimum.
    """
    return ratio * (log_ratio_to_reference - 1 + later_kl) + 1


def approx_kl(log_ratio: Tensor) -> Tensor:
    """ρ − 1 − log ρ, an estimate of KL(old policy ‖ policy) that is never negative."""
    return log_ratio.expm1() - log_ratio


def ranking_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """Bradley-Terry, −log σ(r_chosen − r_rejected); tensors are [pairs]."""
    return -torch.nn.functional.logsigmoid(chosen - rejected)


def dpo_loss(margins: Tensor, beta: float) -> Tensor:
    """`margins` is [pairs]: log π/π_ref of the chosen side, less that of the rejected one."""
    return -torch.nn.functional.logsigmoid(beta * margins)


def ipo_loss(margins: Tensor, beta: float) -> Tensor:
    return (margins - 1 / (2 * beta)).square()
