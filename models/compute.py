"""Where tensors live, and how precisely they are multiplied."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from ..config.errors import InputError


@dataclass(frozen=True)
class Compute:
    """Weights are always fp32. With bf16, the matrix products of the layers are bf16."""

    device: str = "cpu"
    precision: str = "auto"
    shares_node: bool = False  # other processes here may hold the same frozen models

    def autocast(self) -> torch.autocast:
        # A pass uses each weight once, so the cache would only hold a bf16 copy of the whole model.
        return torch.autocast(self.device, torch.bfloat16, enabled=self.uses_bf16, cache_enabled=False)

    @property
    def uses_bf16(self) -> bool:
        if self.precision == "auto":
            return self.device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return self.precision == "bf16"


def choose_device(device: str, gpus: float | None = None) -> str:
    """`gpus` is the cluster's count; without one, this machine's."""
    gpus = torch.cuda.device_count() if gpus is None else gpus
    if device == "cuda" and not gpus:
        raise InputError("device=cuda, but there is no GPU to use. Set device=cpu or device=auto.")
    return ("cuda" if gpus else "cpu") if device == "auto" else device


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
