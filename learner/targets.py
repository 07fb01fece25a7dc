"""From a batch's scores and log-probs to what each token is trained toward."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..config.train import PPOSettings
from .advantages import following, gae, grpo_divisors, leave_one_out, sums_to_go, token_rewards, whiten, with_itself
from .experience import UNKNOWN, TokenTargets
from .ties import Signal, Ties
from .user_functions import UserAdvantage


@dataclass(frozen=True)
class Observed:
    scores: Tensor  # [responses], centred
    compared: Tensor  # [responses]: the scores again; in a run with no reward, the KL term
    lengths: Tensor  # [responses], in actions
    spans: Tensor  # [sequences], in actions. An episode may have several
    owners: Tensor  # [sequences]: the response that each is of
    groups: Tensor  # [responses]
    tied: Tensor  # [responses]: whether its score ties with all that it is compared with
    lone_margins: Tensor  # [responses]: in a run that has ties, by how much one alone breaks the tie; else 0
    sampled: Tensor  # [actions], as are the rest: the sampler's log-probs
    old: Tensor  # as in `TokenTargets`
    reference: Tensor
    values: Tensor


class Scaling(NamedTuple):
    beta: float
    rewards: float  # what `ppo.whiten_rewards` divides by
    unit: float  # stands in for the scores' spread until they have differed; 0 if β is


def token_targets(
    batch: Observed,
    ppo: PPOSettings,
    placement: str,
    scaling: Scaling,
    ties: Ties,
    function: UserAdvantage | None,
) -> tuple[TokenTargets, Signal]:
    """β is in the reward's units, so whatever divides the rewards or the advantages divides it too."""
    lengths, log_ratio = batch.lengths, batch.old.where(batch.old != UNKNOWN, batch.sampled) - batch.reference
    beta_in_reward = scaling.beta if placement == "reward" else 0.0
    spans, elsewhere = batch.spans, _of_other_sequences(log_ratio, batch)
    log_ratio = log_ratio + elsewhere
    rewards = token_rewards(batch.scores[batch.owners], log_ratio, spans, beta_in_reward) / scaling.rewards
    kl_to_go = sums_to_go(log_ratio, spans, ppo.gamma)
    is_tied = bool(batch.tied.all())
    if ppo.advantage == "gae":
        advantages, returns = gae(rewards, batch.values, spans, ppo.gamma, ppo.lam)
        if batch.lone_margins.any():
            alone = _without_critic(batch, kl_to_go, beta_in_reward, ppo.gamma) / scaling.rewards
            advantages = torch.where(batch.lone_margins.bool().repeat_interleave(lengths), alone, advantages)
    elif ppo.advantage == "reinforce_pp":
        advantages = returns = sums_to_go(rewards, spans, ppo.gamma)
    else:
        returns = sums_to_go(rewards, spans, 1.0)
        totals = returns[lengths.cumsum(0) - lengths]
        if function:
            advantages, is_tied = _from_user(function, totals, batch, scaling, ppo.whiten_advantages)
        else:
            # With no KL in its rewards, a tied group's advantages are rounding. As zeros they need no pass.
            advantages = leave_one_out(totals, batch.groups) * ~(batch.tied & (beta_in_reward == 0))
        advantages = advantages.repeat_interleave(lengths)
    if is_tied:
        pull, divisors, signal = ties.kl_alone(kl_to_go, scaling.beta, scaling.rewards, scaling.unit)
        advantages = pull * (placement == "reward")
    else:
        advantages, divisors, signal = _normalised(advantages, batch, ppo, scaling)
    later_kl = ppo.gamma * following(kl_to_go, spans) + elsewhere
    targets = TokenTargets(
        sampled_logprobs=batch.sampled,
        old_logprobs=batch.old,
        ref_logprobs=batch.reference,
        old_values=batch.values,
        advantages=advantages,
        returns=returns,
        kl_weights=(scaling.beta - beta_in_reward) / divisors,
        later_kl=later_kl - later_kl.mean(),
    )
    return targets, signal


def _of_other_sequences(log_ratio: Tensor, batch: Observed) -> Tensor:
    """At each sequence's last action, the log-ratios of the rest of its episode.

    Sequences have no order, so each is credited as if all the others came after it: it ends with the episode's score,
    and pays for their KL. What in truth came before is only a baseline.
    """
    of_each = torch.stack([part.sum() for part in log_ratio.split(batch.spans.tolist())])
    of_episodes = torch.zeros_like(batch.scores).index_add(0, batch.owners, of_each)
    return torch.zeros_like(log_ratio).index_add(0, batch.spans.cumsum(0) - 1, of_episodes[batch.owners] - of_each)


def _from_user(
    function: UserAdvantage, totals: Tensor, batch: Observed, scaling: Scaling, is_whitened: bool
) -> tuple[Tensor, bool]:
    """Its advantages, and whether the batch counts as tied: whether they hold nothing but the KL term and rounding.

    The function decides that, since it may tell tied scores apart by their lengths.
    """
    rewards = batch.scores / scaling.rewards if batch.tied.all() else totals
    advantages = function(rewards, batch.lengths, batch.groups)
    left = advantages - advantages.mean() if is_whitened else advantages
    if left.abs().max() <= 1e-6 * torch.cat([advantages, rewards]).abs().max():
        return advantages, True
    return advantages if torch.equal(rewards, totals) else function(totals, batch.lengths, batch.groups), False


def _without_critic(batch: Observed, kl_to_go: Tensor, beta: float, gamma: float) -> Tensor:
    """A response that ties with all the others goes without the critic. So must one that alone does not.

    Else whether it gets a baseline would depend on its own score, and with rare successes β would act too large.
    """
    margins = token_rewards(batch.lone_margins[batch.owners], kl_to_go, batch.spans, 0.0)
    return sums_to_go(margins, batch.spans, gamma) - beta * (kl_to_go - kl_to_go.mean())


def _normalised(
    advantages: Tensor, batch: Observed, ppo: PPOSettings, scaling: Scaling
) -> tuple[Tensor, Tensor, Signal]:
    """The advantages to train on, and all that each token's reward has been divided by."""
    divisors = torch.ones_like(advantages)
    if ppo.advantage == "grpo":
        divisors = grpo_divisors(batch.compared / scaling.rewards, batch.groups, batch.tied)
        divisors = divisors.repeat_interleave(batch.lengths)
    elif ppo.advantage == "dr_grpo":
        divisors = with_itself(batch.groups).repeat_interleave(batch.lengths)
    advantages, divisors = advantages / divisors, divisors * scaling.rewards
    whitened, spread = whiten(advantages)
    signal = Signal(1.0, spread / float(divisors.reciprocal().mean()))
    return (whitened, divisors * spread, signal) if ppo.whiten_advantages else (advantages, divisors, signal)
