"""The PPO learner: shape the rewards, estimate advantages, then take several clipped epochs."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ..config.errors import RunError
from ..config.train import KLSettings, Penalties, PPOSettings
from ..data.order import Stream, generator
from ..models.compute import Compute
from ..models.cpu.tied_head import add_embedding_gradients_in_place
from ..models.critic import Critic
from ..models.policy import Policy
from ..models.source import ModelSource
from ..models.weight_sync import WeightPublisher, Weights
from ..storage.bundles import Bundle
from ..storage.files import FileChunk
from ..storage.meter import counted
from ..storage.samples import Sample, action_counts
from ..storage.scores import all_tie, unit_of
from ..storage.trajectories import Trajectories, mean, numbers
from ..storage.updates import Rate, StepStats, Update
from .advantages import explained_variance
from .controllers import Moments, adapted_beta
from .engine import EngineSpec, Learner
from .experience import UNKNOWN, Experience, TokenTargets
from .first_step import tried_rates
from .losses import SURROGATES
from .minibatch_loss import MinibatchLoss
from .targets import Observed, Scaling, token_targets
from .ties import NEGLIGIBLE_NATS, Ties
from .user_functions import UserAdvantage, UserFunctions, UserLoss

AUTO_IMPORTANCE_CAP = 2.0
SHARED_CRITIC_LR = 3e-4  # one linear layer that starts at zero would hardly move at the policy's rate
_STATE = "learner/state.json"


@dataclass(frozen=True)
class RewardCritic:
    """A reward model that the critic starts from, and its weight in the reward."""

    model: ModelSource
    weight: float


@dataclass(frozen=True)
class PPOSpec:
    """What a node needs to know to build a PPO learner."""

    engine: EngineSpec
    model: ModelSource
    critic: RewardCritic | None
    ppo: PPOSettings
    kl: KLSettings
    functions: UserFunctions
    penalties: Penalties
    temperature: float
    is_stale: bool  # batches come from older weights than the learner's
    has_cpu_workers: bool

    memory_advice = (
        "For the learner, lower learner.microbatch_tokens, or set learner.gradient_checkpointing=true. "
        "If its weights don't fit, use lora.rank, or learner.fsdp on more GPUs."
    )

    @property
    def bundles(self) -> list[Bundle]:
        return self.model.bundles + self.functions.bundles + (self.critic.model.bundles if self.critic else [])

    def build(self, compute: Compute) -> "PPOLearner":
        return PPOLearner(self, compute)


class PPOLearner(Learner):
    def __init__(self, spec: PPOSpec, compute: Compute) -> None:
        super().__init__(spec.engine, compute)
        self._spec, self._ppo = spec, spec.ppo
        self._user_loss = UserLoss(spec.functions.loss) if spec.functions.loss else None
        self._user_advantage = UserAdvantage(spec.functions.advantage) if spec.functions.advantage else None
        self._ties = Ties(spec.ppo, not (self._user_loss and self._user_loss.has_gradient_without_advantages()))
        self.policy, self._publisher = self._load_policy(compute)
        self.critic = self._load_critic()
        # Clipped against a stale policy, an update would find part of its room used up by the ones in between.
        auto_cap = AUTO_IMPORTANCE_CAP if compute.uses_bf16 or spec.is_stale else None
        self._importance_cap = auto_cap if spec.ppo.importance_cap == "auto" else spec.ppo.importance_cap
        surrogate, longest = self._user_loss or SURROGATES[spec.ppo.loss], spec.penalties.max_new_tokens
        self._loss = MinibatchLoss(spec.ppo, surrogate, spec.temperature, longest, self._importance_cap)
        self.beta = spec.kl.beta
        self._least_beta = 0.0
        self._scores = Moments()
        self._found_lr: float | None = None  # for `ppo.lr=auto`

    def update(self, iteration: int, trajectories: Trajectories) -> Update:
        """Train on one batch, in which every response has a reward."""
        self._schedule(iteration)
        experience = self.prepare(trajectories)
        steps, tried = list[StepStats](), list[Rate]()
        # An episode that broke stays in, or breaking it would be a way to escape a low reward.
        is_cut_off = np.array([not (each.finished or each.is_lost) for each in trajectories])
        masked = is_cut_off if self._ppo.mask_truncated else None
        minibatches = self._minibatches(iteration, experience, masked)
        self._find_old_logprobs(experience, minibatches)
        for rows in counted(minibatches, len(minibatches)):
            means = self.backward(experience, rows)
            tried += self._find_lr(iteration, experience, rows)
            self.engine.optimizers["policy"].scale_steps(self._ties.next_step_size(experience.signal))
            applied, norms = self.engine.step()
            if applied:
                self._ties.note_step(experience.signal)
            steps.append(StepStats(applied, norms["policy"], norms.get("critic"), **means))
            if self._ppo.max_approx_kl and means["approx_kl"] > self._ppo.max_approx_kl:
                break
        update = self._report(steps, tried, experience.targets, trajectories)
        if any(step.applied for step in steps):  # a batch that overflowed leaves no trace
            self._scores = self._scores.including(trajectories.penalised_rewards(self._spec.penalties), self._unit)
            kl = mean(response.kl for response in trajectories) or 0.0
            beta = adapted_beta(self.beta, kl, len(trajectories), self._spec.kl)
            self.beta = max(beta, self._least_beta)
        return update

    def prepare(self, trajectories: Trajectories) -> Experience:
        """The targets are made on the CPU, where their many small steps cost least."""
        sequences, spec = [response.sequences() for response in trajectories], self._spec
        samples: list[Sample] = [sequence for its in sequences for sequence in its]
        owners = np.arange(len(sequences)).repeat([*map(len, sequences)])
        groups = np.unique(trajectories.rows(), return_inverse=True)[1]
        sampled = _end_to_end(response.logprobs for response in trajectories)
        scores = trajectories.penalised_rewards(spec.penalties)
        centre, scale = self._centre_and_scale(scores)
        if self.critic and spec.critic and not self._scores.count:
            self.critic.start_as_reward_model(spec.critic.weight / scale, -centre / scale)
        if self.beta and trajectories[0].ref_logprobs is None:
            raise RunError(f"A rollback has raised β to {self.beta:g}. Resume with reference.always=true.")
        # The KL term is that of the learner's weights. Unless the batch is stale, the sampler's log-probs give it.
        is_recomputed = self._importance_cap and spec.is_stale and self.beta
        current = self._log_probs(samples) if is_recomputed else sampled
        old = torch.full_like(sampled, UNKNOWN) if self._importance_cap and not is_recomputed else current.clone()

        lengths, kl = torch.tensor(trajectories.lengths()), numbers(response.kl for response in trajectories)
        compared = scores if trajectories.has_reward else scores - self.beta * kl
        tied, margins = self._ties.find(compared, groups, self.beta, self._scores.mean)
        shape = lengths, torch.tensor(action_counts(samples)), torch.tensor(owners), torch.tensor(groups)
        by_action = sampled, old, _reference(trajectories, current), self._values(trajectories, samples)
        observed = Observed(_tensor(scores - centre), _tensor(compared - centre), *shape, tied, margins, *by_action)
        scaling, placement = Scaling(self.beta, scale, self._unit), spec.kl.placement
        targets, signal = token_targets(observed, self._ppo, placement, scaling, self._ties, self._user_advantage)
        teaches = (~tied | tied.all()).numpy() & (signal.strength == 1)
        return Experience(samples, groups[owners], owners, targets, signal, np.flatnonzero(teaches[owners]).tolist())

    def backward(self, experience: Experience, rows: np.ndarray | None = None) -> dict[str, float]:
        """Add the gradient of these rows' loss. Returns what was measured, as means over their actions."""
        rows = np.arange(len(experience.samples)) if rows is None else rows
        minibatch, taught = experience.select(rows), self._taught(experience, rows)
        totals = {"policy_loss": 0.0, "entropy": 0.0}
        measured: dict[str, float] = {}
        if len(taught):
            passed, at = experience.select(taught).to(self.policy.model.device), experience.actions_of(taught)
            totals = self.engine.run(passed.samples, self._loss.of(passed, minibatch))
            measured = {name: total / passed.actions for name, total in totals.items()}
            if (experience.targets.old_logprobs[at] == UNKNOWN).any():
                experience.targets.old_logprobs[at] = self.engine.from_all_ranks(passed.targets.old_logprobs)
        else:
            self.engine.optimizers["policy"].take_gradient_as_zero()
        if len(left_out := np.setdiff1d(rows, taught)):  # a sampled token's −log p is an estimate of the entropy
            totals["entropy"] -= float(experience.select(left_out).targets.sampled_logprobs.sum())
        return measured | {name: totals[name] / minibatch.actions for name in ("policy_loss", "entropy")}

    def _find_lr(self, iteration: int, experience: Experience, rows: np.ndarray) -> list[Rate]:
        """Once, for `ppo.lr=auto`: with the first gradient that has something to teach. Returns what was tried."""
        optimizer, is_due = self.engine.optimizers["policy"], self._ppo.lr == "auto" and not self._found_lr
        if not (is_due and np.isin(rows, experience.teaching).any() and 0 < optimizer.gradient_norm() < math.inf):
            return []
        samples = experience.select(self._taught(experience, rows)).samples
        tried = tried_rates(optimizer, optimizer.peak_lr, lambda: self._log_probs(samples))
        self._found_lr = tried[-1].lr
        self._schedule(iteration)
        return tried

    def _schedule(self, iteration: int) -> None:
        lr = (self._ppo.lr == "auto" and self._found_lr) or float(self._spec.engine.optimization.lr)
        for name in ["policy"] + ["critic"] * bool(self.critic and not self._ppo.critic_lr):
            self.engine.optimizers[name].peak_lr = lr
        self.engine.schedule(iteration)

    def _taught(self, experience: Experience, rows: np.ndarray) -> np.ndarray:
        """Those that must go through the models. The others add nothing to a gradient, and decide nothing."""
        ppo = self._ppo
        if self._user_loss or ppo.advantage == "gae" or ppo.entropy_coef or ppo.max_approx_kl:
            return rows
        return rows[experience.have_gradient()[rows]]

    def _minibatches(self, iteration: int, experience: Experience, masked: np.ndarray | None) -> list[np.ndarray]:
        randoms = (generator(self._spec.engine.seed, Stream.MINIBATCH, iteration, n) for n in range(self._ppo.epochs))
        return [rows for random in randoms for rows in experience.minibatches(self._ppo.minibatches, random, masked)]

    def _find_old_logprobs(self, experience: Experience, minibatches: list[np.ndarray]) -> None:
        """Of the rows that come after the first step. Those of the first minibatch are found by its own pass."""
        if minibatches and (experience.targets.old_logprobs == UNKNOWN).any():
            later = self._taught(experience, np.setdiff1d(np.concatenate(minibatches), minibatches[0]))
            if len(later):
                logprobs = self._log_probs(experience.select(later).samples)
                experience.targets.old_logprobs[experience.actions_of(later)] = logprobs

    def _log_probs(self, samples: list[Sample]) -> Tensor:
        temperature = self._spec.temperature
        return self.engine.per_action(
            "policy", samples, lambda policy, rows: policy(samples[rows], temperature)[0].logprobs
        )

    def _values(self, trajectories: Trajectories, samples: list[Sample]) -> Tensor:
        if self.critic:
            return self.engine.per_action("critic", samples, lambda critic, rows: critic(samples[rows]))
        if not self.policy.value_head:
            return torch.zeros(int(trajectories.lengths().sum()))
        if trajectories[0].values is None:  # its sampler can't give them
            return self.engine.per_action("policy", samples, lambda policy, rows: policy(samples[rows], 1.0)[1])
        return _end_to_end(response.values for response in trajectories)

    def _report(
        self, steps: list[StepStats], tried: list[Rate], targets: TokenTargets, trajectories: Trajectories
    ) -> Update:
        optimizers = self.engine.optimizers
        fit = explained_variance(targets.old_values, targets.returns) if "critic" in optimizers else None
        # Only before the first step do sampler and learner hold the same weights.
        gap, truncated = steps[0].logprob_gap if steps else None, None
        if self._importance_cap and (is_known := targets.old_logprobs != UNKNOWN).any():
            gaps = (targets.old_logprobs - targets.sampled_logprobs)[is_known]
            gap, truncated = float(gaps.abs().mean()), float((gaps.exp() > self._importance_cap).float().mean())
        outliers = self._outliers(trajectories.penalised_rewards(self._spec.penalties))
        lr = optimizers["policy"].lr
        return Update(steps, self.beta, lr, tried, self._ties.step_size, fit, gap, truncated, outliers)

    def _outliers(self, scores: np.ndarray) -> list[int]:
        """With β at 0 and nothing but zeros beside it, no penalty can be called large, so none is reported."""
        tamed = self._scores.tamed(scores, self._unit)
        return np.flatnonzero(tamed != scores).tolist() if self._unit or tamed.any() else []

    def _centre_and_scale(self, scores: np.ndarray) -> tuple[float, float]:
        """What to take from each score, and what to divide all rewards by."""
        moments = self._scores.including(scores, self._unit)
        centre = moments.mean if self._ppo.center_rewards and not self._user_advantage else 0.0
        if not self._ppo.whitens_rewards:
            return centre, 1.0
        if all_tie(np.array(moments.usual), NEGLIGIBLE_NATS * self.beta):
            return centre, self._unit or float(np.abs(scores).max()) or 1.0
        return centre, moments.spread

    @property
    def _unit(self) -> float:
        """From β as it was set, so that raising it tightens the leash even while all scores tie."""
        return unit_of(self._spec.kl.beta or self.beta)

    def _load_policy(self, compute: Compute) -> tuple[Policy, WeightPublisher]:
        policy = Policy(self.engine.load("policy", self._spec.model), self._ppo.critic == "shared")
        dtype = (compute.on_cpu() if self._spec.has_cpu_workers else compute).dtype
        is_alone_on_cpu = self._spec.engine.parallel.world_size == 1 and not compute.is_gpu
        publisher = WeightPublisher(policy, dtype, in_place=is_alone_on_cpu and dtype == torch.float32)
        if is_alone_on_cpu:
            add_embedding_gradients_in_place(policy)
        self.engine.add_model("policy", policy)
        self.engine.add_optimizer("policy", policy.model)
        return policy, publisher

    def _load_critic(self) -> Critic | None:
        """It has an optimiser of its own, clipped apart, so that its errors don't shorten the policy's step."""
        if self.policy.value_head:
            self.engine.add_optimizer("critic", self.policy.value_head, self._ppo.critic_lr or SHARED_CRITIC_LR)
        if not self._ppo.has_separate_critic:
            return None
        start = self._spec.critic
        loader = AutoModelForSequenceClassification if start else AutoModelForCausalLM
        critic = Critic(self.engine.load("critic", start.model if start else self._spec.model, loader))
        self.engine.add_model("critic", critic)
        self.engine.add_optimizer("critic", critic, self._ppo.critic_lr)
        return critic

    def publish(self) -> Iterator[Weights]:
        """What the workers need to sample."""
        return self._publisher.publish()

    def policy_files(self) -> Iterator[FileChunk]:
        return self.engine.weight_files("policy")

    def checkpoint(self) -> Iterator[FileChunk]:
        betas = {"beta": self.beta, "least_beta": self._least_beta, "beta_setting": self._spec.kl.beta}
        state = {**betas, "lr": self._found_lr, "scores": asdict(self._scores), **self._ties.state()}
        yield FileChunk(_STATE, json.dumps(state).encode())
        yield from self.engine.checkpoint()

    def restore(self, chunk: FileChunk) -> None:
        if chunk.name != _STATE:
            self.engine.restore(chunk)
            return
        state = json.loads(bytes(chunk.content))
        self._scores = Moments(**state["scores"])
        self._found_lr = state.get("lr") or self._found_lr  # it outlasts a rollback to the start
        self._ties.restore(state)
        if state["beta_setting"] == self._spec.kl.beta:  # else the user has said what β is to be now
            self._least_beta = max(self._least_beta, state["least_beta"])
            self.beta = max(state["beta"] if self._spec.kl.target else self.beta, self._least_beta)

    def begin_rollback(self, beta: float, files: Collection[str]) -> None:
        """Get ready to `restore` these files of an earlier state, and never again let β fall below `beta`.

        They may hold the policy's weights alone. The critic then stays as it is, with its optimiser.
        """
        self.beta = self._least_beta = beta
        self._ties.forget_steps()
        for name, optimizer in self.engine.optimizers.items():
            if any(file.startswith(f"learner/{name}-") for file in files):
                optimizer.forget()


def _reference(trajectories: Trajectories, policy: Tensor) -> Tensor:
    """The log-probs that the KL is measured against. With no reference, the policy's own, so that it is zero.

    Top-p and top-k divide the policy's probabilities by the share that they keep. The reference's are divided by
    the same number, so that the KL term stays the log-ratio of the two models, and is zero at the start.
    """
    if trajectories[0].ref_logprobs is None:
        return policy
    reference = _end_to_end(response.ref_logprobs for response in trajectories)
    if trajectories[0].kept_logprob is None:
        return reference
    return reference - _end_to_end(response.kept_logprob for response in trajectories)


def _end_to_end(arrays: Iterable[np.ndarray | None]) -> Tensor:
    """[actions], of a field that all the trajectories have."""
    return _tensor(np.concatenate([array for array in arrays if array is not None]))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
