"""Attention over packed sequences, at the cost of each sequence's length squared rather than the row's.

transformers would build one row-by-row mask, nearly all of it false. Through its attention and mask
interfaces, we evaluate the model's own mask rule (causal, sliding or other) within each sequence only.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED_SDPA = "kleash_packed_sdpa"


class Segment(NamedTuple):
    """A stretch of the packed row. It may go on from the first `borrowed` tokens of a longer one, at `root`."""

    start: int
    length: int
    root: int
    borrowed: int


_segments: ContextVar[list[Segment] | None] = ContextVar("the segments of the packed row", default=None)


@contextmanager
def made_of(segments: list[Segment] | None) -> Iterator[None]:
    """Tell the forward passes in this block how their one row is made up."""
    token = _segments.set(segments)
    try:
        yield
    finally:
        _segments.reset(token)


@dataclass(frozen=True)
class _Blocks:
    """Stands in for the mask. Segments of like length form a group, which attends as one batch."""

    queries: list[Tensor]  # per group, [segments, own length]: where each position lies in the packed row
    keys: list[Tensor]  # per group, [segments, borrowed and own length]
    masks: list[Tensor]  # per group, [segments, 1, queries, keys]
    order: Tensor  # [tokens]: where each token of the row lies in the groups' outputs, laid end to end


def _mask(*, mask_function: Callable[..., Tensor], device: torch.device, **options: Any) -> Any:
    segments = _segments.get()
    if segments is None or len(segments) == 1 or options.get("use_vmap"):
        return sdpa_mask(mask_function=mask_function, device=device, **options)

    def tensor(array: Any) -> Tensor:
        return torch.tensor(array, device=device)

    table = np.array(segments)
    sizes = np.ceil(np.log2(np.maximum(table[:, [1, 3]], 16))) @ [64, 1]
    queries, keys, masks, order, filled = [], [], [], np.empty(table[:, 1].sum(), np.int64), 0
    for size in np.unique(sizes):
        start, length, root, borrowed = table[sizes == size].T[:, :, None]
        asking, seen = np.arange(length.max()), np.arange((borrowed + length).max())
        is_query, is_key = asking < length, seen < borrowed + length
        asking, seen = np.minimum(asking, length - 1), np.minimum(seen, borrowed + length - 1)
        order[(start + asking)[is_query]] = filled + np.flatnonzero(is_query)
        filled += is_query.size
        queries.append(tensor(start + asking))
        keys.append(tensor(np.where(seen < borrowed, root + seen, start + seen - borrowed)))
        # The rule is asked about the same positions in the root, which lie in one piece.
        zero = tensor([[[0]]])
        allowed = mask_function(zero, zero, tensor(root + borrowed + asking)[:, :, None], tensor(root + seen)[:, None])
        masks.append((allowed & tensor(is_key)[:, None, :])[:, None])
    return _Blocks(queries, keys, masks, tensor(order))


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], as transformers expects."""
    if not isinstance(attention_mask, _Blocks):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    outputs = []
    for asking, seen, mask in zip(attention_mask.queries, attention_mask.keys, attention_mask.masks, strict=True):
        states = _at(query, asking), _at(key, seen), _at(value, seen)
        outputs.append(sdpa_attention_forward(module, *states, mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, attention_mask.order)[None], None


def _at(states: Tensor, places: Tensor) -> Tensor:
    return (
        states.squeeze(0).transpose(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape).transpose(1, 2)
    )


AttentionInterface.register(PACKED_SDPA, _attend)
AttentionMaskInterface.register(PACKED_SDPA, _mask)
