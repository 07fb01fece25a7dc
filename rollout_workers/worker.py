"""A rollout worker: the cached old policy, and the frozen models that score what it writes."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
from .stages import ReferenceSpec, ReferenceStage, StageSpec, shared_stages


class TaskSpec(NamedTuple):
    """How one task's responses are sampled."""

    model: ModelSource  # the policy, marked with how it chats and stops in this task
    limits: Limits
    agent: AgentSpec | None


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
    tasks: Mapping[str, TaskSpec] = field(default_factory=dict)  # of a mix. Then use `by_task` for what they hold

    memory_advice = (
        "For a rollout worker, lower rollout.kv_cache_tokens, and learner.microbatch_tokens, which also sizes its "
        "forward passes. If its weights don't fit, use fewer rollout.workers, or reference.replicas on another GPU."
    )

    def __post_init__(self) -> None:
        check_engine(self.rollout.engine)

    @staticmethod
    def of(tasks: Mapping[str, "WorkerSpec"]) -> "WorkerSpec":
        """One worker that serves them all. `by_task` undoes it."""
        if "" in tasks:
            return tasks[""]
        most = max(tasks.values(), key=lambda task: task.limits.turns)
        return replace(
            most,
            model=most.model.stopping_at(*(stop for task in tasks.values() for stop in task.model.further_stops)),
            agent=None,
            stages=shared_stages({name: task.stages for name, task in tasks.items()}),
            tasks={name: TaskSpec(task.model, task.limits, task.agent) for name, task in tasks.items()},
        )

    @property
    def by_task(self) -> dict[str, "WorkerSpec"]:
        return {
            name: replace(self, **task._asdict(), stages=[each for each in self.stages if name in each.tasks], tasks={})
            for name, task in self.tasks.items()
        } or {"": self}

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
        agents = (task.agent for task in self.by_task.values())
        return [bundle for part in (self.model, *agents, *self.stages) if part for bundle in part.bundles]

    def batching(self, compute: Compute) -> Batching:
        if isinstance(self.rollout, TurnSettings) and self.rollout.batching != "auto":
            return self.rollout.batching
        repeats = self.rollout.engine == "native" and (compute.deterministic or not compute.is_gpu)
        return "lockstep" if repeats else "free"

    def build(self, compute: Compute) -> "RolloutWorker":
        return RolloutWorker(self, compute)


class RolloutWorker:
    def __init__(self, spec: WorkerSpec, compute: Compute) -> None:
        self._spec, self._stages, self._players = spec, [], {}
        with ExitStack() as built:
            for name, task in spec.by_task.items():
                tokenizer = PolicyTokenizer(task.model, spec.rollout.stop)
                player = start_player(tokenizer, task.limits, task.agent, spec.batching(compute))
                self._players[name] = built.enter_context(closing(player))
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
                    playing = self._players[shard.task].play(self._sampler, shard, self._spec.seed)
                    responses = Trajectories(
                        replace(each, task=shard.task) for each in environments.enter_context(playing)
                    )
            for spec, stage in self._stages:
                if shard.task in spec.tasks and spec.applies_to(shard.purpose):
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
