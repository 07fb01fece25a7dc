"""`sweep`: one PPO run for each combination of values, on one Ray."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..config.errors import InputError, KleashError, RunError, first_line
from ..config.hidden import shown_setting
from ..config.layers import Tree, flattened
from ..config.loading import Config, is_a_runs, layered, load_settings
from ..config.migration import FORMER_DEFAULTS
from ..config.notices import one_command
from ..config.traits import Circumstance, is_under
from ..monitor.report.build import report
from ..storage.loaded_models import accepts_loaded_models, kept_name
from ..storage.run import Run, load_run, stored_settings
from ..storage.run_folder import check_writable, choose_out
from ..trainer.online.settings import TrainSettings
from ..trainer.origins import name_code
from ..trainer.resume import resume
from ..trainer.start import train

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    path: Path
    runs: Mapping[str, Run]
    report: Path


@accepts_loaded_models
@one_command()
def sweep(config: Config = None, *, over: Mapping[str, Iterable[Any]], **settings: Any) -> Sweep:
    """Train once for each combination in `over`, such as `{"kl.beta": [0, 0.5], "seed": [0, 1]}`.

    Run it again, and finished runs are skipped and unfinished ones resumed.
    """
    grid, base = _grid(over), layered(TrainSettings, config, settings)
    out = Path(base.get("out") or "runs/sweep").absolute()
    check_writable(out)
    if (out / "summary.json").exists():
        raise InputError(f"{out} is a run, and a sweep needs a folder for its runs. Choose another out.")
    trees = {name: _tree(config, settings, {**changes, "out": out / name}) for name, changes in grid.items()}
    checked = {name: load_settings(TrainSettings, tree) for name, tree in trees.items()}
    if is_a_runs(config):
        name_code(next(iter(checked.values())))
    to_do = [name for name in trees if not _is_finished(out / name, checked[name], trees[name])]
    for name in (name for name in trees if name not in to_do):
        log.info("%s is finished, and skipped.", name)
    failures = _run_all({name: (trees[name], checked[name]) for name in to_do}) if to_do else []
    runs = {name: Run(out / name) for name in trees if (out / name / "summary.json").exists()}
    page = report(out) if runs else out
    if failures:
        raise RunError(f"{len(failures)} of {len(trees)} runs failed. {' '.join(failures)}")
    return Sweep(out, runs, page)


def _tree(config: Config, settings: Mapping[str, Any], changes: dict[str, Any]) -> Tree:
    """A swept algorithm replaces the file's values for its keys, but not those that were given beside it."""
    algorithm = {"algorithm": changes.pop("algorithm")} if "algorithm" in changes else {}
    return layered(TrainSettings, config, {**settings, **algorithm}, changes)


def _run_all(runs: Mapping[str, tuple[Tree, TrainSettings]]) -> list[str]:
    """One run's failure costs the others nothing. Bad input in any of them is found before the first starts."""
    sources = {_source(run): run for _, run in runs.values()}
    prompts = {source: settings.load_tasks() for source, settings in sources.items()}

    from ..cluster.signals import catching_interrupts
    from ..trainer.online.plan import plan_run
    from ..trainer.session import connected

    for _, run in runs.values():
        plan_run(run, prompts[_source(run)], recorded={})
    failures = []
    with catching_interrupts(), connected(*(settings for _, settings in runs.values())):
        for number, (name, (tree, _)) in enumerate(runs.items(), 1):
            log.info("Run %d of %d: %s.", number, len(runs), name)
            try:
                if Path(tree["out"], "summary.json").exists():
                    resume(tree["out"], **{key: value for key, value in tree.items() if key != "out"})
                else:
                    train(tree)
            except KleashError as error:
                log.warning("%s failed: %s", name, error)
                failures.append(f"{name}: {first_line(error)}")
    return failures


def _source(run: TrainSettings) -> str:
    tasks = run.by_task.items()
    return repr([(name, task.prompts, task.eval.prompts, task.uses_chat, task.makes_its_tasks) for name, task in tasks])


def _grid(over: Mapping[str, Iterable[Any]]) -> dict[str, dict[str, Any]]:
    """Each combination, under the name of its folder: beta-0.5_seed-1."""
    if not over or not isinstance(over, Mapping):
        raise InputError(
            "There is nothing to sweep over. Give a setting several values, with no brackets: kl.beta=0,0.05,0.5."
        )
    endings, choices = Counter(key.rpartition(".")[2] for key in over), []
    for key, given in over.items():
        values = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else []
        if not values:
            raise InputError(f"{key} needs a list of values to sweep over, under a dotted key such as kl.beta.")
        if key == "out":
            raise InputError("out can't be swept.")
        if any(value in values[:place] for place, value in enumerate(values)):
            raise InputError(f"{key} has the same value twice.")
        ending, labels = key.rpartition(".")[2], [_label(shown_setting(key, value)) for value in values]
        if len({label.casefold() for label in labels}) < len(labels):
            labels = [f"{place}-{label}" for place, label in enumerate(labels, 1)]
        names = [f"{ending if endings[ending] == 1 else key}-{label}" for label in labels]
        choices.append([(name, key, value) for name, value in zip(names, values, strict=True)])
    return {
        "_".join(name for name, _, _ in picks): {key: value for _, key, value in picks} for picks in product(*choices)
    }


def _label(value: Any) -> str:
    text = "null" if value is None else str(getattr(value, "__name__", value))
    if re.fullmatch(r"\d*\.\d+|\d+(\.\d*)?e-\d+", text):  # so that 0.50 finds the run of 0.5
        text = f"{float(text):.12g}"
    return re.sub(r"[^\w.+-]+", "-", text.rstrip("/").rpartition("/")[2]).strip("-")[:32]


def _allows(wanted: Any, stored: Any) -> bool:
    """`auto` allows any value, also inside a scorer. A model that was passed as an object has moved into the run."""
    if isinstance(wanted, list) and isinstance(stored, list):
        return len(wanted) == len(stored) and all(map(_allows, wanted, stored))
    if isinstance(wanted, dict) and isinstance(stored, dict):
        return all(_allows(wanted.get(key), stored.get(key)) for key in {*wanted, *stored})
    return wanted in (stored, "auto") or (bool(kept_name(wanted)) and kept_name(wanted) == kept_name(stored))


def _is_finished(path: Path, wanted: TrainSettings, given: Tree) -> bool:
    if not (path / "summary.json").exists():
        choose_out(path, "")
        return False
    run = load_run(path)
    summary, stored, now = run.summary, flattened(stored_settings(run)), flattened(wanted.model_dump(mode="json"))
    changed = flattened(wanted.model_dump(mode="json", exclude_defaults=True))
    # A key that the run lacks has its default. One that the sweep leaves out may have had another default.
    left_out = flattened(FORMER_DEFAULTS["train"]).keys() - flattened(given).keys()
    for key in {**changed, **stored}:
        may_differ = key in ("iterations", *left_out) or is_under(TrainSettings, key, Circumstance)
        if not (may_differ or _allows(now.get(key), stored.get(key))):
            raise InputError(
                f"{path} holds a run with {key}={stored.get(key)}, not {now.get(key)}. Choose another out."
            )
    if summary["iterations"] > wanted.iterations:
        raise InputError(
            f"{path} has done {summary['iterations']} iterations, not {wanted.iterations}. Choose another out."
        )
    is_complete = summary["status"] == "finished" and summary["iterations"] == wanted.iterations
    return is_complete or summary["status"] == "stopped"
