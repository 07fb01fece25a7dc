"""One minibatch's loss for PPO and its kin, as the engine wants it: for each model, a function of some rows."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..config.train import PPOSettings
from ..models.head import Loss
from . import losses
from .engine import MicrobatchLoss
from .experience import Experience, TokenTargets


class MinibatchLoss:
    def __init__(
        self,
        ppo: PPOSettings,
        surrogate: losses.SurrogateLoss,
        temperature: float,
        max_new_tokens: int,
        importance_cap: float | None,
    ) -> None:
        self._ppo, self._surrogate, self._clip = ppo, surrogate, losses.Clip(ppo.clip, ppo.clip_high or ppo.clip)
        self._temperature, self._max_new_tokens, self._cap = temperature, max_new_tokens, importance_cap or 1.0

    def of(self, passed: Experience, minibatch: Experience) -> dict[str, MicrobatchLoss]:
        """For the rows of `passed`, which is the part of `minibatch` that goes through the models."""
        critic = {"critic": partial(self._critic_loss, passed, minibatch)} if self._ppo.has_separate_critic else {}
        return {"policy": partial(self._policy_loss, passed, minibatch), **critic}

    def _policy_loss(
        self, passed: Experience, minibatch: Experience, policy: nn.Module, rows: slice
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch, weight, surrogates = passed[rows], 1 / minibatch.actions, list[losses.Surrogate]()

        def loss_of(responses: slice, logprobs: Tensor) -> Tensor:
            part = batch[responses]
            part.targets.learn_old_logprobs(logprobs.detach())
            surrogate = self._surrogate(logprobs, part, self._clip)
            surrogates.append(surrogate._replace(loss=surrogate.loss.detach()))
            terms = losses.policy_loss(surrogate.loss, logprobs, part.targets, self._cap)
            return self._weights(part, minibatch) * terms

        loss = Loss(loss_of, entropy_bonus=weight * self._ppo.entropy_coef)
        output, values = policy(batch.samples, self._temperature, loss)
        log_ratio = output.logprobs - batch.targets.old_logprobs
        measured = {
            "policy_loss": torch.cat([surrogate.loss for surrogate in surrogates]),
            "entropy": output.entropy,
            "clip_fraction": torch.cat([surrogate.is_clipped for surrogate in surrogates]),
            "approx_kl": losses.approx_kl(log_ratio),
            "logprob_gap": log_ratio.abs(),
        }
        if values is None:
            return output.loss, measured
        value_loss, errors = self._value_loss(values, batch.targets, weight)
        return output.loss + value_loss, measured | errors

    def _weights(self, responses: Experience, minibatch: Experience) -> Tensor | float:
        """What each action of `responses` counts for in the minibatch's mean."""
        if self._ppo.loss_mean == "token":
            return 1 / minibatch.actions
        lengths = np.bincount(minibatch.episodes, minibatch.lengths).astype(np.int64)
        episodes = int(np.count_nonzero(lengths))
        if self._ppo.loss_mean == "response":
            return 1 / (episodes * responses.on_each_action(lengths[responses.episodes]))
        return 1 / (episodes * self._max_new_tokens)

    def _critic_loss(
        self, passed: Experience, minibatch: Experience, critic: nn.Module, rows: slice
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch = passed[rows]
        return self._value_loss(critic(batch.samples), batch.targets, 1 / minibatch.actions)

    def _value_loss(self, values: Tensor, targets: TokenTargets, weight: float) -> tuple[Tensor, dict[str, Tensor]]:
        errors = losses.value_loss(values, targets.old_values, targets.returns, self._ppo.value_clip)
        return weight * self._ppo.value_coef * errors.sum(), {"value_loss": errors}
