"""kleash's public Python interface. Every other module is internal, and may change."""

from ..config.errors import InputError, KleashError, RunError
from ..data.run import Run, load_run
from ..recipes.demo import Demo, demo
from ..recipes.live import scale, status
from ..recipes.sample import sample
from ..recipes.supervised import sft, train_reward
from ..recipes.train import resume, train

__all__ = [
    "Demo",
    "InputError",
    "KleashError",
    "Run",
    "RunError",
    "demo",
    "load_run",
    "resume",
    "sample",
    "scale",
    "sft",
    "status",
    "train",
    "train_reward",
]
