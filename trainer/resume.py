"""`resume`: go on with a run of any kind. As at its start, settings and data are checked before torch is imported."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from ..config.dpo import DPOSettings
from ..config.errors import InputError
from ..config.functions import IN_PYTHON, is_function
from ..config.layers import flattened, read_file
from ..config.loading import load_settings
from ..config.platform import check_platform
from ..config.sections import Job
from ..config.supervised import RewardModelSettings, SFTSettings, SupervisedSettings
from ..config.train import TrainSettings
from ..data.prompts import load_prompts
from ..monitor.callbacks import Callback, checked_callbacks
from ..storage.checkpoints import Checkpoint
from ..storage.loaded_models import accepts_loaded_models
from ..storage.run import Run, load_run
from ..storage.run_folder import RunFolder
from ..storage.trajectories import Trajectories
from .supervised import load_examples, planned_run

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", bound=Job)

# A checkpoint's data position, older weights and parameters, and the earlier evaluations, depend on these.
_FIXED = (
    "seed",
    "chat",
    "system_prompt",
    "chat_template_kwargs",
    "eval.size",
    "lora.rank",
    "lora.alpha",
    "lora.targets",
)
_FIXED_FOR_SAMPLING = ("rollout.temperature", "rollout.top_p", "rollout.top_k")
_FIXED_FOR_PPO = (
    *(*_FIXED, "ppo.advantage", "ppo.critic", "ppo.critic_from"),
    *("rollout.batch_size", "rollout.samples_per_prompt", "rollout.max_staleness", *_FIXED_FOR_SAMPLING),
)
_SCORING_PLACEHOLDERS = {"eval.prompts": None, "reward": [{"model": "m"}], "judge": None}
_SUPERVISED: dict[str, type[SupervisedSettings]] = {
    schema.command: schema for schema in (SFTSettings, RewardModelSettings, DPOSettings)
}


@accepts_loaded_models
def resume(run: Run | str | os.PathLike[str], *, callbacks: Iterable[Callback] = (), **settings: Any) -> Run:
    """Continue a run of any kind from its newest checkpoint. Pass its callables and in-memory data again."""
    check_platform()
    run, callbacks = load_run(run), checked_callbacks(callbacks)
    if "out" in settings:
        raise InputError("out can't change when resuming. Copy the run folder, and resume the copy.")
    if "inputs" in run.summary:
        _resume_ppo(run, settings, callbacks)
    elif run.summary.get("command") in _SUPERVISED:
        _resume_supervised(run, settings, callbacks)
    else:
        raise InputError(f"{run.path} keeps no checkpoints. Start a new run from it with model={run.path}.")
    return run


def _resume_ppo(run: Run, changes: dict[str, Any], callbacks: Sequence[Callback]) -> None:
    placeholders = {"prompts": ["-"], **_SCORING_PLACEHOLDERS}
    stored = flattened(read_file(run.path / "config.yaml"))
    placeholders |= {key: "file.py:name" for key in ("ppo.loss", "ppo.advantage") if stored.get(key) == IN_PYTHON}
    if stored.get("tools"):
        placeholders["tools"] = ["file.py:name"]
    if stored.get("environment.factory"):
        placeholders["environment.factory"] = "file.py:name"
    if changes.get("algorithm", was := stored.get("algorithm", "ppo")) != was:
        raise InputError(f"algorithm can't change when resuming: the run has {was}. Start a new run for another.")
    changes = {key: value for key, value in changes.items() if key != "algorithm"}  # it would reset those keys
    settings, before = _resumed_settings(TrainSettings, run, changes, placeholders, _FIXED_FOR_PPO)
    if _kind_of_agent(settings) != (bool(stored.get("tools")), stored.get("environment.mode")):
        raise InputError("A run can't gain or lose its tools or environment, or change its mode. Start a new run.")
    if settings.rollout.shard_size != before.rollout.shard_size:  # else the run keeps its shards, and so its results
        settings = settings.in_whole_groups()
    with RunFolder.open(run.path) as folder:
        checkpoint = folder.checkpoints.newest()
        is_whole = _has_all_results(folder, settings.eval.size)
        has_work = _has_work_left(folder, checkpoint, settings.iterations, run.path / "final", is_whole)
        if has_work or _names_a_scorer(changes):
            prompts = load_prompts(settings)

            from .ppo_run import continue_run

            continue_run(settings, folder, prompts, checkpoint, callbacks, only_for_new_scorers=not has_work)


def _kind_of_agent(settings: TrainSettings) -> tuple[bool, str | None]:
    return bool(settings.tools), settings.environment and settings.environment.mode


def _resume_supervised(run: Run, changes: dict[str, Any], callbacks: Sequence[Callback]) -> None:
    if changes.keys() & {"epochs", "iterations"}:  # a new length replaces the old one, whichever way that was given
        changes = {"epochs": 1, "iterations": None, **changes}
    schema, placeholders = _SUPERVISED[run.summary["command"]], {"data": ["-"], "eval.data": None}
    fixed, is_judged = (*_FIXED, "batch_size"), "scorers" in run.summary["made_from"]
    if is_judged:
        fixed, placeholders = (*fixed, *_FIXED_FOR_SAMPLING), placeholders | _SCORING_PLACEHOLDERS
    settings, before = _resumed_settings(schema, run, changes, placeholders, fixed)
    if isinstance(settings, DPOSettings) and isinstance(before, DPOSettings):
        if bool(settings.scorers) != is_judged:
            raise InputError("A DPO run can't gain its first scorer, or lose its last, when resuming. Start a new run.")
        if (settings.loss, settings.beta) != (before.loss, before.beta):
            log.warning(
                "With another loss or beta, the losses and margins from here on don't compare with earlier ones."
            )
    with RunFolder.open(run.path) as folder:
        checkpoint, examples = folder.checkpoints.newest(), load_examples(settings)
        iterations = settings.iterations_over(len(examples.training))
        is_whole = not is_judged or (_has_all_results(folder, settings.eval.size) and not _names_a_scorer(changes))
        if _has_work_left(folder, checkpoint, iterations, run.path, is_whole):
            planned_run(settings, examples, run.summary["made_from"]).resume(folder, checkpoint, callbacks)


def _names_a_scorer(changes: dict[str, Any]) -> bool:
    return any(key.partition(".")[0] in ("reward", "judge") for key in changes)


def _has_all_results(folder: RunFolder, eval_size: int) -> bool:
    try:
        for iteration in folder.evaluated_iterations() if eval_size else ():
            Trajectories.read(folder.response_file("evaluations", iteration))
    except InputError:
        return False
    return not folder.run.summary.get("best") or _holds_a_model(folder.path / "best")


def _holds_a_model(folder: Path) -> bool:
    """Opening a file of weights checks its header and its length."""
    index = folder / "model.safetensors.index.json"
    try:
        kind = "adapter_" * (folder / "adapter_config.json").exists()
        json.loads((folder / f"{kind}config.json").read_bytes())
        names = (
            json.loads(index.read_bytes())["weight_map"].values() if index.exists() else [f"{kind}model.safetensors"]
        )
        for name in set(names):
            safe_open(folder / name, "numpy")
    except (OSError, ValueError, LookupError, SafetensorError):
        return False
    return True


def _has_work_left(
    folder: RunFolder, checkpoint: Checkpoint | None, iterations: int, model: Path, is_whole: bool = True
) -> bool:
    """Rebuilding what a finished run has lost is work too."""
    run, done, has_model = folder.run, checkpoint.iteration if checkpoint else 0, _holds_a_model(model)
    is_whole = is_whole and has_model and folder.has_every_line(done)
    if iterations < done:
        raise InputError(f"That makes {iterations} iterations in all, but {run.path} has already done {done}.")
    if iterations == done and run.summary["status"] == "finished" and is_whole:
        log.info("%s has done its %d iterations. To go on, give more: iterations=%d.", run.path, done, 2 * done)
        return False
    if not checkpoint and has_model:
        raise InputError(f"{run.path} has no checkpoint left. Start a new run from it with model={run.path}.")
    return True


def _resumed_settings(
    schema: type[Settings], run: Run, changes: dict[str, Any], placeholders: dict[str, Any], fixed: Sequence[str]
) -> tuple[Settings, Settings]:
    """Those to go on with, and those from before.

    The stored file alone may be incomplete: its callables and in-memory data come with `changes`.
    """
    file = run.path / "config.yaml"
    settings, before = (
        load_settings(schema, file, changes, {"out": run.path}),
        load_settings(schema, file, placeholders),
    )
    for key in fixed:
        old, new = map(attrgetter(key), (before, settings))
        if old != new and not (key == "ppo.advantage" and is_function(old) and is_function(new)):
            raise InputError(f"{key} can't change when resuming: the run has {old}. Start a new run for {new}.")
    return settings, before
