"""A gated feed-forward layer that keeps half as much for the backward pass: its activation is cheap to make again."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import require_close
from .matmul import product


@torch.no_grad()
def keep_less(mlps: list[Any]) -> None:
    """For modules that should compute down(silu(gate(x)) · up(x)). The first is tried."""
    inputs = torch.randn(3, mlps[0].gate_proj.in_features, generator=torch.Generator().manual_seed(0))
    require_close(_forward(mlps[0], inputs), mlps[0](inputs), 1e-4)
    for mlp in mlps:
        mlp.forward = partial(_forward, mlp)


def _forward(mlp: Any, states: Tensor) -> Tensor:
    gate, up = (layer(states).flatten(0, -2) for layer in (mlp.gate_proj, mlp.up_proj))
    outputs: Any = _GatedProduct.apply(gate, up, mlp.down_proj.weight, mlp.down_proj.bias)
    return outputs.view(states.shape)


class _GatedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(nn.functional.silu(gate).mul_(up), weight, bias)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, weight), gradient = ctx.saved_tensors, outer[0].contiguous()
        active, of_inner = nn.functional.silu(gate), product(gradient, weight.T)
        of_weight, of_up = product(gradient.T, (active * up).T), active.mul_(of_inner)
        of_gate = torch.ops.aten.silu_backward(of_inner.mul_(up), gate)
        return of_gate, of_up, of_weight, gradient.sum(0) if ctx.needs_input_grad[3] else None
