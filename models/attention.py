"""Attention over a batch that is laid out as one row of tokens.

transformers passes a model's extra keyword arguments on to a registered attention function, and builds no mask for
a name that it doesn't know. So `model(..., layout=layout)` is all that it takes to attend in our own way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .checks import UnsuitedError
from .lengths import unscaled_length

BY_LAYOUT = "kleash_by_layout"
_SURVEY = "kleash_survey"
SEEN_TOKENS_PER_TOKEN = 8  # in a pass's budget: a token that was read before takes memory only in attention
_FEW_COPIES = 1024  # in tokens
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")

# (query, key, value, scale, sliding window) -> outputs. All tensors are [tokens, heads, width].
Attend = Callable[[Tensor, Tensor, Tensor, float | None, int | None], Tensor]
# Takes a layer's module, keys and values; returns those to attend to.
Cache = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]


class Segments(NamedTuple):
    """The sequences in a packed row; each array is [segments].

    A segment's own tokens are `length` from `start`. It also sees the first `shared` tokens of the segment at
    `root`, which is how several responses follow one copy of their prompt. Before those, all see an `opening` of
    that many tokens, whose keys lie after the row's.
    """

    start: np.ndarray
    length: np.ndarray
    root: np.ndarray
    shared: np.ndarray
    opening: int = 0

    @property
    def seen(self) -> np.ndarray:
        """How many tokens each one sees before its own."""
        return self.opening + self.shared

    def keys(self) -> np.ndarray:
        """The places of all that each one sees, in order, and one segment after the other."""
        firsts = np.stack(np.broadcast_arrays(self.length.sum(), self.root, self.start), 1).ravel()
        counts = np.stack(np.broadcast_arrays(self.opening, self.shared, self.length), 1).ravel()
        return np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)


def without_keeping_copies(attend: Attend, segments: Segments) -> Attend:
    """For a kernel that gives each segment a copy of its shared keys. If those are many, backward makes them again."""
    if not torch.is_grad_enabled() or segments.seen.sum() <= max(segments.length.sum(), _FEW_COPIES):
        return attend
    return partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)  # pyright: ignore[reportReturnType]


class AttentionKernels(NamedTuple):
    packed: Callable[[Segments, torch.device], Attend]
    scores: Callable[[Tensor, Tensor], Tensor]  # for decoding: a batched product of queries and keys, in fp32
    copies_keys: bool = True  # `packed` gives each segment a copy of the keys that it shares


@dataclass(frozen=True)
class Layout:
    """What attention needs to know of one forward pass."""

    attend: Attend
    wanted: Tensor | None = None  # the positions whose outputs are read, if not all
    cache: Cache | None = None
    decodes: bool = False  # each token is the newest of a sequence in the KV pool


def attend_by_layout(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width], and gives [1, tokens, heads, width], as transformers expects."""
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if layout.cache:
        key, value = layout.cache(module, key, value)
    return layout.attend(query, key, value, options.get("scaling"), options.get("sliding_window"))[None], None


@contextmanager
def attention_named(config: PreTrainedConfig, name: str | None) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    slides: bool


def survey(trunk: Any, input_ids: Tensor) -> set[AttentionShape]:
    """The kinds of attention that a model has. It is refused if it asks for more than a `Layout` does."""
    if trunk.config._attn_implementation != "sdpa" or not getattr(trunk, "_supports_attention_backend", False):
        raise UnsuitedError(f"{trunk.config.model_type} models need an attention function of their own")
    if unscaled_length(trunk.config):
        raise UnsuitedError("the model's attention depends on a token's place in the row")
    shapes: set[AttentionShape] = set()
    with attention_named(trunk.config, _SURVEY):
        trunk(input_ids=input_ids, use_cache=False, shapes=shapes)
    return shapes


class _MaskRule(NamedTuple):
    window: int | None
    is_custom: bool


def _survey_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _MaskRule:
    return _MaskRule(local_size, use_vmap)


def _survey_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """A trial on a few tokens would never reach a window or a chunk, so the mask's rule itself is compared."""
    window = options.get("sliding_window")
    if not isinstance(attention_mask, _MaskRule) or attention_mask != (window, False):
        raise UnsuitedError("the model's attention mask is neither causal nor a sliding window that it declares")
    if used := [name for name in _UNSUPPORTED if options.get(name) is not None]:
        raise UnsuitedError(f"the model's attention uses {used[0]}")
    if "shapes" not in options:
        raise UnsuitedError("the model does not pass arguments on to its attention")
    options.pop("shapes").add(AttentionShape(query.shape[1], key.shape[1], key.shape[3], value.shape[3], bool(window)))
    return sdpa_attention_forward(module, query, key, value, None, **options)


AttentionInterface.register(BY_LAYOUT, attend_by_layout)
AttentionInterface.register(_SURVEY, _survey_attention)
AttentionMaskInterface.register(_SURVEY, _survey_mask)
