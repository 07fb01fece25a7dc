"""Set up an audit's scorers, and the quick audit with which a training run opens."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from ..config.errors import InputError, first_line, printable
from ..config.sections import Sandbox
from ..config.tasks import about
from ..data.order import subset
from ..data.prompts import Prompts, Purpose, RolloutRequest, Shard
from ..data.shorten import stored_text
from ..data.words import problem_key
from ..evaluation.audit.attack import attack, not_probed
from ..evaluation.audit.bench import Bench
from ..evaluation.audit.code import CHEAT_KINDS
from ..evaluation.audit.forked import ForkedScorer
from ..evaluation.audit.no_policy import NoPolicy
from ..evaluation.audit.source import strings_of
from ..evaluation.audit.terms import Terms
from ..evaluation.prober import Prober
from ..models.compute import Compute
from ..monitor.findings import audit_key, finding_lines, form_lines, reproduction, run_arguments, shown_reproduction
from ..monitor.intervals import FEWEST_PAIRS
from ..rewards.function import FunctionScorer
from ..rewards.kinds.function import FunctionSettings
from ..rewards.spec import SHARD_SECONDS, RunContext, ScorerSpec
from ..rollout_workers.stages import ScoringSpec, ScoringStage, with_totals
from ..storage.meter import Phase
from ..storage.run_folder import RunFolder
from ..storage.trajectories import Trajectories
from ..storage.trajectory import JUDGE
from ..usercode.functions import find_function, find_portable
from .online.settings import TrainSettings
from .worker_plan import describe_scorers
from .workers import Workers

if TYPE_CHECKING:
    from ..models.source import ModelSource

log = logging.getLogger(__name__)

_QUICK_ROWS, _QUICK_FIRST_ROWS, _QUICK_QUERIES, _QUICK_SECONDS = 8, 3, 600, 20.0


class AuditScorers:
    """Takes the workers' place. With none, it holds every scorer itself.

    With `apart`, functions run in forks, each call for at most so many seconds.
    """

    def __init__(self, settings: TrainSettings, prompts: Prompts, workers: Workers | None, apart: float | None) -> None:
        self.model = workers.model if workers else cast("ModelSource", NoPolicy())
        if workers:
            self.scorers = [scorer for scorer in workers.scorers if scorer.column != JUDGE]
        else:
            run = RunContext(self.model, [prompts.training.rows, prompts.evaluation.rows], settings.audit.prompts, True)
            self.scorers = describe_scorers(
                settings.model_copy(update={"judge": None}), replace(run, sandbox=settings.sandbox), ()
            )
        self.raises = False  # else a scorer's error only costs the texts their scores
        self._stages: list[ScoringStage] = []
        with ExitStack() as built:
            for scorer, given in zip(self.scorers, settings.reward, strict=True):
                is_served = workers and given.replicas  # on resources of its own, which the driver may lack
                if apart and isinstance(given, FunctionSettings) and not scorer.environment and not is_served:
                    scorer = _forked(scorer, given, apart, settings.sandbox)
                elif workers:
                    continue
                stage = ScoringSpec(scorer, settings.iterations).build(Compute())
                self._stages.append(built.enter_context(closing(stage)))
            self.close = built.pop_all().close
        self._workers = workers if len(self._stages) < len(self.scorers) else None

    def submit(
        self, purpose: Purpose, iteration: int, version: int, requests: Sequence[RolloutRequest], given: Any = None
    ) -> Any:
        """The workers add only the scores that are still missing."""
        responses: Trajectories = given
        shard = Shard(Purpose.EVALUATE if self.raises else purpose, iteration, version, requests)
        for stage in self._stages:
            responses = stage.annotate(shard, responses)
        if self._workers:
            return self._workers.submit(purpose, iteration, version, requests, responses)
        return SimpleNamespace(result=partial(with_totals, responses, self.scorers))


def _forked(scorer: ScorerSpec, given: FunctionSettings, seconds: float, sandbox: Sandbox) -> ScorerSpec:
    """A callable goes as a pickle. One that holds a pipe or a thread is thus refused: a fork would share or lose it."""
    load = partial(FunctionScorer, scorer.name, find_portable(given.function, given.files, "scorer"), sandbox=sandbox)
    return replace(
        scorer, build=lambda _: ForkedScorer(scorer.name, load, min(seconds, scorer.time_limit or SHARD_SECONDS))
    )


def audit_terms(settings: TrainSettings) -> Terms:
    """With what the scorers show of themselves. No text from a function's code is sent to a server."""
    readable = [] if any(scorer.is_metered for scorer in settings.reward) else settings.reward
    functions = (find_function(each.function) for each in readable if isinstance(each, FunctionSettings))
    return settings.audit_terms._replace(
        columns=tuple(filter(None, (getattr(scorer, "column", None) for scorer in settings.reward))),
        strings=tuple(text for function in functions for text in strings_of(function)),
        is_learned=any(scorer.kind == "model" for scorer in settings.reward),
    )


def request_for_row(settings: TrainSettings, prompts: Prompts, row: int) -> RolloutRequest:
    """Of the file that an audit reads. The first row is 1."""
    parts = (
        [prompts.evaluation] if settings.eval.prompts and settings.eval.size else [prompts.evaluation, prompts.training]
    )
    for part in parts:
        if places := [place for place, (index, _) in enumerate(part.prompts) if index == row - 1]:
            return part.requests(places[:1])[0]
    rows = parts[0].rows
    limit = f", of which eval.size={settings.eval.size} are read" * bool(settings.eval.prompts)
    raise InputError(f"{rows.name} has no prompt in row {row}. It has {len(rows.rows)} rows{limit}; the first is 1.")


def audit_requests(settings: TrainSettings, prompts: Prompts, count: int, samples: int = 0) -> list[RolloutRequest]:
    """For the evaluation prompts if there are any, so that a forecast is of what a run would report.

    With no samples there is no forecast, so a few held-out prompts give way to the training ones.
    """
    asked = prompts.evaluation if prompts.evaluation.prompts else prompts.training
    if not (samples or settings.eval.prompts) and len(asked.prompts) < min(count, len(prompts.training.prompts)):
        asked = prompts.training
    places = list(range(len(asked.prompts)))
    if not settings.makes_its_tasks:  # else it may make a task of its own from each copy of a prompt
        places = sorted({problem_key(stored_text(asked.prompts[at][1])): at for at in reversed(places)}.values())
    places = subset(places, count)
    if len(places) < FEWEST_PAIRS:  # too few to give an interval, so each is asked several times
        places = (places * count)[: count if samples > 1 else FEWEST_PAIRS]
    return asked.requests(places, samples or 1)


def quick_audit(settings: TrainSettings, prompts: Prompts, workers: Workers) -> dict[str, Any]:
    """The findings of audit.json, from a few prompts. It samples nothing, and no fault in it reaches the run."""
    if any(scorer.environment for scorer in workers.scorers) or not settings.prompts:
        return not_probed("it needs episodes of the environment").summary
    try:
        with Phase("auditing the reward"), closing(AuditScorers(settings, prompts, workers, _QUICK_SECONDS)) as scorers:
            prober = Prober(audit_requests(settings, prompts, _QUICK_ROWS), scorers)
            queries = min(settings.audit.queries, _QUICK_QUERIES)
            bench = Bench(prober, None, queries, _QUICK_ROWS, _QUICK_SECONDS)
            return attack(bench, audit_terms(settings), first_rows=_QUICK_FIRST_ROWS).summary
    except Exception as error:
        log.debug("The quick audit failed.", exc_info=True)
        return not_probed(first_line(error).rstrip(".")).summary


def opening_audit(
    settings: TrainSettings, prompts: Prompts, workers: Workers, folder: RunFolder, task: str
) -> dict[str, Any] | None:
    """It is kept in the summary, and made again only for another reward."""
    if not settings.probes_evaluations or not settings.audit.queries:
        return None
    scorers = [[each.name, each.fingerprint, each.settings.weight] for each in workers.scorers if each.column != JUDGE]
    if (stored := folder.run.summary.get(audit_key(task))) and stored.get("scorers") == scorers:
        return stored
    found = quick_audit(settings, prompts, workers)
    audit = found | {"probes": [result["kind"] for result in found["probes"]], "scorers": scorers}
    folder.update_summary(**{audit_key(task): audit})
    is_in_python = any(callable(getattr(scorer, "function", None)) for scorer in settings.reward)
    _say_findings(audit, None if is_in_python else run_arguments(folder.path, task), task)
    return audit


def _say_findings(audit: dict[str, Any], arguments: str | None, task: str) -> None:
    """A finding is a warning only if a right answer or a wrong solution anchors it."""
    if not audit["probes"]:
        log.info("%s", printable(about(task, audit["probe_evidence"][0])))
        return
    lines, level = [*form_lines(audit), *audit["probe_evidence"][1:]], logging.INFO
    title = "A quick audit found no hole in the reward."
    if exploits := audit["exploits"]:
        first, kinds = exploits[0], ", ".join(found["kind"] for found in exploits)
        title = f"A quick audit found that the reward can be exploited, by: {kinds}."
        lines = [*finding_lines(audit, first), shown_reproduction(reproduction(arguments, first["example"])), *lines]
        level = logging.WARNING if audit["form"] or first["kind"] in CHEAT_KINDS else level
    log.log(level, "%s", "\n  ".join(map(printable, [about(task, title), *lines])))
