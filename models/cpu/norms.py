"""RMS norms in fewer passes over memory. transformers writes them out as six operations, and autograd adds a dozen."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import UnsuitedError, require_close


def fuse_rms_norms(model: nn.Module) -> None:
    """Each module that is seen to compute weight · x / rms(x). Others, such as Gemma's, stay as they are."""
    for norm in model.modules():
        epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        if "RMSNorm" in type(norm).__name__ and isinstance(epsilon, float):
            with suppress(UnsuitedError, AttributeError, TypeError, RuntimeError):  # it takes or holds something else
                _check(norm, epsilon)
                norm.forward = partial(_forward, norm, epsilon)


@torch.no_grad()
def _check(norm: Any, epsilon: float) -> None:
    """On made-up weights, and on inputs so small that ε shows."""
    [(name, own)], random = norm.named_parameters(), torch.Generator().manual_seed(0)
    weight, *inputs = torch.randn(4, *own.shape, generator=random)
    inputs = torch.stack(inputs) * torch.tensor([1.0, 30.0, epsilon**0.5])[:, None]
    if name != "weight" or own.ndim != 1 or type(norm).forward.__code__.co_argcount != 2:
        raise UnsuitedError
    require_close(_normed(inputs, weight, epsilon)[0], torch.func.functional_call(norm, {name: weight}, inputs), 1e-5)


def _forward(norm: Any, epsilon: float, states: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _normed(states, norm.weight, epsilon)[0]
    outputs: Any = _RmsNorm.apply(states, norm.weight, epsilon)
    return outputs


def _normed(states: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """And 1 / rms."""
    size = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    factor = size.mul_(size).div_(len(weight)).add_(epsilon).rsqrt_()
    return (states * factor).mul_(weight), factor


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, factor = _normed(states, weight, epsilon)
        ctx.save_for_backward(states, weight, factor)
        return outputs

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, factor = ctx.saved_tensors
        products = outer[0] * states
        of_weight = factor.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along = (products @ weight)[..., None] * factor**2 / len(weight)
        return (outer[0] * weight).addcmul_(states, along, value=-1).mul_(factor), of_weight, None
