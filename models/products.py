"""Linear layers with matrix products of our choice: oneDNN's on a CPU, and for the LM head one that sums in fp32.

GPT-2's logits lie near −100, where bf16 steps by 0.5.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .checks import require_close
from .cpu import matmul
from .cpu.matmul import SMALLEST_WEIGHT, product
from .cuda import kernels


class Products(NamedTuple):
    factor: Callable[[Tensor], Tensor]  # puts a tensor into the form that `multiply` takes
    multiply: Callable[..., Tensor]  # (left, right, bias=None) -> left @ right.T + bias in fp32, with no gradient


FP32 = Products(Tensor.float, product)
BF16, CPU_BF16 = (Products(Tensor.bfloat16, device.bf16_product) for device in (kernels, matmul))
# The same numbers as those, on any device. The learner rounds its fp32 head as the workers' copy was rounded.
ROUNDED_FP32 = Products(lambda tensor: tensor.bfloat16().float(), product)


def check_product(products: Products, device: torch.device) -> None:
    random = torch.Generator().manual_seed(0)
    left, right = (torch.randn(rows, 256, generator=random).to(device, torch.bfloat16) for rows in (5, 1024))
    fast = products.multiply(products.factor(left), products.factor(right))
    require_close(fast.cpu(), left.cpu().double() @ right.cpu().double().T, 1e-4)


def use_fastest_products(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) in (nn.Linear, Conv1D) and layer.get_parameter("weight").numel() >= SMALLEST_WEIGHT:
            layer.forward = partial(_fastest_forward, layer)


def _fastest_forward(layer: Any, inputs: Tensor) -> Tensor:
    if not inputs.numel():
        return type(layer).forward(layer, inputs)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    factors = inputs.reshape(-1, inputs.shape[-1]), weight, layer.bias
    outputs: Any = _Linear.apply(*factors, FP32) if torch.is_grad_enabled() else product(*factors)
    return outputs.view(*inputs.shape[:-1], -1)


def sum_in_fp32(head: Any, products: Products) -> None:
    head.forward = partial(_head_forward, head, products)


def _head_forward(head: nn.Linear, products: Products, hidden: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        logits: Any = _Linear.apply(hidden.flatten(0, -2), head.weight, None, products)
        return (logits if head.bias is None else logits + head.bias).unflatten(0, hidden.shape[:-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, products: Products) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.products = products
        return products.multiply(products.factor(inputs), products.factor(weight), bias)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        factor, multiply = ctx.products
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight, of_bias, _ = ctx.needs_input_grad
        gradient = factor(outer[0])

        def weight_gradient() -> Tensor:  # laid out as the weight is stored, which saves a copy
            left, right = gradient.T, factor(inputs).T
            return multiply(left, right) if weight.is_contiguous() else multiply(right, left).T

        return (
            multiply(gradient, factor(weight).T) if of_inputs else None,
            weight_gradient() if of_weight else None,
            gradient.sum(0) if of_bias else None,
            None,
        )
