"""What happens to responses after sampling. Each stage adds columns, in a worker or in a pool of its own."""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pyarrow as pa

from ..config.errors import KleashError
from ..config.scorers import Service
from ..data.conversations import with_opening
from ..data.prompts import Purpose, Shard
from ..models.checks import FastPaths
from ..models.compute import Compute
from ..models.frozen import load_frozen
from ..models.policy import Policy
from ..models.prepare import prepare
from ..models.source import ModelSource
from ..rewards.model import ModelScorer
from ..rewards.protocol import Scores, ScoringBatch
from ..rewards.spec import ScorerSpec
from ..storage.bundles import Bundle
from ..storage.trajectories import ENVIRONMENT_COPY, ENVIRONMENT_REWARD, Ending, Trajectories


class Stage(Protocol):
    def annotate(self, shard: Shard, responses: Trajectories) -> Trajectories: ...

    def fast_paths(self) -> dict[str, FastPaths]:
        """Of the model that it has loaded, if any."""
        ...

    def close(self) -> None: ...


_MEMORY_ADVICE = "For a service, lower learner.microbatch_tokens, which sizes its passes, or give it gpus=1."


@dataclass(frozen=True)
class ReferenceSpec:
    model: ModelSource
    temperature: float
    service: Service
    name: str = "reference"
    time_limit: float | None = None

    memory_advice = _MEMORY_ADVICE

    @property
    def bundles(self) -> list[Bundle]:
        return self.model.bundles

    def applies_to(self, purpose: Purpose) -> bool:
        return purpose in (Purpose.TRAIN, Purpose.EVALUATE)

    def build(self, compute: Compute) -> Stage:
        return ReferenceStage(Policy(prepare(load_frozen(self.model, compute), compute)), self.temperature)


class ReferenceStage:
    """The log-probs of the frozen starting model, or of a teacher, for the KL leash."""

    def __init__(self, reference: Policy, temperature: float) -> None:
        """If it has adapters, it is the policy itself, and they are switched off here."""
        self._reference = reference
        self._temperature = temperature

    def annotate(self, shard: Shard, responses: Trajectories) -> Trajectories:
        is_action, adapters = responses.action_mask(), self._reference.adapters
        logprobs = np.zeros(len(is_action), np.float32)
        with adapters.off() if adapters else nullcontext():
            logprobs[is_action] = self._reference.log_probs(responses.samples(), self._temperature).cpu().numpy()
        offsets = np.concatenate([[0], np.cumsum(responses.lengths())]).astype(np.int32)
        kl = np.add.reduceat(is_action * (responses.untruncated_logprobs().astype(np.float64) - logprobs), offsets[:-1])
        return responses.with_columns({"ref_logprobs": pa.ListArray.from_arrays(offsets, logprobs), "kl": pa.array(kl)})

    def fast_paths(self) -> dict[str, FastPaths]:
        return {} if self._reference.adapters else {"reference": self._reference.fast_paths}

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class ScoringSpec:
    scorer: ScorerSpec
    iterations: int

    memory_advice = _MEMORY_ADVICE

    @property
    def name(self) -> str:
        return self.scorer.name

    @property
    def service(self) -> Service:
        return self.scorer.settings

    @property
    def time_limit(self) -> float | None:
        return self.scorer.time_limit

    @property
    def bundles(self) -> list[Bundle]:
        return self.scorer.bundles

    def applies_to(self, purpose: Purpose) -> bool:
        """A checker is cheap, and gives the accuracy of everything. Another judge sees only evaluations."""
        if purpose is Purpose.PROBE:
            return self.scorer.column != "judge"
        if self.scorer.settings.is_checker or purpose is Purpose.EVALUATE:
            return True
        return purpose is Purpose.TRAIN and self.scorer.column != "judge"

    def build(self, compute: Compute) -> Stage:
        return ScoringStage(self, compute)


class ScoringStage:
    def __init__(self, spec: ScoringSpec, compute: Compute) -> None:
        self._spec = spec
        self._scorer = spec.scorer.build(compute)

    def annotate(self, shard: Shard, responses: Trajectories) -> Trajectories:
        batch = ScoringBatch(
            prompts=[request.prompt for request in shard.requests],
            completions=responses.values("completion"),
            completion_ids=responses.values("completion_ids"),
            columns=[request.columns for request in shard.requests],
            prompt_indices=[request.prompt_index for request in shard.requests],
            iteration=shard.iteration,
            iterations=self._spec.iterations,
            prompt_ids=responses.values("prompt_ids"),
        )
        name = self._spec.name
        try:
            scores = self._scorer.score(_with_episodes(batch, responses))
        except KleashError:
            if shard.purpose is not Purpose.PROBE:
                raise
            scores = Scores([math.nan] * len(responses))
        columns = {self._spec.scorer.column: pa.array(scores.values, pa.float64())}
        if scores.cut is not None:
            columns[f"cut/{name}"] = pa.array(scores.cut, pa.bool_())
        for metric, value in scores.metrics.items():
            columns[f"metric/{name}/{metric}"] = pa.array([value] * len(responses), pa.float64())
        for extra, values in scores.extra.items():
            columns[f"extra/{name}/{extra}"] = pa.array(values, pa.string())
        return responses.with_columns(columns)

    def fast_paths(self) -> dict[str, FastPaths]:
        return {self._spec.scorer.column: self._scorer.fast_paths} if isinstance(self._scorer, ModelScorer) else {}

    def close(self) -> None:
        self._scorer.close()


def _with_episodes(batch: ScoringBatch, responses: Trajectories) -> ScoringBatch:
    if "messages" not in responses:
        return batch
    return replace(
        batch,
        prompts=list(map(with_opening, batch.prompts, responses.values("opening"))),
        messages=list(map(json.loads, responses.values("messages"))),
        replies=responses.values("reply"),
        environments=responses.values(ENVIRONMENT_COPY) if ENVIRONMENT_COPY in responses else (),
    )


StageSpec = ReferenceSpec | ScoringSpec


def with_totals(responses: Trajectories, scorers: Sequence[ScorerSpec]) -> Trajectories:
    """Add `reward`, the weighted sum of its parts, and `accuracy` if a checker is judge or reward.

    A response has no reward if no part applies to it, if any part failed, or if its environment was lost.
    """
    columns = {}
    weights = {scorer.column: scorer.settings.weight for scorer in scorers if scorer.column != "judge"}
    if ENVIRONMENT_REWARD in responses:
        weights.setdefault(ENVIRONMENT_REWARD, 1.0)
    if weights and all(part in responses for part in weights):
        applies = np.array([responses.table[part].is_valid().to_numpy() for part in weights])
        if "ending" in responses:
            applies &= np.array(responses.values("ending")) != Ending.LOST
        scores = np.where(applies, [responses.numbers(part) for part in weights], 0.0)
        with np.errstate(invalid="ignore", over="ignore"):
            total = (np.array([[weight] for weight in weights.values()]) * scores).sum(axis=0)
        columns["reward"] = pa.array(total, mask=~(applies.any(axis=0) & np.isfinite(total)))
    if checkers := [scorer.column for scorer in scorers if scorer.settings.is_checker and scorer.column in responses]:
        columns["accuracy"] = responses.table["judge" if "judge" in checkers else checkers[0]]
    return responses.with_columns(columns)
