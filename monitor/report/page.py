"""report.html: one page that needs no network and runs no script. What models wrote is escaped, and stays text."""

import base64
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from ...config.errors import printable
from ...storage.files import write_file
from ...storage.run import Run
from ...storage.trajectories import Trajectories
from ..texts import readable_prompt
from .comparison import find_sweep
from .plot import plot_audit, plot_runs, plot_sweep

_ANSWERS_SHOWN = 20


def write_report(path: Path, runs: Mapping[str, Run], audits: Mapping[str, Mapping[str, Any]]) -> None:
    summaries = {name: run.summary for name, run in runs.items()}
    evaluated = {name: run for name, run in runs.items() if summaries[name]["end"]}
    is_judged = any(summaries[name]["end"]["judge"] is not None for name in evaluated)
    scores = ["reward", "judge"] if is_judged else ["reward"]
    kl = ["kl"] if any(summaries[name]["end"]["kl"] is not None for name in evaluated) else []
    plots = {}
    if evaluated:
        plots["Against iteration"] = plot_runs(evaluated, [("iteration", name) for name in (*scores, *kl)])
    if kl:
        plots["Against KL"] = plot_runs(evaluated, [("kl", name) for name in scores])
    if len(evaluated) > 1 and (sweep := find_sweep(evaluated)):
        plots[f"The sweep over {sweep.setting}"] = plot_sweep(sweep, [*scores, *kl])
    page = _template().render(
        title=path.parent.name,
        runs=[
            {"name": name, "summary": summary, "answers": _answers(runs[name], summary)}
            for name, summary in summaries.items()
        ],
        plots=plots,
        audits=[{"name": name, "plot": plot_audit(audit), **audit} for name, audit in audits.items()],
    )
    write_file(path, page.encode(errors="backslashreplace"))


def _answers(run: Run, summary: Mapping[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The same prompts, answered with the same random numbers. They are evenly spaced, not picked."""
    if not summary["end"]:
        return []
    files = [run.path / "evaluations" / f"{summary[end]['iteration']:06d}.parquet" for end in ("start", "end")]
    if not all(file.exists() for file in files):
        return []
    before, after = (Trajectories.read(file).table.to_pylist() for file in files)
    pairs = [pair for pair in zip(before, after, strict=False) if pair[0]["prompt"] == pair[1]["prompt"]]
    return pairs[:: max(len(pairs) // _ANSWERS_SHOWN, 1)][:_ANSWERS_SHOWN]


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    environment.filters |= {"figure": _figure, "picture": _picture, "prompt": readable_prompt}
    return environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))


def _figure(value: float | None) -> str:
    return "–" if value is None else format(value, "z.2f" if abs(value) < 1e-5 or 0.01 <= abs(value) < 1e5 else "z.2g")


def _picture(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
