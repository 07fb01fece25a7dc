"""The train engine: microbatches, DDP and FSDP2, clipping, the optimisers, saving and restoring.

PPO, SFT and reward-model training are each a loss and a source of batches on top of it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from ..config.sections import CommonSettings, LoraSettings, Memory, Optimization
from ..models.checks import FastPaths
from ..models.compute import Compute
from ..models.lengths import tokens_in_one_pass
from ..models.loading import load_model
from ..models.passes import Passes, token_costs
from ..models.prepare import Prepared, Use, prepare
from ..models.source import ModelSource
from ..models.trunk import Trunk
from ..models.weights import to_chunks, trainable
from ..storage.bundles import Bundle
from ..storage.files import FileChunk
from ..storage.meter import counted
from ..storage.samples import Sample, action_starts
from .optimizer import Optimizer
from .parallel import DataParallel, Microbatch

# Runs a model on some rows of the batch. Returns their part of the batch's loss, and of each figure to report.
MicrobatchLoss = Callable[[nn.Module, slice], tuple[Tensor, dict[str, Tensor]]]


@dataclass(frozen=True)
class EngineSpec:
    optimization: Optimization
    lora: LoraSettings
    iterations: int
    seed: int
    microbatch_tokens: int
    gradient_checkpointing: bool
    parallel: DataParallel = field(default_factory=DataParallel)

    @staticmethod
    def of(settings: CommonSettings, optimization: Optimization, memory: Memory, iterations: int) -> "EngineSpec":
        """Of only the keys that the engine reads: the rest of a job's settings may hold a whole dataset."""
        keys = Optimization(**{key: getattr(optimization, key) for key in Optimization.model_fields})
        keys = keys.filled(lr=optimization.usual_lrs[bool(settings.lora.rank)])
        sizes = memory.pass_tokens, memory.gradient_checkpointing
        return EngineSpec(keys, settings.lora, iterations, settings.seed, *sizes)


class TrainEngine:
    """With several ranks, all must make the same calls with the same batches. They get the same results."""

    def __init__(self, spec: EngineSpec, compute: Compute) -> None:
        self._spec, self._parallel, self._compute = spec, spec.parallel, compute
        self._shares_prompts, self._microbatch_tokens = True, spec.microbatch_tokens
        self.models: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.fast_paths: dict[str, FastPaths] = {}
        self._trunks: dict[str, Trunk | None] = {}

    def load(self, name: str, source: ModelSource, loader: Any = AutoModelForCausalLM, **options: Any) -> Prepared:
        """A model to train, with its adapters if any."""
        spec = self._spec
        use = Use(spec.lora, spec.seed, True, self._parallel.is_sharded, spec.gradient_checkpointing)
        prepared = prepare(load_model(source, use.dtype(self._compute), loader, **options), self._compute, use)
        self.fast_paths[name], self._trunks[name] = prepared.fast_paths, prepared.trunk
        self._microbatch_tokens = tokens_in_one_pass(prepared.model.config, self._microbatch_tokens)
        # Each rank has tried this for itself, and all must cut their microbatches alike.
        shares = torch.tensor(
            [int(bool(prepared.trunk and prepared.trunk.shares_prompts))], device=self._compute.device
        )
        self._shares_prompts &= int(self._parallel.total(shares)) == self._parallel.world_size
        return prepared

    def add_model(self, name: str, model: nn.Module) -> None:
        self.models[name] = self._parallel.wrap(model, self._compute)

    def add_optimizer(self, name: str, part: nn.Module, lr: float | None = None) -> None:
        """For a part of a model that has been added. Each optimiser clips its own gradient, and has its own files."""
        self.optimizers[name] = Optimizer(part, self._spec.optimization, lr)

    def schedule(self, iteration: int) -> None:
        for optimizer in self.optimizers.values():
            optimizer.schedule(iteration, self._spec.iterations)

    def run(
        self, samples: Sequence[Sample], losses: Mapping[str, MicrobatchLoss], together: int = 1
    ) -> dict[str, float]:
        """Add up each named model's gradient over the batch, unless gradients are off. Returns the figures' totals.

        `together` neighbouring samples always go into one microbatch.
        """
        totals: dict[str, Tensor] = {}
        for name, (rows, counts, is_last) in self._passes(samples, list(losses), together):
            with self._parallel.accumulating(self.models[name], is_last):
                loss, figures = losses[name](self.models[name], rows)
                if torch.is_grad_enabled():  # torch takes the mean over the ranks, and we want the sum
                    (loss * (counts * self._parallel.world_size)).backward()
            totals |= {key: totals.get(key, 0) + counts * part.detach().sum() for key, part in figures.items()}
        summed = self._parallel.total(torch.stack([total.double() for total in totals.values()]))
        return dict(zip(totals, summed.tolist(), strict=True))

    @torch.no_grad()
    def per_action(self, name: str, samples: Sequence[Sample], run: Callable[[nn.Module, slice], Tensor]) -> Tensor:
        """One forward pass of a model over the batch; [actions], on the CPU."""
        starts = action_starts(samples)
        outputs = torch.zeros(starts[-1], device=self._compute.device)
        for _, (rows, counts, _) in self._passes(samples, [name], together=1):
            output = run(self.models[name], rows)
            if counts:
                outputs[starts[rows.start] : starts[rows.stop]] = output
        return self._parallel.total(outputs).cpu()

    def from_all_ranks(self, values: Tensor) -> Tensor:
        """Each rank has −∞ where only another knows the value."""
        return self._parallel.largest(values).cpu()

    def step(self) -> tuple[bool, dict[str, float]]:
        """Whether the step was taken, which needs every gradient to be finite; and their norms before clipping."""
        norms = {name: optimizer.gradient_norm() for name, optimizer in self.optimizers.items()}
        is_finite = all(map(math.isfinite, norms.values()))
        for name, optimizer in self.optimizers.items():
            if is_finite:
                optimizer.step(norms[name])
            optimizer.zero_grad()
        return is_finite, norms

    def checkpoint(self) -> Iterator[FileChunk]:
        for name, optimizer in self.optimizers.items():
            yield from optimizer.chunks(f"learner/{name}")

    def weight_files(self, name: str) -> Iterator[FileChunk]:
        """The part of a checkpoint that a saved model is made from."""
        return to_chunks(f"learner/{name}", trainable(self.optimizers[name].model))

    def restore(self, chunk: FileChunk) -> None:
        self.optimizers[chunk.name.removeprefix("learner/").partition("-")[0]].restore(chunk)

    def _passes(self, samples: Sequence[Sample], names: list[str], together: int) -> Iterator[tuple[str, Microbatch]]:
        """Each model's microbatches. Several ranks must stay in step, so they hold no prompt from one to the next."""
        budget = min(paths.pass_tokens(self._microbatch_tokens, self._compute) for paths in self.fast_paths.values())
        for name in counted(names, len(names)):
            if self._parallel.world_size == 1:
                passes = Passes(samples, budget, together, self._trunks[name])
                yield from ((name, Microbatch(rows, True, False)) for rows in passes)
            else:
                costs = token_costs(samples, self._shares_prompts, together)
                microbatches = list(self._parallel.microbatches(*costs, budget, together))
                yield from ((name, microbatch) for microbatch in counted(microbatches, len(microbatches)))


class Learner:
    """What the training loop can ask of every learner, in this process or through Ray."""

    def __init__(self, spec: EngineSpec, compute: Compute) -> None:
        self.engine = TrainEngine(spec, compute)

    def fast_paths(self) -> dict[str, FastPaths]:
        return self.engine.fast_paths

    def checkpoint(self) -> Iterator[FileChunk]:
        return self.engine.checkpoint()

    def restore(self, chunk: FileChunk) -> None:
        self.engine.restore(chunk)


class LearnerSpec(Protocol):
    """What a node needs to know to build a learner."""

    memory_advice: str

    @property
    def engine(self) -> EngineSpec: ...

    @property
    def bundles(self) -> list[Bundle]: ...

    def build(self, compute: Compute) -> Learner: ...
