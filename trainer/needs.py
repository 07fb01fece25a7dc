"""The memory that each actor of a run needs, calculated from the models' configs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..cluster.resources import Node
from ..config.cluster import Replicas
from ..config.sections import CPU_PASS_TOKENS
from ..config.train import TrainSettings
from ..models.compute import Compute
from ..models.footprint import Footprint, footprint
from ..models.head import chunk_logits
from ..models.text import PolicyTokenizer
from ..rollout_workers.agents.spec import shown_prompt
from ..rollout_workers.engine.scheduler import MAX_ROWS, slot_size
from ..rollout_workers.stages import ReferenceSpec, StageSpec
from .plan import Plan

FP32 = 4
_MIXED = 3  # bytes for an activation under autocast: most are bf16, but norms and the residual stream are fp32
_PROMPTS_MEASURED = 64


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
    models: Mapping[str, Footprint], tokens: float, checkpointing: bool, learners: Replicas, compute: Compute
) -> Need:
    """Of one learner that trains these models one after the other, on microbatches of `tokens`."""
    first = next(iter(models.values()))
    trained = sum(model.trained for model in models.values())
    frozen = sum(model.parameters for model in models.values()) - trained
    kept = first.layers * first.width + first.activations if checkpointing else first.layers * first.activations
    working = tokens * kept * (_MIXED if compute.uses_bf16 else FP32)
    working += (
        FP32 * (3 if compute.is_gpu else 2) * min(chunk_logits(compute), tokens * first.vocabulary) * bool(first.head)
    )
    if not frozen:
        working += FP32 * 2 * first.head  # its gradient, and the embeddings', before they are added up
    shards = learners.replicas if learners.fsdp else 1
    frozen_bytes = FP32 if shards > 1 else compute.dtype.itemsize
    if compute.uses_bf16 and not checkpointing:  # the backward pass keeps the bf16 copies of fp32 weights
        working += 2 * (first.parameters if frozen_bytes == FP32 else first.trained)
    if learners.replicas > shards:
        working += FP32 * trained  # DDP's buckets, beside the gradients that are being added up
    if shards > 1:  # gathered for a moment: embeddings and head, and two layers with their gradients
        outer = first.head + first.untied_head
        working += FP32 * (2 * outer + 4 * (first.parameters - outer) / first.layers)
    holds = ", ".join([*models, *["sharded"] * (shards > 1)])
    return Need("learner", holds, (4 * FP32 * trained + frozen_bytes * frozen) / shards, working)


class Needs:
    """Of a PPO run. Its methods take the settings, so that several sizes can be tried."""

    def __init__(self, plan: Plan, compute: Compute) -> None:
        self.compute, self._stages, settings = compute, plan.worker.stages, plan.settings
        self._policy = footprint(plan.model, settings.lora)
        self._trained = {"policy": self._policy}
        if settings.ppo.has_separate_critic:
            critic = footprint(plan.critic.model, settings.lora, is_classifier=True) if plan.critic else self._policy
            trained = critic.trained - (0 if settings.lora.rank else critic.untied_head)
            self._trained["critic"] = replace(
                critic, parameters=critic.parameters - critic.untied_head, trained=trained
            )
        self._reference = footprint(plan.reference) if plan.reference and plan.reference != plan.model else self._policy
        self._scorers = {own.name: footprint(own.model, is_classifier=True) for own in plan.scorers if own.model}
        tokenizer, prompts = PolicyTokenizer(plan.model), plan.prompts.training.prompts
        some = prompts[:: max(len(prompts) // _PROMPTS_MEASURED, 1)]
        limits = plan.limits
        longest = max(
            len(tokenizer.prompt_ids(shown_prompt(own, plan.agent), limits.prompt_tokens)[0]) for _, own in some
        )
        # Few observations are as long as they may be, so each counts as no longer than a turn.
        observed = (limits.turns - 1) * min(settings.rollout.max_observation_tokens, limits.turn_tokens)
        sequence = longest + limits.turns * limits.turn_tokens + observed
        self.sequence = min(sequence, limits.episode_tokens or sequence)
        self._pools = min(limits.turns, 2)  # an agent also saves its keys and values between turns
        self._bytes = compute.dtype.itemsize

    def broadcast(self, settings: TrainSettings) -> float:
        """The versions of the weights that Ray's store holds at once."""
        return self._bytes * self._policy.trained * (settings.rollout.max_staleness + 1)

    @property
    def export(self) -> float:
        return FP32 * self._policy.parameters

    @property
    def kv_bytes_per_token(self) -> int:
        return max(self._bytes * self._policy.cached, 1)

    def kv_tokens_for_a_shard(self, settings: TrainSettings) -> int:
        return self._pools * min(int(settings.rollout.shard_size), MAX_ROWS) * slot_size(self.sequence)

    def learner(self, settings: TrainSettings) -> Need:
        learner, minibatch = settings.learner, settings.rollout.batch_size / settings.ppo.minibatches
        tokens = max(min(learner.pass_tokens, minibatch * self.sequence / learner.replicas), self.sequence)
        return learner_need(self._trained, tokens, learner.gradient_checkpointing, learner, self.compute)

    def worker(self, settings: TrainSettings) -> Need:
        """On a CPU its policy is the broadcast itself. With LoRA and no teacher, it is the reference too."""
        policy, limit = self._policy, settings.rollout.kv_cache_tokens
        frozen = self._frozen(stage for stage in self._stages if not stage.service.replicas)
        if settings.lora.rank:
            frozen["reference" if self._reference is policy else "base model"] = self._bytes * policy.parameters
        own = self._bytes * policy.parameters if self.compute.is_gpu and not settings.lora.rank else 0
        pool = self.kv_tokens_for_a_shard(settings) * 3 // 2
        pool = max(min(pool, limit), self.sequence) if isinstance(limit, int) else pool
        rows = min(int(settings.rollout.shard_size), MAX_ROWS, pool // self.sequence)
        copies = 16 if settings.rollout.sampling.truncates else 6  # of the logits
        sampling = pool * self.kv_bytes_per_token + FP32 * copies * rows * policy.vocabulary
        return Need("rollout worker", ", ".join(["policy", *frozen]), own, sampling + self._one_pass(settings), frozen)

    def services(self, settings: TrainSettings) -> list[tuple[StageSpec, Need]]:
        served = [(stage, self._frozen([stage])) for stage in self._stages if stage.service.replicas]
        return [
            (stage, Need(f"{stage.name} service", stage.name, 0, self._one_pass(settings) * bool(frozen), frozen))
            for stage, frozen in served
        ]

    def _frozen(self, stages: Iterable[StageSpec]) -> dict[str, float]:
        models = {
            own.name: self._reference if isinstance(own, ReferenceSpec) else self._scorers.get(own.name)
            for own in stages
        }
        return {name: self._bytes * model.parameters for name, model in models.items() if model}

    def _one_pass(self, settings: TrainSettings) -> float:
        """With no gradient, so one layer's activations are held at a time."""
        budget = settings.learner.pass_tokens if self.compute.is_gpu else CPU_PASS_TOKENS
        tokens = max(min(budget, int(settings.rollout.shard_size) * self.sequence), self.sequence)
        logits = min(chunk_logits(self.compute), 2 * tokens * self._policy.vocabulary)
        return self._bytes * tokens * max(self._policy.activations, self._reference.activations) + FP32 * logits
