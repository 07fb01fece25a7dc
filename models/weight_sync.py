"""Weight sync: the learner's `publish()` and a worker's `load(version)`.

A version is a list of flat arrays, in the precision that the workers compute in. Ray's object store carries them,
and shares each among the processes of a node without copying.
"""

import math
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from .weights import in_parts, trainable, whole

BROADCAST_BYTES = 512 * 2**20
_ALIGNMENT = 64  # bytes, as torch allocates: a kernel may round differently at another alignment


@dataclass(frozen=True)
class Weights:
    """One part of a version."""

    shapes: dict[str, tuple[int, ...]]
    dtype: torch.dtype
    buffer: np.ndarray  # of bytes, since numpy has no bf16
    stamp: str = field(default_factory=lambda: uuid.uuid4().hex)

    @staticmethod
    def of(tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> "Weights":
        first = next(iter(tensors.values()))
        shapes, dtype = {name: tuple(tensor.shape) for name, tensor in tensors.items()}, dtype or first.dtype
        size = sum(_padded_size(shape, dtype) for shape in shapes.values()) * dtype.itemsize
        # torch keeps pinned memory for reuse, so each version after the first finds it ready.
        weights = Weights(shapes, dtype, torch.empty(size, dtype=torch.uint8, pin_memory=first.is_cuda).numpy())
        *_, last = tensors  # copies from a GPU end in order, so waiting for this one is waiting for all
        for name, view in weights.views().items():
            view.copy_(whole(tensors[name]).to(dtype), non_blocking=name != last)  # rounded before it leaves the GPU
        return weights

    def views(self) -> dict[str, Tensor]:
        """Only their maker may write to them: torch ignores the read-only flag of Ray's shared array."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            flat = torch.from_numpy(self.buffer)
        flat = (flat.clone() if flat.data_ptr() % _ALIGNMENT else flat).view(self.dtype)
        parts = flat.split([_padded_size(shape, self.dtype) for shape in self.shapes.values()])
        return {
            name: part[: math.prod(shape)].view(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }


class WeightPublisher:
    def __init__(self, model: nn.Module, dtype: torch.dtype, in_place: bool) -> None:
        """`in_place` moves the parameters into the arrays that are published, so that there is nothing to gather."""
        self._model, self._dtype = model, dtype
        self._parts: list[Weights] = []
        if in_place:
            self._parts, parameters = list(self.publish()), trainable(model)
            for name, view in (item for part in self._parts for item in part.views().items()):
                parameters[name].data = view

    def publish(self) -> Iterator[Weights]:
        """The trained parameters. Each part must be copied, as Ray's store does, before the next update."""
        if self._parts:
            return (Weights(part.shapes, part.dtype, part.buffer) for part in self._parts)
        parts = in_parts(trainable(self._model), BROADCAST_BYTES * torch.float32.itemsize // self._dtype.itemsize)
        return (Weights.of(part, self._dtype) for part in parts)


class WeightLoader:
    def __init__(self, model: nn.Module, copies: bool) -> None:
        """`copies` writes a version into the model's own tensors, so that recorded CUDA graphs stay valid.

        Otherwise the model computes on the shared arrays themselves, and lets go of them after each shard.
        """
        self._parameters = dict(model.named_parameters())
        self._copies = copies
        self._copied: list[str] = []
        self._is_at_start = True

    @contextmanager
    def load(self, version: Sequence[Weights]) -> Iterator[None]:
        """An empty version is the starting model, which is given up for the first other one."""
        stamps, replaced = [part.stamp for part in version], []
        assert stamps or self._is_at_start, "the starting weights are gone"
        self._is_at_start &= not stamps
        try:
            if stamps != self._copied:
                self._copied = []
                for name, view in (item for part in version for item in part.views().items()):
                    parameter = self._parameters[name]
                    if self._copies:
                        parameter.data.copy_(view, non_blocking=True)
                    else:
                        parameter.data = view.to(parameter.dtype)
                        replaced.append(parameter)
                self._copied = stamps if self._copies else []
            yield
        finally:
            for parameter in replaced:
                parameter.data = parameter.new_zeros(()).expand(parameter.shape)


def _padded_size(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return math.prod(shape) + -math.prod(shape) % (_ALIGNMENT // dtype.itemsize)
