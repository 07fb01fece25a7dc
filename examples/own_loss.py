"""A loss of your own: kleash train examples/sums.yaml ppo.loss=examples/own_loss.py:soft_clip"""

import torch
from torch import Tensor


def soft_clip(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    """One response; each tensor is [tokens]. A token's gradient fades as its ratio leaves 1, and is never cut off."""
    ratio = (logprobs - old_logprobs).exp()
    return -0.2 * torch.tanh((ratio - 1) / 0.2) * advantages
