"""Data parallelism. Each learner sees the whole batch and computes its share, and torch averages the gradients."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers.pytorch_utils import Conv1D

from ..models.compute import Compute
from ..models.experts import expert_weights
from ..models.parts import layers_of
from ..models.passes import grouped_passes


class Microbatch(NamedTuple):
    rows: slice
    counts: bool  # false for a dummy, which a rank runs only to make as many collective calls as the others
    is_last: bool  # of several ranks' passes


@dataclass(frozen=True)
class DataParallel:
    rank: int = 0
    world_size: int = 1
    fsdp: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.fsdp and self.world_size > 1

    def wrap(self, model: nn.Module, compute: Compute) -> nn.Module:
        """What to call in place of `model`. Its gradients come out as the mean over the ranks."""
        if self.world_size == 1:
            return model
        if not self.fsdp:  # an expert that no token reaches has no gradient
            options: Any = {"find_unused_parameters": True, "gradient_as_bucket_view": True, "init_sync": False}
            return DistributedDataParallel(model, broadcast_buffers=False, **options)
        _shard(model, compute, self.world_size)
        return model

    def microbatches(self, tokens: np.ndarray, saved: np.ndarray, budget: int, together: int) -> Iterator[Microbatch]:
        """This rank's, from `token_costs`. Every rank gets the same number, and about as many tokens."""
        plans = [
            [
                (share.start + cut.start, share.start + cut.stop)
                for cut in chain(*grouped_passes(tokens[share], saved[share], budget))
            ]
            for share in balanced(tokens - saved, self.world_size)
        ]
        cuts, count, shortest = plans[self.rank], max(map(len, plans)), int(tokens.argmin())
        for number in range(count):
            start, stop = cuts[number] if number < len(cuts) else (shortest, shortest + 1)
            yield Microbatch(slice(start * together, stop * together), number < len(cuts), number == count - 1)

    def accumulating(self, model: nn.Module, is_last: bool) -> AbstractContextManager[object]:
        """DDP exchanges gradients once, after the last microbatch. FSDP must after each, to stay small."""
        return model.no_sync() if isinstance(model, DistributedDataParallel) and not is_last else nullcontext()

    def total(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor


def _shard(model: nn.Module, compute: Compute, world_size: int) -> None:
    """Each layer gathers, in the run's precision, only the matrices that autocast would round anyway.

    All else is gathered once for the whole pass, as it is: embeddings, heads, and the layers' norms and biases.
    So sharding rounds nothing more than one learner does. Gradients are reduced in fp32.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options: Any = {"mesh": init_device_mesh(compute.device, (world_size,)), "reshard_after_forward": True}
    mixed = MixedPrecisionPolicy(compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    layers, sharded = layers_of(model), set()
    for layer in layers:
        exact = set(layer.parameters()) - _matrices(layer)
        fully_shard(layer, mp_policy=mixed, ignored_params=exact, **options)
        sharded |= set(layer.parameters()) - exact
    # FSDP doesn't look into a sharded layer, so it is shown another way to what the layers have left.
    model.inside_layers = nn.ModuleList(part for layer in layers for part in layer.children())
    fully_shard(model, ignored_params=sharded, **options)
    del model.inside_layers


def _matrices(layer: nn.Module) -> set[Any]:
    """And the layer's own parameters, if it has any: only its parts can be left to the model."""
    linear = (part.weight for part in layer.modules() if isinstance(part, nn.Linear | Conv1D))
    experts = (weight for part in layer.modules() for weight in expert_weights(part).values())
    return {*linear, *experts, *layer.parameters(recurse=False)}


def balanced(tokens: np.ndarray, count: int) -> list[slice]:
    """Cut rows into `count` runs, each within one row of an equal share of the tokens. A run may be empty."""
    middles = tokens.cumsum() - tokens / 2
    ends = np.searchsorted(middles, tokens.sum() * np.arange(count + 1) / count).tolist()
    return [slice(*ends[share : share + 2]) for share in range(count)]
