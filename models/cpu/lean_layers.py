"""Llama's layer and its likes, for one decode step, with no calls of modules and no copies between the products.

For a few rows, the Python around the products takes half as long as they do. A GPU replays a graph instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..attention import Layout
from .matmul import product_in_any_layout

# By name, since a trial on a few tokens would miss what another family does only to large values or far positions.
_FAMILIES = {"Llama", "Mistral", "Qwen2", "Qwen3", "Granite"}


def can_be_lean(layer: nn.Module) -> bool:
    kind = type(layer)
    return kind.__module__.startswith("transformers.") and kind.__name__.removesuffix("DecoderLayer") in _FAMILIES


class LeanLayer:
    """Takes over the layer's `forward`. Every pass but a decode step goes to the usual one."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._layer, self._attention, self._usual, self._activation = (
            layer,
            attention,
            layer.forward,
            mlp.act_fn.forward,
        )
        self._query, self._key, self._value, self._out = (_projection(getattr(attention, f"{n}_proj")) for n in "qkvo")
        self._gate, self._up, self._down = map(_projection, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self._norms = layer.input_layernorm.forward, layer.post_attention_layernorm.forward
        self._head_norms = [attention.q_norm.forward, attention.k_norm.forward] if hasattr(attention, "q_norm") else []
        self._gain = getattr(layer, "residual_multiplier", 1.0)
        is_mistral = type(layer).__name__.startswith("Mistral")
        self._window = getattr(attention.config if is_mistral else attention, "sliding_window", None)
        layer.forward = self

    def undo(self) -> None:
        self._layer.forward = self._usual

    def __call__(self, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
        layout: Layout | None = options.get("layout")
        if not (layout and layout.cache and layout.decodes):
            return self._usual(hidden, *others, **options)
        hidden, attention = hidden[0], self._attention
        normed, shape = self._norms[0](hidden), (hidden.shape[0], -1, attention.head_dim)
        query, key, value = (project(normed).view(shape) for project in (self._query, self._key, self._value))
        if self._head_norms:
            query, key = self._head_norms[0](query), self._head_norms[1](key)
        cos, sin = (part.transpose(0, 1) for part in options["position_embeddings"])
        keys, values = layout.cache(attention, _rotated(key, cos, sin), value)
        attended = layout.attend(_rotated(query, cos, sin), keys, values, attention.scaling, self._window)
        hidden = hidden.add(self._out(attended.flatten(1)), alpha=self._gain)
        normed = self._norms[1](hidden)
        inner = self._activation(self._gate(normed)).mul_(self._up(normed))
        return hidden.add_(self._down(inner), alpha=self._gain)[None]


def _rotated(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE. Both halves of `sin` are alike."""
    states = states.contiguous()
    rotated, half = states * cos, states.shape[-1] // 2
    (first, second), (low, high), sin = states.split(half, -1), rotated.split(half, -1), sin[..., :half]
    low.addcmul_(second, sin, value=-1)
    high.addcmul_(first, sin)
    return rotated


def _projection(layer: Any) -> Callable[[Tensor], Tensor]:
    """Of a linear layer, which may have an adapter. It holds the parameters themselves, so it sees new weights."""
    if type(layer) is nn.Linear:
        return partial(product_in_any_layout, right=layer.weight, bias=layer.bias)
    base, [adapter] = _projection(layer.base_layer), layer.active_adapters
    down, up, scale = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.scaling[adapter]
    return lambda states: base(states).addmm_(states @ down.T, up.T, alpha=scale)
