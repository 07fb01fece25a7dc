"""`train`. Settings and data are checked before torch is imported, so a mistake costs no wait."""

from collections.abc import Iterable
from typing import Any

from ..config.loading import Config, load_settings
from ..config.platform import check_platform
from ..config.train import TrainSettings
from ..data.prompts import load_prompts
from ..monitor.callbacks import Callback, checked_callbacks
from ..storage.loaded_models import accepts_loaded_models
from ..storage.run import Run
from ..storage.run_folder import choose_out


@accepts_loaded_models
def train(config: Config = None, *, callbacks: Iterable[Callback] = (), **settings: Any) -> Run:
    """Train a model with PPO.

    `config` is a YAML file or a mapping. `settings` go over it, as `kl={"beta": 0.1}` or `**{"kl.beta": 0.1}`.
    Each callback gets every iteration's metrics, and stops the run by returning True.
    """
    check_platform()
    checked, callbacks = load_settings(TrainSettings, config, settings), checked_callbacks(callbacks)
    out = choose_out(checked.out, "train")
    prompts = load_prompts(checked)

    from .ppo_run import start_run

    start_run(checked.model_copy(update={"out": out}), out, prompts, callbacks)
    return Run(out)
