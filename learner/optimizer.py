"""AdamW with a schedule, gradient clipping, and state that is keyed by parameter name."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ..config.sections import Optimization
from ..models.weights import from_chunk, laid_out_like, to_chunks, trainable, whole
from ..storage.files import FileChunk

ADAM_BETAS = (0.9, 0.999)


def lr_factor(iteration: int, iterations: int, settings: Optimization) -> float:
    """Rises to 1 over the warm-up, then decays to reach 0 just after the last iteration."""
    if iteration <= settings.warmup:
        return iteration / (settings.warmup + 1)
    progress = (iteration - 1 - settings.warmup) / max(iterations - settings.warmup, 1)
    return {"none": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[settings.decay]


class Optimizer:
    def __init__(self, model: nn.Module, settings: Optimization, lr: float | None = None) -> None:
        self.model, self._parameters = model, trainable(model)
        self._settings = settings
        self.peak_lr = self.lr = lr or float(settings.lr)
        matrices = [parameter for parameter in self._parameters.values() if parameter.ndim > 1]
        vectors = [parameter for parameter in self._parameters.values() if parameter.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": settings.weight_decay},
            {"params": vectors, "weight_decay": 0},
        ]
        self._adam = torch.optim.AdamW(groups, self.lr, ADAM_BETAS, eps=settings.adam_eps, fused=True)

    def schedule(self, iteration: int, iterations: int) -> None:
        self.lr = self.peak_lr * lr_factor(iteration, iterations, self._settings)
        self.scale_steps(1.0)

    def scale_steps(self, factor: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = self.lr * factor

    def gradient_norm(self) -> float:
        """If it is not finite, don't `step`."""
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        return float(whole(nn.utils.get_total_norm(gradients)))

    def step(self, gradient_norm: float) -> None:
        if (kept := self._clipping(gradient_norm)) < 1:
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.grad.mul_(kept)
        self._adam.step()

    @contextmanager
    def trial_step(self, lr: float) -> Iterator[None]:
        """In this block the weights have taken Adam's first step. It is undone up to rounding, to need no memory."""
        eps = self._settings.adam_eps / self._clipping(self.gradient_norm())

        @torch.no_grad()
        def move(by: float) -> None:
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.addcdiv_(parameter.grad, parameter.grad.abs().add_(eps), value=by)

        move(-lr)
        yield
        move(lr)

    def _clipping(self, gradient_norm: float) -> float:
        limit = self._settings.max_grad_norm
        return limit / gradient_norm if limit is not None and gradient_norm > limit else 1.0

    def forget(self) -> None:
        self._adam.state.clear()

    def take_gradient_as_zero(self) -> None:
        """For a step with no backward pass. Adam would skip a parameter that has none, and lose its momentum's move."""
        for parameter in self._parameters.values():
            if parameter.grad is None and (parameter in self._adam.state or not self._adam.state):
                parameter.grad = torch.zeros_like(parameter)

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def chunks(self, prefix: str) -> Iterator[FileChunk]:
        """Each parameter under its name, and its Adam state under `name:exp_avg` and the like."""
        state: dict[str, Tensor] = dict(self._parameters)
        for name, parameter in self._parameters.items():
            # Sorted, since sharded learners must gather in one order, and each read its restored state in another.
            state |= {f"{name}:{key}": value for key, value in sorted(self._adam.state.get(parameter, {}).items())}
        return to_chunks(prefix, state)

    def restore(self, chunk: FileChunk) -> None:
        self._load(from_chunk(chunk))

    @torch.no_grad()
    def _load(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            name, _, state = key.partition(":")
            parameter = self._parameters[name]
            if state:
                self._adam.state[parameter][state] = laid_out_like(parameter, tensor)
            else:
                parameter.copy_(laid_out_like(parameter, tensor))
