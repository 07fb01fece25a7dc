"""kleash's public Python interface. Every other module is internal, and may change."""

from ..config.errors import InputError, KleashError, RunError
from ..data.run import Run, load_run
from ..recipes.audit import Audit, audit
from ..recipes.demo import Demo, demo
from ..recipes.live import scale, status
from ..recipes.report import report
from ..recipes.sample import sample
from ..recipes.supervised import sft, train_reward
from ..recipes.sweep import Sweep, sweep
from ..recipes.train import resume, train

__all__ = [
    "Audit",
    "Demo",
    "InputError",
    "KleashError",
    "Run",
    "RunError",
    "Sweep",
    "audit",
    "demo",
    "load_run",
    "report",
    "resume",
    "sample",
    "scale",
    "sft",
    "status",
    "sweep",
    "train",
    "train_reward",
]
