"""The fastest matrix products that the CPU has.

torch multiplies with MKL. On AMD processors, that leaves AVX-512 unused and is slow for the few rows of a decoding
step; oneDNN, also inside torch, is neither. The choice follows the processor's type and the shapes, and never a
timing, because it changes rounding.
"""

from functools import cache

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 2**16  # below this, oneDNN's set-up costs more than it saves
_FEW_ROWS = 32
_VOCABULARY = 2**14


@cache
def amd_vectors() -> str | None:
    """The widest vector instructions of an AMD processor; None on any other."""
    cpu = torch.cpu.get_capabilities()
    if not torch.backends.mkldnn.is_available() or "AMD" not in cpu.get("cpu_name", ""):
        return None
    return "avx512" if cpu.get("avx512_f") else "avx2"


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right.T + bias, with no gradient."""
    return product_in_any_layout(left, right, bias).contiguous()


def product_in_any_layout(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """The result may lie in memory column by column."""
    is_suited = left.is_cpu and left.dtype == torch.float32 and right.numel() >= SMALLEST_WEIGHT
    vectors = amd_vectors() if is_suited else None
    if vectors == "avx2" and right.is_contiguous() and left.shape[0] <= _FEW_ROWS:
        # oneDNN repacks its second factor at each call, so that should be the small one. If it has gaps,
        # as one position of a batch does, oneDNN takes a thousand times as long.
        outputs = _onednn(right, left if left.stride() == (1, left.shape[0]) else left.contiguous()).T
        return outputs if bias is None else outputs.add_(bias)
    if vectors == "avx512" or (vectors and right.is_contiguous() and right.shape[0] >= _VOCABULARY):
        return _onednn(left, right, bias)
    return nn.functional.linear(left, right, bias)


def has_bf16() -> bool:
    """Whether the processor multiplies bf16 numbers itself."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def bf16_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """From bf16 factors, in fp32. A CPU's kernel rounds its fp32 sums, so a second call finds what that lost."""
    rounded = left @ right.T
    outputs = torch.addmm(rounded, left, right.T, beta=-1).float().add_(rounded)
    return outputs if bias is None else outputs.add_(bias)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")
