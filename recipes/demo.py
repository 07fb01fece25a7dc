"""`demo`: teach a tiny model to add, then let PPO hack a reward model that is blind to near misses."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.errors import InputError
from ..config.layers import overlay
from ..config.loading import load_settings
from ..config.train import TrainSettings
from ..data.run import Run
from ..data.run_folder import choose_out

BETAS = (0.5, 0.0)
_PPO = {
    "judge": {"builtin": "exact_match"},
    "iterations": 100,
    "rollout": {"workers": 2, "batch_size": 256, "max_new_tokens": 3},
    "ppo": {"epochs": 2, "minibatches": 2, "lr": 3e-4, "critic_lr": 1e-3, "decay": "linear"},
    "learner": {"microbatch_tokens": 4096},
    "eval": {"size": 400, "every": 10},
    "checkpoint": {"every": 40},
}
_OWN = ("model", "prompts", "reward", "judge", "kl.beta", "eval.prompts", "eval.size")


@dataclass(frozen=True)
class Demo:
    """What the demo measured, all of it on held-out problems."""

    path: Path
    random_pair_accuracy: float  # of the reward model, right sum against a random one
    near_miss_accuracy: float  # and against one that is off by one
    runs: Mapping[str, Run]
    plot: Path


def demo(**settings: Any) -> Demo:
    """Run the addition experiment. `out`, `seed` and `device` apply to every stage, other settings to PPO."""
    given = overlay({}, settings, Path.cwd())
    for key in _OWN:
        section, _, name = key.rpartition(".")
        if isinstance(holder := given.get(section) if section else given, dict) and name in holder:
            raise InputError(f"The demo sets {key} itself. To vary it, pass a run's config.yaml to `kleash train`.")
    ppo = overlay(overlay({}, _PPO, Path.cwd()), given, Path.cwd())
    checked = load_settings(TrainSettings, ppo, {"model": "model", "prompts": ["-"], "reward": "exact_match"})
    out = choose_out(checked.out, "demo")

    from .demo_stages import run_stages

    return run_stages(out, checked, ppo)
