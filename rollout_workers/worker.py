"""A rollout worker: the cached old policy, and the frozen models that score what it writes."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from ..config.agents import Batching, TurnSettings
from ..config.sections import LoraSettings
from ..config.train import WorkerSettings
from ..data.prompts import Purpose, Shard
from ..models.checks import FastPaths
from ..models.compute import Compute
from ..models.source import ModelSource
from ..models.text import PolicyTokenizer
from ..models.weight_sync import Weights
from ..storage.bundles import Bundle
from ..storage.trajectories import Trajectories
from .episodes import Limits
from .players import AgentSpec, start_player
from .sampler import SamplerSpec, check_engine
from .stages import ReferenceSpec, ReferenceStage, StageSpec


@dataclass(frozen=True)
class WorkerSpec:
    model: ModelSource
    lora: LoraSettings
    rollout: WorkerSettings
    limits: Limits
    seed: int
    stages: Sequence[StageSpec]
    has_critic: bool  # a shared critic gives its values while the policy samples
    agent: AgentSpec | None = None
    shares_gpu: bool = False  # with the learner

    memory_advice = (
        "For a rollout worker, lower rollout.kv_cache_tokens, and learner.microbatch_tokens, which also sizes its "
        "forward passes. If its weights don't fit, use fewer rollout.workers, or reference.replicas on another GPU."
    )

    def __post_init__(self) -> None:
        check_engine(self.rollout.engine)

    @property
    def sampler(self) -> SamplerSpec:
        return SamplerSpec(
            self.model, self.rollout, self.limits.turns, self.lora, self.seed, self.has_critic, self.shares_gpu
        )

    @property
    def used_stages(self) -> list[StageSpec]:
        return [stage for stage in self.stages if any(map(stage.applies_to, Purpose))]

    @property
    def bundles(self) -> list[Bundle]:
        return [bundle for part in (self.model, self.agent, *self.stages) if part for bundle in part.bundles]

    def batching(self, compute: Compute) -> Batching:
        if isinstance(self.rollout, TurnSettings) and self.rollout.batching != "auto":
            return self.rollout.batching
        repeats = self.rollout.engine == "native" and (compute.deterministic or not compute.is_gpu)
        return "lockstep" if repeats else "free"

    def build(self, compute: Compute) -> "RolloutWorker":
        return RolloutWorker(self, compute)


class RolloutWorker:
    def __init__(self, spec: WorkerSpec, compute: Compute) -> None:
        self._spec, self._stages = spec, []
        tokenizer = PolicyTokenizer(spec.model, spec.rollout.stop)
        with ExitStack() as built:
            player = start_player(tokenizer, spec.limits, spec.agent, spec.batching(compute))
            self._player = built.enter_context(closing(player))
            self._sampler = built.enter_context(closing(spec.sampler.build(compute)))
            for stage_spec in spec.used_stages:
                stage = self._reference_in_sampler(stage_spec) or stage_spec.build(compute)
                self._stages.append((stage_spec, stage))
                built.callback(stage.close)
            self._built = built.pop_all()

    def run(self, shard: Shard, version: Sequence[Weights] = ()) -> Trajectories:
        """With no `version` of the weights, the starting model samples."""
        with ExitStack() as environments:
            if (responses := shard.responses) is None:
                with self._sampler.load(version):
                    responses = environments.enter_context(self._player.play(self._sampler, shard, self._spec.seed))
            for spec, stage in self._stages:
                if spec.applies_to(shard.purpose):
                    responses = stage.annotate(shard, responses)
        return responses

    def fast_paths(self) -> dict[str, FastPaths]:
        of_stages = {name: paths for _, stage in self._stages for name, paths in stage.fast_paths().items()}
        return {"sampler": self._sampler.fast_paths(), **of_stages}

    def close(self) -> None:
        self._built.close()

    def _reference_in_sampler(self, stage: StageSpec) -> ReferenceStage | None:
        """With LoRA, the sampler's model is the reference too, once its adapters are switched off."""
        policy = self._sampler.policy if self._spec.lora.rank else None
        if policy and isinstance(stage, ReferenceSpec) and stage.model == self._spec.model:
            return ReferenceStage(policy, stage.temperature)
        return None
