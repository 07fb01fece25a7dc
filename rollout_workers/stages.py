"""What happens to responses after sampling. Each stage fills in more of them, in a worker or in a pool of its own."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from ..config.cluster import Service
from ..config.errors import KleashError
from ..data.conversations import with_opening
from ..data.prompts import Purpose, Shard
from ..models.checks import FastPaths
from ..models.compute import Compute
from ..models.frozen import load_frozen
from ..models.policy import Policy
from ..models.prepare import prepare
from ..models.source import ModelSource
from ..rewards.classifier import ModelScorer
from ..rewards.protocol import Scores, ScoringBatch
from ..rewards.spec import ScorerSpec
from ..storage.bundles import Bundle
from ..storage.samples import Sample, action_starts
from ..storage.trajectories import Trajectories
from ..storage.trajectory import ACCURACY, JUDGE, OWN_REWARDS, Trajectory

_MEMORY_ADVICE = "For a service, lower learner.microbatch_tokens, which sizes its passes, or give it gpus=1."


@dataclass(frozen=True)
class ReferenceSpec:
    model: ModelSource
    temperature: float
    service: Service
    shared_stops: tuple[int, ...] = ()  # a teacher's and the policy's, if they differ. To the teacher they are one
    purposes: tuple[Purpose, ...] = (Purpose.TRAIN, Purpose.EVALUATE)  # for which something reads its log-probs
    name: str = "reference"
    time_limit: float | None = None
    tasks: tuple[str, ...] = ("",)  # whose shards it reads

    memory_advice = _MEMORY_ADVICE

    @property
    def bundles(self) -> list[Bundle]:
        return self.model.bundles

    def applies_to(self, purpose: Purpose) -> bool:
        return purpose in self.purposes

    def build(self, compute: Compute) -> "ReferenceStage":
        return ReferenceStage(
            Policy(prepare(load_frozen(self.model, compute), compute)), self.temperature, self.shared_stops
        )


class ReferenceStage:
    """The log-probs of the frozen starting model, or of a teacher, for the KL leash."""

    def __init__(self, reference: Policy, temperature: float, shared_stops: tuple[int, ...] = ()) -> None:
        """If it has adapters, it is the policy itself, and they are switched off here."""
        self._reference = reference
        self._temperature, self._shared_stops = temperature, shared_stops

    def annotate(self, shard: Shard, responses: Trajectories) -> Trajectories:
        # Without what top-p or top-k kept, since the reference's distribution is never cut.
        sequences = [sequence for response in responses if response.length for sequence in response.sequences()]
        samples = [Sample(sequence.prompt, sequence.completion, sequence.action_mask) for sequence in sequences]
        logprobs = self._log_probs(samples) if samples else np.zeros(0, np.float32)
        parts = np.split(logprobs, action_starts(responses)[1:-1])
        return Trajectories(
            replace(response, ref_logprobs=part, kl=_kl(response, part))
            for response, part in zip(responses, parts, strict=True)
        )

    def _log_probs(self, samples: list[Sample]) -> np.ndarray:
        with self._reference.adapters.off() if self._reference.adapters else nullcontext():
            logprobs = self._reference.log_probs(samples, self._temperature, self._shared_stops).float().cpu().numpy()
        if self._shared_stops:
            logprobs += _log_shares(np.concatenate([sample.actions for sample in samples]), self._shared_stops)
        return logprobs

    def fast_paths(self) -> dict[str, FastPaths]:
        return {} if self._reference.adapters else {"reference": self._reference.fast_paths}

    def close(self) -> None:
        pass


def _log_shares(actions: np.ndarray, stops: Sequence[int]) -> np.ndarray:
    """The teacher's chance of stopping is divided among the stop tokens as the policy uses them."""
    is_stop, shares = np.isin(actions, stops), np.zeros(len(actions), np.float32)
    _, which, counts = np.unique(actions[is_stop], return_inverse=True, return_counts=True)
    shares[is_stop] = np.log(counts[which] / is_stop.sum())
    return shares


def _kl(response: Trajectory, reference: np.ndarray) -> float:
    """Of the policy as it was before top-p or top-k renormalised its log-probs."""
    policy = response.logprobs if response.kept_logprob is None else response.logprobs + response.kept_logprob
    return float((policy.astype(np.float64) - reference).sum())


@dataclass(frozen=True)
class ScoringSpec:
    scorer: ScorerSpec
    iterations: int
    tasks: tuple[str, ...] = ("",)  # whose shards it scores

    memory_advice = _MEMORY_ADVICE

    @property
    def name(self) -> str:
        return f"{'+'.join(self.tasks)}/{self.scorer.name}".removeprefix("/")

    @property
    def service(self) -> Service:
        return self.scorer.settings

    @property
    def time_limit(self) -> float | None:
        return self.scorer.time_limit

    @property
    def bundles(self) -> list[Bundle]:
        return list(self.scorer.bundles)

    def applies_to(self, purpose: Purpose) -> bool:
        """A checker is cheap, and gives the accuracy of everything. Another judge sees only evaluations."""
        if purpose is Purpose.PROBE:
            return self.scorer.column != JUDGE
        if self.scorer.settings.is_checker or purpose is Purpose.EVALUATE:
            return True
        return purpose is Purpose.TRAIN and self.scorer.column != JUDGE

    def build(self, compute: Compute) -> "ScoringStage":
        return ScoringStage(self, compute)


class ScoringStage:
    def __init__(self, spec: ScoringSpec, compute: Compute) -> None:
        self._spec = spec
        self._scorer = spec.scorer.build(compute)

    def annotate(self, shard: Shard, responses: Trajectories) -> Trajectories:
        if self._spec.scorer.column in responses[0].scores:  # they have come back for another scorer
            return responses
        batch = ScoringBatch(
            prompts=[request.prompt for request in shard.requests],
            completions=[response.completion_text for response in responses],
            completion_ids=[response.completion.tolist() for response in responses],
            columns=[request.columns for request in shard.requests],
            prompt_indices=[request.prompt_index for request in shard.requests],
            iteration=shard.iteration,
            iterations=self._spec.iterations,
            prompt_ids=[response.prompt.tolist() for response in responses],
        )
        try:
            scores = self._scorer.score(_with_episodes(batch, responses))
        except KleashError:
            if shard.purpose is not Purpose.PROBE:
                raise
            scores = Scores([math.nan] * len(responses))
        return Trajectories(self._with_score(response, scores, at) for at, response in enumerate(responses))

    def _with_score(self, response: Trajectory, scores: Scores, at: int) -> Trajectory:
        name, score = self._spec.scorer.name, scores.values[at]
        return replace(
            response,
            scores={**response.scores, self._spec.scorer.column: None if score is None else float(score)},
            cut=response.cut if scores.cut is None else {**response.cut, name: scores.cut[at]},
            metrics={**response.metrics, **{f"{name}/{key}": value for key, value in scores.metrics.items()}},
            extra={**response.extra, **{f"{name}/{key}": texts[at] for key, texts in scores.extra.items()}},
        )

    def fast_paths(self) -> dict[str, FastPaths]:
        return {self._spec.scorer.column: self._scorer.fast_paths} if isinstance(self._scorer, ModelScorer) else {}

    def close(self) -> None:
        self._scorer.close()


def _with_episodes(batch: ScoringBatch, responses: Trajectories) -> ScoringBatch:
    if not (episodes := [response.episode for response in responses if response.episode]):
        return batch
    return replace(
        batch,
        prompts=list(map(with_opening, batch.prompts, (episode.opening for episode in episodes))),
        completions=[each.reply if each.has_outside_agent else each.completion_text for each in responses],
        prompt_ids=() if responses[0].has_outside_agent else batch.prompt_ids,
        messages=[episode.messages for episode in episodes],
        replies=[episode.reply for episode in episodes],
        environments=[episode.environment for episode in episodes],
    )


StageSpec = ReferenceSpec | ScoringSpec


def shared_stages(tasks: Mapping[str, Sequence[StageSpec]]) -> list[StageSpec]:
    """Every task's. A model that several use in the same way is loaded once."""
    stages: list[StageSpec] = []
    for task, its in tasks.items():
        after = 0  # each task keeps its own order, in which its first checker gives the accuracy
        for stage in its:
            at = next((at for at in range(after, len(stages)) if _is_same_model(stages[at], stage)), len(stages))
            stages[at : at + 1] = [replace(stage, tasks=(*(stages[at].tasks if stages[at:] else ()), task))]
            after = at + 1
    return stages


def _is_same_model(known: StageSpec, new: StageSpec) -> bool:
    if isinstance(known, ScoringSpec) and isinstance(new, ScoringSpec):
        ours, theirs = known.scorer, new.scorer
        return bool(ours.model) and (ours.role, ours.settings) == (theirs.role, theirs.settings)
    return replace(known, tasks=new.tasks) == new


def reward_weights(responses: Trajectories, scorers: Sequence[ScorerSpec]) -> dict[str, float]:
    weights = {scorer.column: scorer.settings.weight for scorer in scorers if scorer.column != JUDGE}
    given = (name for name in OWN_REWARDS if any(name in response.scores for response in responses))
    return weights | {name: 1.0 for name in given if name not in weights}


def with_totals(responses: Trajectories, scorers: Sequence[ScorerSpec]) -> Trajectories:
    """Add the reward, and the accuracy if a checker is judge or reward. Not every scorer sees every shard."""
    given, weights = responses.scores(), reward_weights(responses, scorers)
    has_reward = bool(weights) and weights.keys() <= given.keys()
    checkers = [scorer.column for scorer in scorers if scorer.settings.is_checker and scorer.column in given]
    checker = JUDGE if JUDGE in checkers else next(iter(checkers), None)
    return Trajectories(
        replace(
            response,
            reward=_reward(response, weights) if has_reward else None,
            scores={**response.scores, ACCURACY: response.scores[checker]} if checker else response.scores,
            forfeits=(*response.forfeits, ACCURACY) if checker in response.forfeits else response.forfeits,
        )
        for response in responses
    )


def _reward(response: Trajectory, weights: Mapping[str, float]) -> float:
    """The weighted sum of its parts. NaN if no part applies, if any failed, or if its episode was lost."""
    terms = [weight * score for part, weight in weights.items() if (score := response.scores[part]) is not None]
    if not terms or response.is_lost:
        return math.nan
    total = reduce(add, terms, 0.0)  # `sum` rounds in another way from Python 3.12 on
    return total if math.isfinite(total) else math.nan
