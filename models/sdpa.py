"""Attention kernels from torch's `scaled_dot_product_attention`, for any device and precision."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .attention import AttentionKernels, AttentionShape, Segments, without_keeping_copies
from .checks import require_close
from .compute import to_device


class _Group(NamedTuple):
    """Segments of like length, which attend as one right-padded batch. Padding repeats a segment's last token."""

    queries: Tensor  # [segments, own length]: positions in the packed row
    keys: Tensor  # [segments, shared and own length]
    shared: Tensor | None  # [segments]


class SdpaPacked:
    """Costs each sequence's length squared. One mask over the whole row would cost the row's."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        sizes = np.ceil(np.log2(np.maximum([segments.length, segments.seen], 16))).T @ [64, 1]
        keys, counts = segments.keys(), segments.seen + segments.length
        columns = segments.start, segments.length, segments.seen, counts.cumsum() - counts
        order, filled = np.empty(segments.length.sum(), np.int64), 0
        self._groups = []
        for size in np.unique(sizes):
            start, length, shared, first_key = (column[sizes == size, None] for column in columns)
            places = np.arange(length.max())
            seen = np.minimum(np.arange((shared + length).max()), shared + length - 1)
            order[(start + places)[places < length]] = filled + np.flatnonzero(places < length)
            filled += len(start) * len(places)
            self._groups.append(
                _Group(
                    to_device(start + np.minimum(places, length - 1), device),
                    to_device(keys[first_key + seen], device),
                    to_device(shared[:, 0], device) if shared.any() else None,
                )
            )
        self._order = to_device(order, device)  # where each token lies in the groups' outputs, laid end to end
        self._masks: dict[int | None, list[Tensor | None]] = {}
        self._segments = segments

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        return without_keeping_copies(self._attend, self._segments)(query, key, value, scale, window)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = [_mask(group, window) for group in self._groups]
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = (states[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2) for states in (key, value))
        outputs = []
        for group, mask in zip(self._groups, self._masks[window], strict=True):
            states = _at(query, group.queries), _at(key, group.keys), _at(value, group.keys)
            output = scaled_dot_product_attention(*states, mask, is_causal=mask is None, scale=scale)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._order)


def _mask(group: _Group, window: int | None) -> Tensor | None:
    """[segments, 1, queries, keys]; None where it is plainly causal."""
    queries, keys = (torch.arange(part.shape[1], device=part.device) for part in (group.queries, group.keys))
    if group.shared is None and not (window and window < len(keys)):
        return None
    shared = 0 if group.shared is None else group.shared[:, None, None, None]
    return _visible((shared + queries[:, None]).clamp(max=len(keys) - 1) - keys, window)


def _visible(distance: Tensor, window: int | None) -> Tensor:
    return (distance >= 0) & (distance < window) if window else distance >= 0


def _at(states: Tensor, places: Tensor) -> Tensor:
    return states.index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return torch.bmm(queries.float(), keys.float())


SDPA = AttentionKernels(SdpaPacked, _scores)


def check_against_sdpa(
    kernels: AttentionKernels, shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> None:
    """Compare other kernels in `dtype` with these in fp32: outputs and gradients, on random states."""
    start, length, root, shared = np.array([(0, 150, 0, 0), (150, 7, 0, 140), (157, 1, 0, 140), (158, 24, 158, 0)]).T
    segments = Segments(start, length, root, shared, opening=10)
    random, window = torch.Generator().manual_seed(0), 9 if shape.slides else None
    sizes = [(shape.heads, shape.key_width), (shape.key_heads, shape.key_width), (shape.key_heads, shape.value_width)]
    *states, slopes = (
        torch.randn(192, *size, generator=random).to(device, dtype)
        for size in (*sizes, (shape.heads, shape.value_width))
    )

    def results(tried: AttentionKernels, dtype: torch.dtype) -> list[Tensor]:
        query, key, value = (state.to(dtype, copy=True).requires_grad_() for state in states)
        with torch.enable_grad():
            packed = tried.packed(segments, device)(query[:182], key, value, None, window)
            gradients = torch.autograd.grad(packed, (query, key, value), slopes[:182].to(dtype))
        return [packed, *gradients, tried.scores(query.detach(), key.detach().mT)]

    for fast, plain in zip(results(kernels, dtype), results(SDPA, torch.float32), strict=True):
        require_close(fast, plain, 1e-4 if dtype == torch.float32 else 0.02)
