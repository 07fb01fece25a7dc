"""A model's trainable weights on the move: in a broadcast, or in a checkpoint."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from ..data.files import PIECE_BYTES, Piece


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@dataclass(frozen=True)
class Weights:
    """One flat fp32 array, which Ray shares between the processes of a node without copying."""

    shapes: dict[str, tuple[int, ...]]
    buffer: np.ndarray

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "Weights":
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        weights = Weights(shapes, np.empty(sum(map(math.prod, shapes.values())), np.float32))
        for name, view in weights._views().items():
            view.copy_(tensors[name].detach())
        return weights

    @staticmethod
    def from_pieces(pieces: Iterable[Piece]) -> "Weights":
        return Weights.of(dict(item for piece in pieces for item in from_piece(piece).items()))

    def pieces(self, prefix: str) -> Iterator[Piece]:
        return to_pieces(prefix, self._views())

    @torch.no_grad()
    def copy_to(self, model: nn.Module) -> None:
        for name, view in self._views().items():
            model.get_parameter(name).copy_(view)

    def _views(self) -> dict[str, Tensor]:
        """Private, because torch ignores the read-only flag: a write would corrupt Ray's stored object."""
        views, start = {}, 0
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for name, shape in self.shapes.items():
                views[name] = torch.from_numpy(self.buffer[start : start + math.prod(shape)]).view(shape)
                start += math.prod(shape)
        return views


def to_pieces(prefix: str, tensors: Mapping[str, Tensor]) -> Iterator[Piece]:
    """Safetensors files of bounded size, keyed by name."""
    groups: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > PIECE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.nbytes
    for number, names in enumerate(groups):
        group = {name: tensors[name].detach().cpu().contiguous() for name in names}
        yield Piece(f"{prefix}-{number:03d}.safetensors", safetensors.torch.save(group))


def from_piece(piece: Piece) -> dict[str, Tensor]:
    return safetensors.torch.load(bytes(piece.content))
