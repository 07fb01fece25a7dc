"""`evaluate`: score a model on the evaluation prompts, alone or against another."""

import logging
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.errors import InputError
from ..config.layers import Tree, flattened
from ..config.loading import Config, layered, load_settings
from ..config.notices import one_command
from ..config.sections import DataSource
from ..config.tasks import about, each_task, naming
from ..config.traits import Circumstance, keys_with, value_of
from ..data.prompts import Prompts
from ..evaluation.answers import HeldOutAnswers
from ..evaluation.figures import Answers, figures
from ..evaluation.guard import Guard, Rollback
from ..evaluation.tasks import Guards
from ..monitor.intervals import FEWEST_PAIRS, problems_of
from ..storage.files import write_file, write_json
from ..storage.loaded_models import accepts_loaded_models
from ..storage.run import Run, recorded_inputs, run_of_model, stored_settings
from ..storage.run_folder import RunFolder, check_writable, choose_out
from ..storage.stored import EVAL_FILE, EVAL_RESPONSES, RUN_FORMAT, read_stored
from ..storage.trajectories import Trajectories
from ..trainer.online.settings import EvaluateSettings
from ..trainer.origins import say_origins
from ..trainer.settings import ScoredSettings

if TYPE_CHECKING:  # it imports torch
    from ..trainer.survey import Survey

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """An evaluation's folder. `summary` is its eval.json."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        return read_stored(self.path / EVAL_FILE)


@accepts_loaded_models
@one_command()
def evaluate(config: Config | Run = None, **settings: Any) -> Evaluation:
    """Score `model` with the reward and the judge. It takes the settings of `train`, and `against`.

    In place of a settings file it takes a run, or one of a run's models, and compares that with its starting model.
    A benchmark is read whole, unless `eval.size` is given.
    """
    folder = None if config is None or isinstance(config, Mapping) else Path(config).expanduser().absolute()
    run = run_of_model(folder) if folder and folder.is_dir() else None
    if folder and folder.is_dir() and not run:
        raise InputError(f"{folder} is not a run. To evaluate a model, give it as model={config}.")
    checked = _checked(layered(EvaluateSettings, _of_run(run, folder) if run and folder else config, settings))

    out = _free_folder(checked.out, is_given="out" in settings)
    say_origins(checked, run.path / "config.yaml" if run else config, unused=("audit", "ppo"))
    asked = each_task(layered(EvaluateSettings, None, settings))
    has_size = value_of(layered(EvaluateSettings, None if run else config, settings), "eval.size") is not None
    recorded, tasks, prompts = recorded_inputs(run) if run else {}, {}, {}
    for name, task in checked.by_task.items():
        with naming(name):
            tasks[name] = _with_its_prompts(name, task, run, is_named=_has_rows(asked.get(name, {})))
            prompts[name] = _prompts(tasks[name], has_size, bool(run)).dated(recorded.get("date"))

    from ..cluster.signals import catching_interrupts
    from ..trainer.inputs import joined_inputs
    from ..trainer.session import connected
    from ..trainer.survey import sample_from_the_start

    surveys = {name: _surveys(name, task, prompts[name], recorded) for name, task in tasks.items()}
    _, *theirs = next(iter(surveys.values()))
    is_against_start = theirs and "against" not in settings
    if run and is_against_start and recorded["model"] not in (None, theirs[0].worker.model.fingerprint):
        raise InputError(
            f"{checked.against} is no longer the model that {run.path} started from. Say where that is now with "
            "against=FOLDER, or set against=null."
        )
    has_new_judge = any(re.match(r"(tasks\.[^.]+\.)?judge", key) for key in flattened(settings))
    found, guards, samples = {name: list[Answers]() for name in tasks}, {}, checked.eval.samples
    with catching_interrupts(), connected(checked):
        for name, task in tasks.items():
            requests = prompts[name].evaluation.requests(range(len(prompts[name].evaluation.prompts)), samples)
            for survey in surveys[name]:
                with survey.workers(samples) as workers:
                    responses = sample_from_the_start(workers, requests, about(name, Path(workers.model.name).name))
                    found[name].append(Answers(workers.model.name, _of_task(name, responses)))
                    if run and survey is surveys[name][0] and has_new_judge and any(t.judge for t in tasks.values()):
                        of_the_run = task.load_prompts().dated(recorded.get("date"))
                        guards[name] = _replayed(run, name, task, HeldOutAnswers(workers, of_the_run))
    for file, answers in zip(EVAL_RESPONSES, zip(*found.values(), strict=True), strict=False):
        write_file(out / file, Trajectories.join(each.responses for each in answers).to_parquet())
    verdict = Guards(guards, checked.weights).summary() if guards and all(guards.values()) else {}
    of_tasks = {
        name: _figures(task, prompts[name], surveys[name][0], found[name]) | _verdict(each_task(verdict).get(name, {}))
        for name, task in tasks.items()
    }
    summary = {"tasks": of_tasks, **_verdict(verdict)} if checked.tasks else of_tasks[""]
    inputs = joined_inputs({name: its[0].inputs() for name, its in surveys.items()})
    write_json(out / EVAL_FILE, {"format": RUN_FORMAT, **summary, "inputs": inputs})
    return Evaluation(out)


def _prompts(settings: EvaluateSettings, has_size: bool, is_a_runs: bool) -> Prompts:
    is_whole = settings.eval.prompts and not has_size
    prompts = (_with_eval(settings, size=sys.maxsize) if is_whole else settings).load_prompts()
    taken, rows = len(prompts.evaluation.prompts), len(prompts.evaluation.rows.rows)
    if settings.prompts and not settings.eval.prompts and taken < rows:
        log.log(
            logging.INFO if is_a_runs else logging.WARNING,
            "Evaluating on the %d of %d rows that training evaluates on. For a whole file, give it as eval.prompts.",
            taken,
            rows,
        )
    return prompts


def _surveys(task: str, settings: EvaluateSettings, prompts: Prompts, recorded: Mapping[str, Any]) -> list["Survey"]:
    """Of the model, and of any that it is compared against."""
    from ..trainer.survey import Survey

    recorded = each_task(recorded).get(task, recorded)
    with naming(task):
        models = (settings.model_copy(update={"model": name}) for name in (settings.model, settings.against) if name)
        surveys = [Survey(model, prompts, recorded) for model in models]
    if (was := recorded.get("scoring", {}).get("reward")) and was != surveys[0].inputs()["scoring"]["reward"]:
        text = "The reward's parts or weights are not those of the run, so its figures won't match the run's."
        log.warning("%s", about(task, text))
    return surveys


def _of_task(task: str, responses: Trajectories) -> Trajectories:
    return Trajectories(replace(response, task=task) for response in responses)


def _figures(settings: EvaluateSettings, prompts: Prompts, survey: "Survey", found: list[Answers]) -> dict[str, Any]:
    from ..trainer.workers import scorers_of

    weights = {scorer.column: scorer.settings.weight for scorer in scorers_of(survey.worker)}
    # An environment may set many problems with a few prompts.
    problems = problems_of(found[0].responses, FEWEST_PAIRS if settings.makes_its_tasks else 2)
    sizes = {"prompts": len(prompts.evaluation.prompts), "rows": len(prompts.evaluation.rows.rows)}
    return {**sizes, "samples": settings.eval.samples, **figures(found, problems, weights, settings.eval.samples)}


def _of_run(run: Run, model: Path) -> Tree:
    """Without its cluster's address: that may have ended with the run."""
    stored = layered(EvaluateSettings, run.path / "config.yaml", {"cluster.address": "auto"})
    if run.summary["command"] != "train":
        shared = (ScoredSettings.model_fields.keys() | {"rollout"}) - keys_with(ScoredSettings, Circumstance).keys()
        kept = {key: stored[key] for key in shared if stored.get(key)}
        stored = kept | {"eval": {"prompts": stored["eval"].get("prompts")}}
    elif model == run.path and not (model / "final").exists():
        model = max(model.glob("checkpoints/[0-9]*"), default=model)
    return stored | {"against": stored["model"], "model": str(model), "out": str(run.path)}


def _with_its_prompts(task: str, settings: EvaluateSettings, run: Run | None, is_named: bool) -> EvaluateSettings:
    """Of prompts that a model trained on, those that it held out. Others that the command names are a benchmark."""
    if not settings.prompts or settings.eval.prompts:
        return settings
    if is_named or not run:
        of_models = (run_of_model(Path(name)) for name in (settings.model, settings.against) if name)
        runs = [each for each in (run, *of_models) if each]
        digest = runs and f"sha256:{_with_eval(settings, size=0).load_prompts().fingerprint}"
        trained = ((each, name, its) for each in runs for name, its in each_task(recorded_inputs(each)).items())
        run, task = next(((each, name) for each, name, its in trained if its.get("prompts") == digest), (None, ""))
    if not run:
        return _with_eval(settings, prompts=settings.prompts) if is_named else settings
    held = (stored := stored_settings(run))["eval"] | each_task(stored).get(task, {}).get("eval", {})
    if not (size := 0 if held.get("prompts") else held["size"]):
        raise InputError(f"{run.path} trained on all its prompts. Give others as eval.prompts.")
    if settings.eval.size > size and "size" in settings.eval.model_fields_set:
        log.warning("The run held out only %d prompts, so those are used. For more, give eval.prompts.", size)
    return _with_eval(settings, size=min(size, settings.eval.size), distinct=held.get("distinct", True))


def _with_eval(settings: EvaluateSettings, **changes: Any) -> EvaluateSettings:
    return settings.model_copy(update={"eval": settings.eval.model_copy(update=changes)})


def _has_rows(tree: Tree) -> bool:
    return any(value_of(tree, f"prompts.{key}") is not None for key in DataSource.rivals())


def _checked(tree: Tree) -> EvaluateSettings:
    """Nothing is trained, so evaluation prompts can stand alone, and so can a judge."""
    section, training = tree.get("eval"), tree.get("prompts") or {}
    has_held_out = isinstance(section, dict) and section.get("prompts")
    stands_alone = has_held_out and not any(training.get(key) for key in ("path", "dataset"))
    if stands_alone:
        tree = tree | {"prompts": tree["eval"]["prompts"]}
    if not any(tree.get(key) for key in ("prompts", "environment", "agent", "tasks")):
        raise InputError("There are no prompts to evaluate on. Give them as eval.prompts=FILE.")
    if tree.get("judge") and not tree.get("reward"):
        tree = tree | {"reward": []}
    checked = load_settings(EvaluateSettings, tree)
    if not checked.eval.size:
        raise InputError("eval.size=0 leaves no prompts to evaluate on. Set eval.size.")
    return checked.model_copy(update={"prompts": checked.eval.prompts} if stands_alone else {})


def _free_folder(out: Path | None, is_given: bool) -> Path:
    """A run's own folder may be evaluated many times, so there each further one gets a subfolder."""
    if out is None:
        return choose_out(None, "eval")
    check_writable(out)
    if is_given and os.path.lexists(out / EVAL_FILE):
        raise InputError(f"{out / EVAL_FILE} already exists, and kleash never overwrites it. Choose another out.")
    folders = (out if number == 1 else out / f"eval-{number}" for number in count(1))
    return next(folder for folder in folders if not (folder / EVAL_FILE).exists())


def _replayed(run: Run, task: str, settings: EvaluateSettings, answers: HeldOutAnswers) -> Guard | None:
    """A guard that has seen the task's stored responses, scored again. The run's own files stay as they are."""
    files = RunFolder(run.path).response_files("evaluations")
    if not files:
        return None
    # All are checked before any is scored, since a judge may cost money.
    if answers.needs_environments or not all(
        answers.has_prompts_of(Trajectories.read(file).of(task)) for file in files.values()
    ):
        log.warning("No verdict: that needs the run's own evaluation prompts, and no scorer that reads environments.")
        return None

    def rescored(file: Path) -> Trajectories:
        stored = Trajectories.read(file).of(task)
        pairs = zip(answers.rescored(stored), stored, strict=True)
        return Trajectories(replace(new, kl=old.kl, exploit=old.exploit) for new, old in pairs)

    is_held_out = each_task(run.summary)[task].get("held_out", False)
    guard = Guard(settings.guard, settings.objective, settings.iterations, is_held_out)
    guard.replay(files, [Rollback(**stored) for stored in run.summary.get("rollbacks", [])], read=rescored)
    return guard


def _verdict(summary: Mapping[str, Any]) -> dict[str, Any]:
    return {key: summary[key] for key in ("verdict", "evidence", "advice", "warnings") if key in summary}
