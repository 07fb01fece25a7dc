"""kleash's public Python interface. Every other module is internal, and may change."""

from ..cluster.environment import fill_in, openmp_waiting
from ..config.errors import InputError, KleashError, RunError
from ..monitor.report.build import report
from ..recipes.audit import Audit, audit
from ..recipes.demo import Demo, demo
from ..recipes.evaluate import Evaluation, evaluate
from ..recipes.sample import sample
from ..recipes.sweep import Sweep, sweep
from ..storage.live import scale, status
from ..storage.run import Run, load_run
from ..trainer.resume import resume
from ..trainer.start import dpo, sft, train, train_reward
from ..usercode.sandbox import CodeResult, run_code

fill_in(openmp_waiting())  # before anything imports torch

__all__ = [
    "Audit",
    "CodeResult",
    "Demo",
    "Evaluation",
    "InputError",
    "KleashError",
    "Run",
    "RunError",
    "Sweep",
    "audit",
    "demo",
    "dpo",
    "evaluate",
    "load_run",
    "report",
    "resume",
    "run_code",
    "sample",
    "scale",
    "sft",
    "status",
    "sweep",
    "train",
    "train_reward",
]
