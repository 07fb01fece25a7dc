"""The PPO learner: shape the rewards, estimate advantages, then take several clipped epochs."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..config.sections import LoraSettings, Memory
from ..config.train import KLSettings, PPOSettings
from ..data.bundles import Bundle
from ..data.files import Piece
from ..data.order import Stream, generator
from ..data.trajectories import Trajectories
from ..data.updates import StepStats, Update
from ..models.compute import Compute
from ..models.critic import Critic
from ..models.export import export
from ..models.loading import load_model, recompute_activations
from ..models.lora import add_adapters
from ..models.packing import microbatches
from ..models.policy import Policy, chosen
from ..models.source import ModelSource
from ..models.weights import Weights, trainable
from . import losses
from .advantages import explained_variance, following, gae, sums_to_go, token_rewards, whiten
from .controllers import Moments, adapted_beta
from .experience import Experience, TokenTargets
from .optimizer import Optimizer


@dataclass(frozen=True)
class RewardCritic:
    """A reward model that the critic starts from, and its weight in the reward."""

    model: ModelSource
    weight: float


@dataclass(frozen=True)
class LearnerSpec:
    model: ModelSource
    critic: RewardCritic | None
    lora: LoraSettings
    ppo: PPOSettings
    kl: KLSettings
    memory: Memory
    temperature: float
    iterations: int
    seed: int

    @property
    def bundles(self) -> list[Bundle]:
        return self.model.bundles + (self.critic.model.bundles if self.critic else [])

    def build(self, compute: Compute) -> "PPOLearner":
        return PPOLearner(self, compute)


class PPOLearner:
    def __init__(self, spec: LearnerSpec, compute: Compute) -> None:
        self._spec = spec
        self._ppo = spec.ppo
        self.policy = Policy(load_model(spec.model, compute), compute)
        self._adapters = add_adapters(self.policy.model, spec.lora, spec.seed)
        if spec.critic:
            trunk = load_model(spec.critic.model, compute, AutoModelForSequenceClassification)
        else:
            trunk = load_model(spec.model, compute)
        self.critic = Critic(trunk, compute)
        add_adapters(trunk, spec.lora, spec.seed, is_classifier=bool(spec.critic))
        if spec.memory.gradient_checkpointing:
            recompute_activations(self.policy.model)
            recompute_activations(self.critic)
        # Two optimisers, clipped apart: the critic's gradient is in the reward's units, the policy's is not.
        self._optimizers = {
            "policy": Optimizer(self.policy.model, spec.ppo),
            "critic": Optimizer(self.critic, spec.ppo, spec.ppo.critic_lr),
        }
        self.beta = spec.kl.beta
        self._scores = Moments()

    def update(self, iteration: int, trajectories: Trajectories) -> Update:
        """Train on one batch, in which every response has a reward."""
        for optimizer in self._optimizers.values():
            optimizer.schedule(iteration, self._spec.iterations)
        experience = self.prepare(trajectories)
        steps: list[StepStats] = []
        for minibatch in self._minibatches(iteration, experience):
            steps.append(self._step(minibatch))
            if steps[-1].approx_kl > (self._ppo.max_approx_kl or math.inf):
                break
        fit = explained_variance(experience.targets.old_values, experience.targets.returns)
        update = Update(steps, self.beta, self._optimizers["policy"].lr, fit)
        if any(step.applied for step in steps):  # a batch that overflowed leaves no trace
            self._scores = self._scores.including(self._penalised_scores(trajectories))
            self.beta = adapted_beta(self.beta, trajectories.mean("kl") or 0.0, len(trajectories), self._spec.kl)
        return update

    @torch.no_grad()
    def prepare(self, trajectories: Trajectories) -> Experience:
        prompts, responses = trajectories.token_ids("prompt_ids"), trajectories.token_ids("completion_ids")
        lengths = torch.tensor(trajectories.lengths(), device=self.policy.model.device)
        old, reference = (self._tensor(trajectories.per_token(name)) for name in ("logprobs", "ref_logprobs"))
        scores = self._penalised_scores(trajectories)
        centre, scale = self._centre_and_scale(scores)
        if self._spec.critic and not self._scores.count:
            self.critic.start_as_reward_model(self._spec.critic.weight / scale, -centre / scale)
        sizes = trajectories.lengths("prompt_ids") + trajectories.lengths()
        cuts = microbatches(sizes, self._spec.memory.microbatch_tokens)
        values = torch.cat([self.critic(prompts[rows], responses[rows]) for rows in cuts])

        # β is in the reward's units, so whatever divides the rewards or the advantages divides it too.
        beta_in_reward = self.beta if self._spec.kl.placement == "reward" else 0.0
        rewards = token_rewards(self._tensor(scores - centre), old - reference, lengths, beta_in_reward) / scale
        advantages, returns = gae(rewards, values, lengths, self._ppo.gamma, self._ppo.lam)
        advantages, spread = whiten(advantages) if self._ppo.whiten_advantages else (advantages, 1.0)
        later_kl = self._ppo.gamma * following(sums_to_go(old - reference, lengths, self._ppo.gamma), lengths)

        targets = TokenTargets(old, reference, values, advantages, returns, later_kl - later_kl.mean())
        return Experience(prompts, responses, targets, (self.beta - beta_in_reward) / scale / spread)

    def backward(self, minibatch: Experience) -> dict[str, float]:
        """Add the gradient of the minibatch's loss, a mean over its tokens however it is cut up."""
        means: dict[str, Tensor] = {}
        for micro in minibatch.microbatches(self._spec.memory.microbatch_tokens):
            for loss_of in (self._policy_loss, self._critic_loss):
                loss, per_token = loss_of(micro)
                (loss.sum() / minibatch.tokens).backward()
                for name, values in per_token.items():
                    means[name] = means.get(name, 0) + values.detach().sum() / minibatch.tokens
        return {name: float(mean) for name, mean in means.items()}

    def _policy_loss(self, batch: Experience) -> tuple[Tensor, dict[str, Tensor]]:
        targets = batch.targets
        distribution = self.policy.distributions(batch.prompts, batch.responses, self._spec.temperature)
        logprobs = chosen(distribution, self.policy.tokens(batch.responses))
        entropy = losses.entropy(distribution if self._ppo.entropy_coef else distribution.detach())
        log_ratio = logprobs - targets.old_logprobs
        ratio = log_ratio.exp()

        surrogate = losses.clipped_surrogate(ratio, targets.advantages, self._ppo.clip)
        loss = -surrogate - self._ppo.entropy_coef * entropy
        if batch.kl_weight:
            loss = loss + batch.kl_weight * losses.kl_loss(ratio, logprobs - targets.ref_logprobs, targets.later_kl)
        return loss, {
            "policy_loss": -surrogate,
            "entropy": entropy,
            "clip_fraction": (ratio - 1).abs() > self._ppo.clip,
            "approx_kl": losses.approx_kl(log_ratio),
            "logprob_gap": log_ratio.abs(),
        }

    def _critic_loss(self, batch: Experience) -> tuple[Tensor, dict[str, Tensor]]:
        values = self.critic(batch.prompts, batch.responses)
        error = losses.value_loss(values, batch.targets.old_values, batch.targets.returns, self._ppo.value_clip)
        return self._ppo.value_coef * error, {"value_loss": error}

    def _step(self, minibatch: Experience) -> StepStats:
        means = self.backward(minibatch)
        norms = {name: optimizer.clip() for name, optimizer in self._optimizers.items()}
        is_finite = all(map(math.isfinite, norms.values()))
        for optimizer in self._optimizers.values():
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
        return StepStats(applied=is_finite, grad_norm=norms["policy"], critic_grad_norm=norms["critic"], **means)

    def _minibatches(self, iteration: int, experience: Experience) -> Iterator[Experience]:
        for epoch in range(self._ppo.epochs):
            random = generator(self._spec.seed, Stream.MINIBATCH, iteration, epoch)
            yield from experience.minibatches(self._ppo.minibatches, random)

    def _centre_and_scale(self, scores: np.ndarray) -> tuple[float, float]:
        """What to take from each score, and what to divide all rewards by."""
        moments = self._scores.including(scores)
        return moments.mean if self._ppo.center_rewards else 0.0, moments.spread if self._ppo.whiten_rewards else 1.0

    def _penalised_scores(self, trajectories: Trajectories) -> np.ndarray:
        return trajectories.numbers("reward") - self._ppo.missing_eos_penalty * (1 - trajectories.numbers("finished"))

    def _tensor(self, array: object) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.policy.model.device)

    def weights(self) -> Weights:
        return Weights.of(trainable(self.policy.model))

    def export(self) -> Iterator[Piece]:
        return export(self.policy.model, self._spec.model, self._adapters)

    def checkpoint(self) -> Iterator[Piece]:
        state = {"beta": self.beta, "beta_setting": self._spec.kl.beta, "scores": asdict(self._scores)}
        yield Piece("learner/state.json", json.dumps(state).encode())
        for name, optimizer in self._optimizers.items():
            yield from optimizer.pieces(f"learner/{name}")

    def restore(self, piece: Piece) -> None:
        if piece.name != "learner/state.json":
            self._optimizers[piece.name.removeprefix("learner/").partition("-")[0]].restore(piece)
            return
        state = json.loads(bytes(piece.content))
        self._scores = Moments(**state["scores"])
        if self._spec.kl.target and state["beta_setting"] == self._spec.kl.beta:  # else the settings say what β is
            self.beta = state["beta"]
