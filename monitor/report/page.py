"""report.html: one page that needs no network and runs no script. What models wrote is escaped, and stays text."""

import base64
import logging
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from ...config.errors import InputError, printable
from ...config.tasks import each_task
from ...storage.columns import read_table, task_tables
from ...storage.files import write_file
from ...storage.run import Run
from ...storage.run_folder import RunFolder
from ..browse import Query, find_responses
from ..findings import anchors_of, audit_key, reproduction, run_arguments
from ..metrics import metrics_of
from ..texts import readable_prompt
from .comparison import differing_settings, find_sweep, stretches
from .plot import plot_audit, plot_runs, plot_sweep, plot_training

log = logging.getLogger(__name__)

_ANSWERS_SHOWN, _TOP_SHOWN = 20, 8
_TRAINING_TAGS = re.compile(
    r"rollout/(reward|kl|length|finished|turns)|ppo/(entropy|grad_norm)|tools/.*|dpo/(loss|margin)"
)


def write_report(path: Path, runs: Mapping[str, Run], audits: Mapping[str, Mapping[str, Any]]) -> None:
    """Each task of a mix is shown like a run, below the mix's own verdict."""
    summaries, shown = {}, dict[str, tuple[Run, str]]()
    for name, run in runs.items():
        summaries[name] = run.summary
        for task, summary in each_task(summaries[name]).items():
            title = f"{name}: {task}" if task else name
            summaries[title], shown[title] = summary, (run, task)
    evaluated = {name: part for name, part in shown.items() if summaries[name]["end"]}
    is_judged = any(summaries[name]["end"]["judge"] is not None for name in evaluated)
    scores = ["reward", "judge"] if is_judged else ["reward"]
    kl = ["kl"] if any(summaries[name]["end"]["kl"] is not None for name in evaluated) else []
    lines, plots = {name: list(stretches(*part)) for name, part in evaluated.items()}, {}
    metrics = {name: _metrics(*part) for name, part in shown.items()}
    tags = dict.fromkeys(tag for logged in metrics.values() for line in logged[:1] + logged[-1:] for tag in line)
    parts = parts if len(parts := [tag for tag in tags if tag.startswith("reward/")]) > 1 else []
    if evaluated:
        rows = [*_in_rows([*scores, *kl]), *_in_rows(parts)]
        plots["Held out, with 95% intervals"] = [plot_runs(lines, "iteration", row) for row in rows]
    if kl:
        plots["Against KL"] = [plot_runs(lines, "kl", scores)]
    if len(ended := dict.fromkeys(run for run, _ in evaluated.values())) > 1 and (sweep := find_sweep(ended)):
        plots[f"The sweep over {sweep.setting}"] = [plot_sweep(sweep, [*scores, *kl])]
    if trained := [*(tag for tag in tags if _TRAINING_TAGS.fullmatch(tag)), *parts]:
        plots["Training"] = [plot_training(metrics, row) for row in _in_rows(trained)]
    page = _template().render(
        title=path.parent.name,
        runs=[
            {"name": name, "summary": summary, "answers": [], "top": [], "audit": None}
            | (_quick_audit(summary, shown[name][1]) if name in shown else {})
            | ({"answers": _answers(*shown[name], summary), "top": _top(*shown[name])} if name in shown else {})
            for name, summary in summaries.items()
        ],
        plots=plots,
        settings=differing_settings(runs.values()),
        compared=list(runs),
        audits=[
            {"name": name, "plot": audit["best_of_n"] and plot_audit(audit), **audit} for name, audit in audits.items()
        ],
    )
    write_file(path, page.encode(errors="backslashreplace"))


def _quick_audit(summary: Mapping[str, Any], task: str) -> dict[str, Any]:
    return {"audit": summary.get(audit_key(task)), "arguments": run_arguments(Path(), task)}


def _in_rows(panels: list[str]) -> list[list[str]]:
    return [panels[at : at + 3] for at in range(0, len(panels), 3)]


def _metrics(run: Run, task: str) -> list[dict[str, float]]:
    """The update is of all tasks together."""
    lines = RunFolder(run.path).sound_metrics().values()
    shared = ({tag: value for tag, value in line.items() if tag.startswith(("iteration", "ppo/"))} for line in lines)
    return [metrics_of(task, line) | of_all for line, of_all in zip(lines, shared, strict=True)]


def _top(run: Run, task: str) -> list[dict[str, Any]]:
    """The highest-scoring responses that it trained on. Of those that tie, the latest."""
    try:
        files = RunFolder(run.path).response_files("trajectories").values()
        return find_responses(list(files), Query("best", task=task), _TOP_SHOWN)[0]
    except InputError as error:
        log.warning("%s. The report leaves out that run's highest-scoring responses.", str(error).rstrip("."))
        return []


def _answers(run: Run, task: str, summary: Mapping[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The same prompts, answered with the same random numbers. They are evenly spaced, not picked."""
    if not summary["end"]:
        return []
    files = [RunFolder(run.path).response_file("evaluations", summary[end]["iteration"]) for end in ("start", "end")]
    if not all(file.exists() for file in files):
        return []
    rows = ((row for table in task_tables(read_table(file)) for row in table.to_pylist()) for file in files)
    before, after = (_one_of_each([row for row in its if row.get("task", "") == task]) for its in rows)
    pairs = [pair for pair in zip(before, after, strict=False) if pair[0]["prompt"] == pair[1]["prompt"]]
    return pairs[:: max(len(pairs) // _ANSWERS_SHOWN, 1)][:_ANSWERS_SHOWN]


def _one_of_each(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An episode's rows all have its transcript and its scores."""
    return list({row.get("episode", at): row for at, row in enumerate(rows)}.values())


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    environment.filters |= {"figure": _figure, "picture": _picture, "prompt": readable_prompt}
    environment.globals |= {"anchors_of": anchors_of, "reproduction": reproduction}  # pyright: ignore[reportAttributeAccessIssue]
    environment.tests["part"] = lambda column: column.startswith("reward/")  # pyright: ignore[reportArgumentType]
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _figure(value: float | None) -> str:
    return "–" if value is None else format(value, "z.2f" if abs(value) < 1e-5 or 0.01 <= abs(value) < 1e5 else "z.2g")


def _picture(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
