"""What a user should hear before a command uses an earlier run: that its model was harmed, and which code it runs."""

import logging
import shlex
from collections.abc import Collection
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from pydantic import BaseModel

from ..config.errors import InputError
from ..config.functions import is_function
from ..config.hidden import shown_setting
from ..config.loading import Config, is_a_runs
from ..config.train import WorkerSettings
from ..config.traits import A_COMMAND, A_FUNCTION, A_MODEL, values_with
from ..config.vllm import VllmSettings
from ..evaluation.verdict import HARMFUL
from ..storage.run import run_of_model

log = logging.getLogger(__name__)


def say_origins(settings: BaseModel, config: Config, unused: Collection[str] = ("audit",)) -> None:
    """For `settings` that were read from `config`. `unused` are the sections whose code the command never calls."""
    warn_of_harmed_models(settings)
    if is_a_runs(config):
        name_code(settings, unused)


def warn_of_harmed_models(settings: BaseModel) -> None:
    for key, name in values_with(settings, A_MODEL):
        with suppress(InputError, OSError):  # whatever loads the model says what is wrong with it
            if name and (harm := _harm_to(Path(name).resolve())):
                log.warning("%s is %s. %s", key, name, harm)


def _harm_to(model: Path) -> str | None:
    """Only a model that came after its run's best one is in doubt."""
    if not (run := run_of_model(model)) or model == run.path / "best":
        return None
    summary = run.summary
    if summary.get("verdict") in HARMFUL:
        harm = f"That run's verdict is {summary['verdict']}"
    elif "exploit" in summary.get("warnings", {}):
        harm = "That run exploited its reward"
    else:
        return None
    best = (summary.get("best") or {}).get("iteration", 0)
    if model != run.path and model.name.isdecimal() and int(model.name) <= best:
        return None
    kept = (folder for folder in (run.path / "best", run.path / "pinned" / f"{best:06d}") if folder.is_dir())
    where = f"is {folder}/" if (folder := next(kept, None)) else "is no longer in best/"
    return f"{harm}. Its best model, from iteration {best}, {where}."


def name_code(settings: BaseModel, unused: Collection[str] = ("audit",), level: int = logging.INFO) -> None:
    """For settings that come from a run's folder, which the user may not have read."""
    values = (value for key, value in values_with(settings, A_FUNCTION) if key.partition(".")[0] not in unused)
    if functions := dict.fromkeys(value for value in values if isinstance(value, str) and is_function(value)):
        log.log(level, "Running the code in %s.", ", ".join(functions))
    for _, command in groupby(values_with(settings, A_COMMAND), lambda found: found[0]):
        if words := [shown_setting(key, word) for key, word in command if word]:
            log.log(level, "Running %s.", shlex.join(words))
    rollout = getattr(settings, "rollout", None)
    if isinstance(rollout, WorkerSettings) and rollout.engine == "vllm" and rollout.vllm != VllmSettings():
        log.log(level, "Running %s.", shlex.join([rollout.vllm.command, "serve", *rollout.vllm.args]))
    parts = [settings, *getattr(settings, "scorers", ())]
    if any(getattr(part, "trust_remote_code", False) for part in parts):
        models = dict.fromkeys(name for _, name in values_with(settings, A_MODEL) if name)
        log.log(level, "trust_remote_code is on, so code that comes with %s may run too.", " or ".join(models))
