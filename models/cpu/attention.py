"""Attention over a packed row that copies no key, so a shared prompt is read once by all the queries that follow it.

A query attends to its own segment and to the prompt apart, and the two results are weighed by their log-sum-exps.
torch's kernel is called as an aten operator, since the public function doesn't return those.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..attention import Segments
from ..sdpa import SDPA, SdpaPacked

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_SHORTEST_MEAN = 48  # in tokens. Shorter segments are faster as a padded batch than with a call for each


class _Part(NamedTuple):
    queries: slice
    keys: slice  # the same, or a shared prompt

    @property
    def is_causal(self) -> bool:
        return self.queries == self.keys


class CopylessPacked:
    def __init__(self, segments: Segments, device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._longest = int((segments.seen + segments.length).max())

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        is_short = len(query) < _SHORTEST_MEAN * len(self._segments.start) and self._longest < 2 * _SHORTEST_MEAN
        if is_short or (window and window < self._longest) or key.shape != value.shape:
            return self._padded(query, key, value, scale, window)
        outputs: Any = _Attention.apply(query.to(value.dtype), key.to(value.dtype), value, self._parts, scale)
        return outputs

    @cached_property
    def _padded(self) -> SdpaPacked:
        return SdpaPacked(self._segments, self._device)

    @cached_property
    def _parts(self) -> list[_Part]:
        """Each segment by itself; then all with the opening, and each run of them with the prompt that they share."""
        (*columns, opening), end = self._segments, int(self._segments.length.sum())
        parts, prompts = [], [_Part(slice(0, end), slice(end, end + opening))] * bool(opening)
        rows = np.stack(columns, 1).tolist()
        for (root, shared), run in groupby(rows, key=lambda row: row[2:]):
            spans = [slice(start, start + length) for start, length, *_ in run]
            parts += map(_Part, spans, spans)
            prompts += [_Part(slice(spans[0].start, spans[-1].stop), slice(root, root + shared))] * bool(shared)
        return parts + prompts


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: list[_Part], scale: float | None) -> Tensor:
        outputs, totals = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        for part, states in _each(parts, query, key, value):
            output, total = _FORWARD(*states, 0.0, part.is_causal, scale=scale)
            so_far, total_so_far = (_by_key_head(whole[part.queries], key.shape[1]) for whole in (outputs, totals))
            if part.is_causal:
                so_far.copy_(output)
                total_so_far.copy_(total)
            else:
                so_far.lerp_(output, (total - total_so_far).sigmoid_()[..., None].to(output.dtype))
                total_so_far.copy_(total_so_far.logaddexp(total))
        ctx.save_for_backward(query, key, value, outputs, totals)
        ctx.parts, ctx.scale = parts, scale
        return outputs

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, each part's kernel gives its exact share of the gradients."""
        query, key, value, outputs, totals = ctx.saved_tensors
        of_query, of_key, of_value = (states.new_zeros(states.shape) for states in (query, key, value))
        for part, states in _each(ctx.parts, query, key, value):
            slope, output, total, of_queries = (
                _by_key_head(whole[part.queries], key.shape[1]) for whole in (outer[0], outputs, totals, of_query)
            )
            gradients = _BACKWARD(slope, *states, output, total, 0.0, part.is_causal, scale=ctx.scale)
            of_queries += gradients[0]
            of_key[part.keys] += gradients[1].sum(1).transpose(0, 1)
            of_value[part.keys] += gradients[2].sum(1).transpose(0, 1)
        return of_query, of_key, of_value, None, None


def _each(parts: list[_Part], query: Tensor, key: Tensor, value: Tensor) -> Iterator[tuple[_Part, list[Tensor]]]:
    """With views of its states, as [key heads, heads of each, tokens, width]: the kernel gives each head a thread."""
    query = _by_key_head(query.contiguous(), key.shape[1])
    key, value = (
        part.contiguous().transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1) for part in (key, value)
    )
    return ((part, [query[:, :, part.queries], key[:, :, part.keys], value[:, :, part.keys]]) for part in parts)


def _by_key_head(states: Tensor, key_heads: int) -> Tensor:
    return states.transpose(0, 1).unflatten(0, (key_heads, -1))


COPYLESS = SDPA._replace(packed=CopylessPacked, copies_keys=False)
