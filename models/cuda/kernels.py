"""torch's own flash attention and bf16 matrix products.

The attention kernel is called as an aten operator, because the public `varlen_attn` of torch 2.11 takes no grouped
key heads.
"""

import numpy as np
import torch
from torch import Tensor

from ..attention import AttentionKernels, Segments, without_keeping_copies
from ..compute import to_device


def bf16_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, from bf16 factors, with the sums kept in fp32. It has no gradient."""
    outputs = torch.mm(left, right.T, out_dtype=torch.float32)
    return outputs if bias is None else outputs.add_(bias)


class FlashPacked:
    """The kernel's causal mask aligns at the end, so a segment's keys may open with a shared prompt."""

    def __init__(self, segments: Segments, device: torch.device) -> None:
        lengths = segments.length, segments.seen + segments.length
        self._starts = [to_device(np.cumsum([0, *sizes], dtype=np.int32), device) for sizes in lengths]
        self._longest = int(lengths[0].max()), int(lengths[1].max())
        self._segments, self._keys = segments, to_device(segments.keys(), device) if segments.seen.any() else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        return without_keeping_copies(self._attend, self._segments)(query, key, value, scale, window)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        query, key, value = (states.bfloat16() for states in (query, key, value))
        if self._keys is not None:
            key, value = key.index_select(0, self._keys), value.index_select(0, self._keys)
        return _flash(query, key, value, self._starts, self._longest, scale, window)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    return torch.bmm(queries, keys, out_dtype=torch.float32)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: list[Tensor],
    longest: tuple[int, int],
    scale: float | None,
    window: int | None,
) -> Tensor:
    sliding = {"window_size_left": window - 1, "window_size_right": 0} if window and window < longest[1] else {}
    states = (states.contiguous() for states in (query, key, value))
    return torch.ops.aten._flash_attention_forward(
        *states, *starts, *longest, 0.0, True, False, scale=scale, **sliding
    )[0]


FLASH = AttentionKernels(FlashPacked, _scores)
