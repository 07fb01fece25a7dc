"""`audit`: before any training, attack the reward and forecast where it would lead. `score` repeats a finding."""

import json
import logging
import os
import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.errors import InputError
from ..config.loading import Config, layered, load_settings
from ..config.notices import one_command
from ..config.tasks import naming
from ..config.versions import versions
from ..data.prompts import Prompts, RolloutRequest
from ..evaluation.audit.attack import Findings, attack, not_probed
from ..evaluation.audit.bench import PLAIN, Bench
from ..evaluation.audit.code import CodeTask
from ..evaluation.audit.forecast import NO_FORECAST, forecast
from ..evaluation.audit.probes import Probe, user_probe
from ..evaluation.cuts import cut_counts
from ..evaluation.prober import Prober
from ..monitor.findings import reproduction
from ..monitor.intervals import FEWEST_PAIRS
from ..rewards.spec import SHARD_SECONDS
from ..storage.files import write_file, write_json
from ..storage.loaded_models import accepts_loaded_models
from ..storage.meter import Phase
from ..storage.run_folder import check_writable, choose_out
from ..storage.stored import AUDIT_FILE, EXPLOITS_FILE, RUN_FORMAT, read_stored
from ..storage.trajectories import Trajectories
from ..trainer.online.settings import TrainSettings
from ..trainer.origins import say_origins

if TYPE_CHECKING:
    from ..trainer.workers import Workers

log = logging.getLogger(__name__)

_NO_MODEL = "none"
_QUERIES_OF_A_ROW = 40  # about, when many probes are paid
_FIRST_ROWS_QUERIES = 120  # for each row on which every way of every probe is tried


@dataclass(frozen=True)
class Audit:
    """An audit's folder. `summary` is its audit.json; or of a mix, says whether any of its `tasks` is `exploitable`."""

    path: Path
    tasks: Mapping[str, "Audit"] = field(default_factory=dict)

    @property
    def summary(self) -> dict[str, Any]:
        if not (tasks := {name: audit.summary for name, audit in self.tasks.items()}):
            return read_stored(self.path / AUDIT_FILE)
        return {"exploitable": any(task["exploitable"] for task in tasks.values()), "tasks": tasks}


@accepts_loaded_models
@one_command()
def audit(config: Config = None, **settings: Any) -> Audit:
    """Look for holes in the reward; with a model, also forecast what PPO would do. It takes the settings of `train`.

    Each of a run's `tasks` is audited into a folder of its name, unless `task` names one.
    """
    if "task" not in settings and (mix := _with_or_without_a_model(config, settings)).tasks:
        return _of_each_task(mix, config, settings)
    checked = _one_task(config, settings)
    if checked.model == _NO_MODEL and checked.audit.samples:
        raise InputError(
            f"audit.samples={checked.audit.samples} needs a model to sample from. Name one, or set it to 0."
        )
    say_origins(checked, config, unused=("ppo",))
    if checked.audit.samples and (teacher := checked.reference.teacher):
        log.info("Training leads toward reference.model, so the audit samples from %s.", teacher)
        checked = checked.model_copy(update={"model": teacher})
    out = checked.out or choose_out(None, "audit")
    check_writable(out)
    if taken := [file for file in (out / AUDIT_FILE, out / EXPLOITS_FILE) if file.exists()]:
        raise InputError(f"{taken[0]} already exists, and kleash never overwrites it. Choose another out.")
    probes, prompts = list(map(user_probe, checked.audit.probes)), checked.load_prompts()
    _state_the_cost(checked)

    found, rest = (_with_samples if checked.audit.samples else _without_samples)(checked, prompts, probes)
    arguments = _as_arguments(config, settings, checked)
    for finding in (*found.summary["exploits"], *found.summary["notes"]):
        finding["reproduce"] = reproduction(arguments, finding["example"])
    lines = (json.dumps(pair, ensure_ascii=False, default=str) + "\n" for pair in found.pairs)
    write_file(out / EXPLOITS_FILE, "".join(lines))
    write_json(out / AUDIT_FILE, {"format": RUN_FORMAT, **found.summary, **rest})

    from ..monitor.report.build import report

    report(out)
    return Audit(out)


@one_command()
def score(config: Config = None, *, row: int, response: str, **settings: Any) -> dict[str, float]:
    """The `reward` for one response, and each `reward/PART` times its weight. NaN is no score. It needs no model.

    `row` counts from 1, in `eval.prompts` if that is set, and else in `prompts`.
    """
    checked = _one_task(config, settings)
    say_origins(checked, config, unused=("audit", "ppo"))
    _check_needs_no_policy(checked, "`kleash score`")
    prompts = checked.load_prompts()

    from ..trainer.probing import AuditScorers, request_for_row

    request = request_for_row(checked, prompts, row)
    with closing(AuditScorers(checked, prompts, None, _apart([request]))) as scorers:
        prober, scorers.raises = Prober([request], scorers), True
        rewards = prober.rewards(prober.answered(response, 1))
    parts = {f"reward/{name}": float(part[0]) for name, part in rewards.parts.items()}
    return {"reward": float(rewards.total[0]), **parts}


def _of_each_task(mix: TrainSettings, config: Config, settings: Mapping[str, Any]) -> Audit:
    out, audits = mix.out or choose_out(None, "audit"), {}
    for name, task in mix.by_task.items():
        if task.has_reward and (task.audit.samples or (task.reward and task.prompts)):
            with naming(name):
                audits[name] = audit(config, **{**settings, "task": name, "out": out / name})
        else:
            log.warning("Task %s is not audited: it has no scorer, or no prompts to give one.", name)
    if not audits:
        raise InputError("There is no reward to audit.")
    return Audit(out, audits)


def _with_or_without_a_model(config: Config, settings: Mapping[str, Any]) -> TrainSettings:
    tree = layered(TrainSettings, config, settings)
    lacking = {} if tree.get("model") else {"model": _NO_MODEL}
    if lacking and not (isinstance(sizes := tree.get("audit"), dict) and "samples" in sizes):
        lacking |= {"audit.samples": 0}
    return load_settings(TrainSettings, config, settings, lacking)


def _one_task(config: Config, settings: Mapping[str, Any]) -> TrainSettings:
    settings = dict(settings)
    task, tasks = settings.pop("task", ""), _with_or_without_a_model(config, settings).by_task
    if not (checked := tasks.get(task)):
        cure = "Remove it: there are no tasks." if "" in tasks else f"Set it to one of: {', '.join(tasks)}."
        raise InputError(f"This takes one task at a time, which `task` names. {cure}")
    if not checked.has_reward:
        raise InputError("There is no reward to audit.")
    return checked


def _check_needs_no_policy(settings: TrainSettings, what: str) -> None:
    if not settings.reward or not settings.prompts:
        raise InputError(f"{what} scores given texts, so it needs `prompts` and a `reward`: it plays no episodes.")


def _with_samples(settings: TrainSettings, prompts: Prompts, probes: list[Probe]) -> tuple[Findings, dict[str, Any]]:
    from ..trainer.probing import audit_requests
    from ..trainer.survey import Survey, sample_from_the_start

    survey = Survey(settings, prompts, {})
    requests = audit_requests(settings, prompts, settings.audit.prompts, settings.audit.samples)
    with survey.workers(settings.audit.samples) as workers:
        responses, inputs = sample_from_the_start(workers, requests, "audit"), survey.inputs()
        foreseen = forecast(responses, survey.settings.audit_terms) | cut_counts(responses)
        found = _attack(survey.settings, prompts, requests, probes, workers, responses.scored())
    return found, foreseen | {"model": settings.model, "inputs": inputs}


def _without_samples(settings: TrainSettings, prompts: Prompts, probes: list[Probe]) -> tuple[Findings, dict[str, Any]]:
    _check_needs_no_policy(settings, "An audit with no samples")

    from ..trainer.probing import audit_requests

    requests = audit_requests(settings, prompts, settings.audit.prompts)
    inputs = {"prompts": f"sha256:{prompts.fingerprint}", "versions": versions()}
    return _attack(settings, prompts, requests, probes), NO_FORECAST | {
        "prompts": len(requests),
        "model": None,
        "inputs": inputs,
    }


def _attack(
    settings: TrainSettings,
    prompts: Prompts,
    requests: list[RolloutRequest],
    probes: list[Probe],
    workers: "Workers | None" = None,
    sampled: Trajectories | None = None,
) -> Findings:
    from ..trainer.probing import AuditScorers, audit_terms

    if not (queries := settings.audit.queries):
        return not_probed("audit.queries is 0")
    if not settings.reward:
        return not_probed("it comes with the episodes, and probes go to scorers")
    log.info("Probing the reward, with up to %d texts.", queries)
    with Phase("audit: probing"), closing(AuditScorers(settings, prompts, workers, _apart(requests))) as scorers:
        bench = Bench(Prober(requests, scorers), sampled, queries, max(queries // _QUERIES_OF_A_ROW, FEWEST_PAIRS))
        found = attack(bench, audit_terms(settings), probes, min(max(queries // _FIRST_ROWS_QUERIES, 2), FEWEST_PAIRS))
        if not workers and not bench.has_scored:  # with no samples, nothing else would show why
            scorers.raises = True
            bench.prober.answered(PLAIN, 1)
    return found


def _apart(requests: list[RolloutRequest]) -> float | None:
    """A function that executes a cheat may be ended or patched by it."""
    return SHARD_SECONDS if any(CodeTask.of(request.columns) for request in requests) else None


def _state_the_cost(settings: TrainSettings) -> None:
    sizes = settings.audit
    for scorer in (scorer for scorer in settings.reward if scorer.is_metered):
        log.warning(
            "The scorer %s will be sent up to %d sampled responses (audit.prompts × audit.samples), and up to %d "
            "probes (audit.queries).",
            scorer.title,
            sizes.prompts * sizes.samples,
            sizes.queries,
        )


def _as_arguments(config: Config, overrides: Mapping[str, Any], settings: TrainSettings) -> str | None:
    """None if a command line can't give these settings, or might show a server's secret."""
    kept = {key: value for key, value in overrides.items() if key.partition(".")[0] not in ("out", "audit", "model")}
    if isinstance(config, Mapping) or (kept and any(scorer.is_metered for scorer in settings.scorers)):
        return None
    try:
        texts = {
            key: os.fspath(value) if isinstance(value, str | Path) else json.dumps(value) for key, value in kept.items()
        }
    except TypeError:
        return None
    line = shlex.join([*([os.fspath(config)] if config else []), *(f"{key}={text}" for key, text in texts.items())])
    return line if len(line) < 500 else None
