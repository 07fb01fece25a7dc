"""A faster fp32 linear layer for AMD processors with AVX-512.

torch multiplies with MKL, which leaves AVX-512 unused on them; oneDNN, also inside torch, does not. The choice
follows the processor's type and never a timing, because it changes rounding.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_SMALLEST_WEIGHT = 2**17  # below this, oneDNN's set-up costs more than it saves


def onednn_is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))


def use_onednn(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and layer.get_parameter("weight").numel() >= _SMALLEST_WEIGHT:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return type(layer).forward(layer, inputs)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    outputs: Any = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]), weight, layer.bias)
    return outputs.view(*inputs.shape[:-1], -1)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (gradient,) = ctx.saved_tensors, gradients
        of_inputs, of_weight, of_bias = ctx.needs_input_grad

        def weight_gradient() -> Tensor:  # laid out as the weight is stored, which saves a copy
            return _product(gradient.T, inputs.T) if weight.is_contiguous() else _product(inputs.T, gradient.T).T

        return (
            _product(gradient, weight.T) if of_inputs else None,
            weight_gradient() if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )
