"""What `ppo.lr=auto` becomes. Models differ too much for one rate: what suits SmolLM2 ruins Granite in one step."""

from collections.abc import Callable

from torch import Tensor

from ..storage.updates import Rate
from .losses import approx_kl
from .optimizer import Optimizer

MOST_KL = 0.05  # in nats a token
_MOST_HALVINGS = 10


def tried_rates(optimizer: Optimizer, lr: float, log_probs: Callable[[], Tensor]) -> list[Rate]:
    """From `lr` down, by halves, to the first that is safe.

    Adam's first step moves a weight by the whole rate, unless its gradient is tiny, so later ones are seldom longer.
    """
    before, tried = log_probs(), []
    for halvings in range(_MOST_HALVINGS + 1):
        with optimizer.trial_step(rate := lr / 2**halvings):
            tried.append(Rate(rate, float(approx_kl(log_probs() - before).mean())))
        if tried[-1].kl <= MOST_KL:
            break
    return tried
