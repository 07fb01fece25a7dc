"""The memory that each actor of a run needs, calculated from the models' configs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..cluster.resources import Demand, Node
from ..config.agents import TurnSettings
from ..config.cluster import Replicas
from ..config.sections import CPU_PASS_TOKENS
from ..data.prompts import Prompts
from ..models.attention import SEEN_TOKENS_PER_TOKEN
from ..models.compute import Compute
from ..models.footprint import Footprint, footprint
from ..models.head import chunk_logits
from ..models.text import PolicyTokenizer
from ..rollout_workers.engine.pages import PAGE_TOKENS
from ..rollout_workers.engine.scheduler import MAX_ROWS
from ..rollout_workers.stages import ReferenceSpec, ScoringSpec, StageSpec
from ..rollout_workers.worker import WorkerSpec
from .agent_plan import shown_prompt

FP32 = 4
_MIXED = 3  # bytes for an activation under autocast: most are bf16, but norms and the residual stream are fp32
_PROMPTS_MEASURED = 64
_DECODING_SCRATCH = 0.2  # of the model's width, for each token that a row sees: one layer's scores and pages' outputs
_POOL_PADDING = 1.27  # its tensors grow by an eighth at a time, and a CUDA graph reads up to an eighth too many pages


@dataclass(frozen=True)
class Need:
    """In bytes."""

    role: str
    holds: str
    state: float = 0  # weights, gradients and optimiser state, which no setting of batch sizes lowers
    working: float = 0  # activations, logits and caches: an estimate
    frozen: dict[str, float] = field(default_factory=dict)  # models that the CPU actors of one node share


def as_planned(precision: str, device: str, nodes: Sequence[Node]) -> Compute:
    """With `auto` settled by what the nodes say of their GPUs, since the driver may have none to ask."""
    if precision == "auto":
        precision = "bf16" if device == "cuda" and all(node.has_bf16 for node in nodes if node.gpus) else "fp32"
    return Compute(device, precision)


def learner_need(
    models: Mapping[str, Footprint],
    tokens: float,
    checkpointing: bool,
    learners: Replicas,
    compute: Compute,
    group: int,
) -> Need:
    """Of one learner that trains these models one after the other, on passes of `tokens`, with `group` to a prompt."""
    first = next(iter(models.values()))
    trained = sum(model.trained for model in models.values())
    frozen = sum(model.parameters for model in models.values()) - trained
    kept = first.layers * first.width + first.activations if checkpointing else first.layers * first.activations
    working = tokens * kept * (_MIXED if compute.uses_bf16 else FP32)
    working += (
        FP32 * (3 if compute.is_gpu else 2) * min(chunk_logits(compute), tokens * first.vocabulary) * bool(first.head)
    )
    # Each response's copy of the keys and values that it shares: kept if few, or else made for one layer at a time.
    working += (
        tokens * first.cached * compute.dtype.itemsize * max(1, 2 * (group + SEEN_TOKENS_PER_TOKEN) / first.layers)
    )
    if not frozen:
        working += FP32 * 2 * first.head  # its gradient, and the embeddings', before they are added up
    shards = learners.replicas if learners.fsdp else 1
    if compute.uses_bf16 and not checkpointing and shards == 1:  # backward keeps the bf16 copies of fp32 weights
        working += 2 * first.trained
    if learners.replicas > shards:
        working += FP32 * trained  # DDP's buckets, beside the gradients that are being added up
    if shards > 1:  # gathered for a moment: embeddings and head, and two layers with their gradients
        outer = first.head + first.untied_head
        working += 2 * FP32 * outer + 2 * (compute.dtype.itemsize + FP32) * (first.parameters - outer) / first.layers
    holds = ", ".join([*models, *["sharded"] * (shards > 1)])
    return Need("learner", holds, (4 * FP32 * trained + compute.dtype.itemsize * frozen) / shards, working)


class LearnerNeeds(NamedTuple):
    models: Mapping[str, Footprint]  # the policy first
    checkpointing: bool
    total_tokens: float  # about how many the whole run will train on
    step_tokens: float = math.inf  # in one optimiser step
    sequence: int = 0  # the longest, which no microbatch can split
    group: int = 1  # the responses to one prompt
    prompt: int = 0  # the longest. It may be held beside its microbatches

    def of_one(self, learners: Replicas, microbatch_tokens: int, compute: Compute) -> Need:
        most = microbatch_tokens + self.prompt
        tokens = max(min(most, self.step_tokens / learners.replicas), self.sequence)
        return learner_need(self.models, tokens, self.checkpointing, learners, compute, self.group)


def _longest(worker: WorkerSpec, prompts: Prompts) -> tuple[int, int]:
    """A task's sequence, and its prompt."""
    tokenizer, listed, limits = PolicyTokenizer(worker.model), prompts.training.prompts, worker.limits
    some = (shown_prompt(prompt, worker.agent) for _, prompt in listed[:: max(len(listed) // _PROMPTS_MEASURED, 1)])
    prompt = max(len(tokenizer.prompt_ids(prompt, limits.prompt_tokens)[0]) for prompt in some)
    # Few observations are as long as they may be, so each counts as no longer than a turn.
    observation = worker.rollout.max_observation_tokens if isinstance(worker.rollout, TurnSettings) else 0
    sequence = prompt + limits.turns * limits.turn_tokens + (limits.turns - 1) * min(observation, limits.turn_tokens)
    return min(sequence, limits.episode_tokens or sequence), prompt


class WorkerNeeds:
    """Its methods take the demand, so that several sizes can be tried."""

    def __init__(self, worker: WorkerSpec, prompts: Mapping[str, Prompts], compute: Compute) -> None:
        self._worker, self._compute, self._bytes = worker, compute, compute.dtype.itemsize
        self.policy = footprint(worker.model, worker.lora)
        teachers = (stage.model for stage in worker.stages if isinstance(stage, ReferenceSpec))
        self._reference = next((footprint(model) for model in teachers if model != worker.model), self.policy)
        models = ((stage.name, stage.scorer.model) for stage in worker.stages if isinstance(stage, ScoringSpec))
        self._scorers = {name: footprint(model, is_classifier=True) for name, model in models if model}
        self.sequence, self.prompt = max(_longest(task, prompts[name]) for name, task in worker.by_task.items())

    def broadcast(self, demand: Demand) -> float:
        """The versions of the weights that Ray's store holds at once."""
        return self._bytes * self.policy.trained * (demand.staleness + 1)

    @property
    def kv_bytes_per_token(self) -> int:
        return max(self._bytes * self.policy.cached, 1)

    def tokens_of(self, responses: int, group: int) -> int:
        """With each prompt once."""
        return math.ceil(responses / group) * self.prompt + responses * (self.sequence - self.prompt)

    def pool_tokens(self, demand: Demand) -> int:
        """For a whole shard, with half to spare: only some prompts were measured."""
        assert demand.workers
        rows, halves = min(int(demand.workers.shard_size), MAX_ROWS), min(self._worker.limits.turns, 2)
        # Between turns, an agent's sequences may keep only half of the pool.
        return halves * (self.tokens_of(rows, demand.group_size) + 2 * rows * PAGE_TOKENS) * 3 // 2

    def of_one(self, demand: Demand) -> Need:
        """On a CPU its policy is the broadcast itself. With LoRA and no teacher, it is the reference too."""
        assert demand.workers
        policy, limit, shard_size = self.policy, demand.workers.kv_cache_tokens, int(demand.workers.shard_size)
        frozen = self._frozen(stage for stage in self._worker.used_stages if not stage.service.replicas)
        is_served = self._worker.rollout.engine != "native"  # by a process that has the whole model to itself
        if has_lora := self._worker.lora.rank and not is_served:
            frozen["reference" if self._reference is policy else "base model"] = self._bytes * policy.parameters
        weights = self._bytes * policy.parameters if (self._compute.is_gpu or is_served) and not has_lora else 0
        pool = self.pool_tokens(demand)
        pool = max(min(pool, _POOL_PADDING * limit), self.sequence) if isinstance(limit, int) else pool
        rows = min(shard_size, MAX_ROWS, 2 * pool // (self.sequence - self.prompt))
        copies = 16 if demand.workers.sampling.truncates else 6  # of the logits
        sampling = pool * self.kv_bytes_per_token + FP32 * copies * rows * policy.vocabulary
        sampling += FP32 * rows * self.sequence * policy.width * _DECODING_SCRATCH
        return Need(
            "rollout worker", ", ".join(["policy", *frozen]), weights, sampling + self._one_pass(demand), frozen
        )

    def services(self, demand: Demand) -> list[tuple[StageSpec, Need]]:
        served = [(stage, self._frozen([stage])) for stage in self._worker.used_stages if stage.service.replicas]
        return [
            (stage, Need(f"{stage.name} service", stage.name, 0, self._one_pass(demand) * bool(frozen), frozen))
            for stage, frozen in served
        ]

    def _frozen(self, stages: Iterable[StageSpec]) -> dict[str, float]:
        models = {
            stage.name: self._reference if isinstance(stage, ReferenceSpec) else self._scorers.get(stage.name)
            for stage in stages
        }
        return {name: self._bytes * model.parameters for name, model in models.items() if model}

    def _one_pass(self, demand: Demand) -> float:
        """With no gradient, so one layer's activations are held at a time."""
        assert demand.workers
        budget = demand.pass_tokens if self._compute.is_gpu else CPU_PASS_TOKENS
        tokens = max(min(budget, int(demand.workers.shard_size) * self.sequence), self.sequence)
        logits = min(chunk_logits(self._compute), 2 * tokens * self.policy.vocabulary)
        return self._bytes * tokens * max(self.policy.activations, self._reference.activations) + FP32 * logits


class Needs(NamedTuple):
    compute: Compute
    workers: WorkerNeeds | None
    learner: LearnerNeeds | None
