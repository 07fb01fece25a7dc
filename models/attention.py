"""Attention over packed sequences, at the cost of each sequence's length squared rather than the row's.

transformers would build one row-by-row mask, nearly all of it false. Through its attention and mask
interfaces, we evaluate the model's own mask rule (causal, sliding or other) within each sequence only.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED_SDPA = "kleash_packed_sdpa"

_lengths: ContextVar[np.ndarray | None] = ContextVar("lengths of the packed sequences", default=None)


@contextmanager
def sequences_of(lengths: np.ndarray | None) -> Iterator[None]:
    """Tell the forward passes in this block how their one row is made up."""
    token = _lengths.set(lengths)
    try:
        yield
    finally:
        _lengths.reset(token)


@dataclass(frozen=True)
class _Blocks:
    """Stands in for the mask. Sequences of like length form a group, which attends as one batch."""

    places: list[Tensor]  # per group, [sequences, length]: where each position lies in the packed row
    masks: list[Tensor]  # per group, [sequences, 1, length, length]
    order: Tensor  # [tokens]: where each token of the row lies in the groups' outputs, laid end to end


def _mask(*, mask_function: Callable[..., Tensor], device: torch.device, **options: Any) -> Any:
    lengths = _lengths.get()
    if lengths is None or len(lengths) == 1 or options.get("use_vmap"):
        return sdpa_mask(mask_function=mask_function, device=device, **options)
    starts, sizes = lengths.cumsum() - lengths, np.ceil(np.log2(np.maximum(lengths, 16)))
    places, masks, order, filled = [], [], np.empty(lengths.sum(), np.int64), 0
    zero = torch.zeros((1, 1, 1), dtype=torch.long, device=device)
    for size in np.unique(sizes):
        start, length = starts[sizes == size, None], lengths[sizes == size, None]
        steps = np.arange(length.max())
        real, place = steps < length, start + np.minimum(steps, length - 1)
        order[place[real]] = filled + np.flatnonzero(real)
        filled += real.size
        places.append(at := torch.tensor(place, device=device))
        allowed = mask_function(zero, zero, at[:, :, None], at[:, None, :])
        masks.append((allowed & torch.tensor(real, device=device)[:, None, :])[:, None])
    return _Blocks(places, masks, torch.tensor(order, device=device))


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], as transformers expects."""
    if not isinstance(attention_mask, _Blocks):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    outputs = []
    for places, mask in zip(attention_mask.places, attention_mask.masks, strict=True):
        gathered = (states[0].transpose(0, 1).index_select(0, places.flatten()) for states in (query, key, value))
        queries, keys, values = (states.unflatten(0, places.shape).transpose(1, 2) for states in gathered)
        outputs.append(sdpa_attention_forward(module, queries, keys, values, mask, **options)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, attention_mask.order)[None], None


AttentionInterface.register(PACKED_SDPA, _attend)
AttentionMaskInterface.register(PACKED_SDPA, _mask)
