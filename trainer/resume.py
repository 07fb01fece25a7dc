"""`resume`: go on with a run of any kind. As at its start, settings and data are checked before torch is imported."""

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..config.errors import InputError, RunError
from ..config.layers import Tree
from ..config.loading import layered, load_settings, to_yaml
from ..config.notices import one_command
from ..config.tasks import about, each_task
from ..config.traits import Fixed, keys_with, value_of
from ..monitor.callbacks import Callback, checked_callbacks
from ..storage.branches import branched
from ..storage.checkpoints import Checkpoint
from ..storage.loaded_models import accepts_loaded_models
from ..storage.run import Run, load_run, recorded_inputs, stored_settings
from ..storage.run_folder import RunFolder, choose_out
from ..storage.trajectories import Trajectories
from .inputs import check_same_inputs, scores_differ
from .kinds import KINDS
from .origins import name_code
from .settings import RunSettings

log = logging.getLogger(__name__)


@accepts_loaded_models
@one_command()
def resume(run: Run | str | os.PathLike[str], *, callbacks: Iterable[Callback] = (), **settings: Any) -> Run:
    """Continue a run of any kind from its newest checkpoint. Pass its callables and in-memory data again.

    Given one of the run's `checkpoints/`, it goes on from that one in the new folder `out`. The run stays as it is.
    """
    path, callbacks = Path(run).expanduser().absolute(), checked_callbacks(callbacks)
    if path.parent.name in ("checkpoints", "pinned") and path.name.isdecimal():
        return _resume_in_a_new_folder(path, callbacks, settings)
    run = load_run(run)
    if "out" in settings:
        raise InputError(f"out can't change when resuming a run. For a new folder, resume one of {path}/checkpoints/.")
    if not recorded_inputs(run).get("model"):
        raise InputError(f"{run.path} keeps no checkpoints. Start a new run from it with model={run.path}.")
    checked = _resumed_settings(run, settings)
    name_code(checked)
    with RunFolder.open(run.path) as folder:
        checkpoint, recorded = folder.checkpoints.newest(), recorded_inputs(run)
        job = checked.job(recorded)
        inputs = job.summary()[checked.inputs_key]
        has_changed = scores_differ(recorded, inputs) or _saves_otherwise(checked, stored_settings(run))
        if _has_work_left(folder, checkpoint, job.iterations, has_changed):
            check_same_inputs(recorded, inputs, checked.model)

            from .launch import launch

            launch(job, folder, callbacks, checkpoint)
    return run


def _resume_in_a_new_folder(path: Path, callbacks: Sequence[Callback], changes: dict[str, Any]) -> Run:
    old, done = RunFolder(load_run(path.parents[1]).path), int(path.name)
    if path.parent != old.checkpoints.folder or done not in old.checkpoints.iterations():
        kept = ", ".join(old.checkpoints.path(iteration).name for iteration in old.checkpoints.iterations())
        raise InputError(f"{path} can't be resumed. {old.path} has the checkpoints {kept or 'no longer'}.")
    out = Path(changes.pop("out", None) or f"{old.path}-from-{done}").expanduser().absolute()
    checked = _resumed_settings(old.run, changes).model_copy(update={"out": choose_out(out, "")})
    name_code(checked)
    try:
        checkpoint = old.checkpoints.whole(done)
    except RunError as error:
        raise InputError(str(error)) from None
    job = checked.job(recorded := recorded_inputs(old.run))
    if job.iterations < done:
        raise InputError(f"That makes {job.iterations} iterations in all, but {path} has already done {done}.")
    check_same_inputs(recorded, job.summary()[checked.inputs_key], checked.model)

    from .launch import launch

    with branched(old, done, out, to_yaml(job.settings)) as folder:
        launch(job, folder, callbacks, replace(checkpoint, path=folder.checkpoints.path(done)))
    return folder.run


def _saves_otherwise(settings: RunSettings, stored: dict[str, Any]) -> bool:
    was = stored.get("save_precision", "fp32"), stored["lora"].get("merge", True)
    return (settings.save_precision, settings.lora.merge) != was


def _resumed_settings(run: Run, changes: dict[str, Any]) -> RunSettings:
    """The stored file alone may be incomplete: its callables and in-memory data come with `changes`."""
    stored, schema = stored_settings(run), KINDS[run.summary["command"]].schema()
    changes = schema.changes_on_resume(changes, stored)
    settings = load_settings(schema, run.path / "config.yaml", changes, {"out": run.path})
    as_written, as_changed = layered(schema, stored), layered(schema, stored, changes)
    trees = stored, settings.model_dump(mode="json"), as_written, as_changed
    warnings = _check_fixed(keys_with(schema, Fixed), "", *trees)
    for task in stored.get("tasks") or ():
        fixed = {key.removeprefix("tasks.NAME."): trait for key, trait in keys_with(schema, Fixed).items()}
        warnings |= _check_fixed(fixed, task, *(each_task(tree)[task] for tree in trees))
    for warning in warnings:
        log.warning("%s", warning)
    return settings


def _check_fixed(keys: Mapping[str, Fixed], task: str, stored: Tree, now: Tree, *layers: Tree) -> set[str]:
    """Returns the warnings."""
    (as_written, as_changed), warnings = layers, set()
    for key, fixed in keys.items():
        old, new = value_of(stored, key), value_of(now, key)
        if value_of(as_written, key) == value_of(as_changed, key) or fixed.part(old) == fixed.part(new):
            continue
        if not fixed.warning:
            error = f"{key} can't change when resuming: the run has {old}. Start a new run for {new}."
            raise InputError(about(task, fixed.error or error))
        warnings.add(fixed.warning)
    return warnings


def _has_work_left(folder: RunFolder, checkpoint: Checkpoint | None, iterations: int, has_changed: bool) -> bool:
    """Rebuilding what a finished run has lost is work too."""
    run, done = folder.run, checkpoint.iteration if checkpoint else 0
    has_model = _holds_a_model(run.path / "final") or _holds_a_model(run.path)
    if iterations < done:
        raise InputError(f"That makes {iterations} iterations in all, but {run.path} has already done {done}.")
    is_finished = iterations == done and run.summary["status"] == "finished"
    if is_finished and not has_changed and has_model and folder.has_every_line(done) and _has_all_results(folder):
        log.info("%s has done its %d iterations. To go on, give more: iterations=%d.", run.path, done, 2 * done)
        return False
    if not checkpoint and has_model:
        raise InputError(f"{run.path} has no checkpoint left. Start a new run from it with model={run.path}.")
    return True


def _has_all_results(folder: RunFolder) -> bool:
    """Only a run that samples at its evaluations has a best model."""
    if not folder.run.summary.get("best"):
        return True
    try:
        for iteration in folder.evaluated_iterations():
            Trajectories.read(folder.response_file("evaluations", iteration))
    except InputError:
        return False
    return _holds_a_model(folder.path / "best")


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
