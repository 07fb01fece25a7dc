"""Mixed precision for a mixture's experts. transformers multiplies them in their weights' type, not autocast's."""

from functools import partial
from typing import Any

from torch import Tensor, nn


def expert_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """Each is [experts, rows, columns]. Empty, unless transformers' grouped product runs the module."""
    parameters = module.named_parameters(recurse=False) if hasattr(module, "_apply_gate") else ()
    return {name: parameter for name, parameter in parameters if parameter.ndim == 3}


def multiply_experts_in_bf16(model: nn.Module) -> None:
    """As autocast does for a linear layer: each call rounds the weights, and their gradient comes back in fp32."""
    for module in model.modules():
        if names := list(expert_weights(module)):
            module.forward = partial(_forward, module, names)


def _forward(experts: nn.Module, names: list[str], *inputs: Any, **options: Any) -> Tensor:
    return type(experts).forward(_Rounded(experts, names), *inputs, **options)  # pyright: ignore[reportArgumentType]


class _Rounded:
    """Stands for the module during one call."""

    def __init__(self, experts: nn.Module, names: list[str]) -> None:
        self._experts = experts
        for name in names:
            setattr(self, name, getattr(experts, name).bfloat16())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)
