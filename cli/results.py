"""What each command prints when it is done."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from ..config.errors import printable
from ..config.tasks import each_task
from ..storage.run import Run
from .findings import best_model, caveats, print_table, show_evaluation, show_verdict

if TYPE_CHECKING:
    from ..api import Demo, Sweep

_FIGURES = {
    "reward": "reward",
    "kl": "KL",
    "judge": "judge",
    "accuracy": "accuracy",
    "loss": "loss",
    "exact_match": "exact match",
    "pairwise_accuracy": "pairwise accuracy",
}


def show_demo(demo: "Demo") -> None:
    print(
        f"\nThe reward model prefers the right sum to a random one in {demo.random_pair_accuracy:.0%} of held-out "
        f"pairs,\nand to one that is off by one in {demo.near_miss_accuracy:.0%}. Before and after training:"
    )
    _before_and_after(demo.runs)
    show_files(Plot=demo.plot, Report=demo.report)
    _show_curves(demo.path)


def show_agent_demo(run: Run) -> None:
    show_run(run)
    first, last = (run.metrics[at]["tools/calculator/calls"] for at in (0, -1))
    print(f"Calls of the calculator in an episode: {first:.2f} → {last:.2f}")
    print(f'Try it: kleash sample {_shown(run.path)} "37*52"')


def show_sweep(sweep: "Sweep") -> None:
    if evaluated := {name: run for name, run in sweep.runs.items() if run.summary["end"]}:
        _before_and_after(evaluated)
    show_files(Report=sweep.report)
    _show_curves(sweep.path)


def show_evaluations(summary: Mapping[str, Any]) -> None:
    for task, figures in summary.get("tasks", {"": summary}).items():
        print(f"\nTask {task}" * bool(task), end="")
        show_evaluation(figures)
    if "tasks" in summary and "verdict" in summary:
        print("For the whole run:")
        show_verdict(summary)


def show_files(**files: Path) -> None:
    """Those that exist."""
    for label, path in files.items():
        if path.exists():
            print(f"{label + ':':8}{_shown(path)}")


def show_run(run: Run) -> None:
    from ..storage.trajectories import Trajectories

    if "verdict" not in (summary := run.summary):
        return _show_stage(run)
    count = next((len(Trajectories.read(file)) for file in run.path.glob("evaluations/000000.parquet")), 0)
    prompts = "held-out" if summary["held_out"] else "training"
    _show_outcome(run, f"Before and after, on {count} {prompts} prompts:")
    for caveat in caveats(summary):
        print(f"In the evaluation, {caveat}")
    show_verdict(summary)
    show_files(Model=run.path / "final" if (run.path / "final").exists() else run.path)
    if (run.path / "best").exists():
        print(f"Best:   {_shown(run.path / 'best')} ({best_model(summary['best'])})")
    show_files(Report=run.path / "report.html")
    _show_curves(run.path)


def _show_stage(run: Run) -> None:
    used_as = "reward.model" if run.summary["command"] == "reward" else "model"
    _show_outcome(run, "Before and after, on held-out rows:")
    print(f"Next:   kleash train {used_as}={_shown(run.path)} ...")
    _show_curves(run.path)


def show_status(status: Mapping[str, Any]) -> None:
    print(f"{status['status'].capitalize()}, at iteration {status['iteration']}.")
    if status["wanted"]:
        print(f"Rollout workers: {len(status['workers'])} ready, {status['wanted']} wanted, {status['shards']} shards.")
    elif status["wanted"] == 0 and not status["learners"]:
        print("It runs in one process, without Ray.")
    if status["learners"]:
        members = [*status["learners"], *status["workers"], *status["pending"], *status["services"]]
        columns = ("role", "state", "pid", "node")
        print_table(columns, [[str(member[column] or "") for column in columns] for member in members])


def show_samples(prompts: Sequence[str], completions: Sequence[str]) -> None:
    console = Console(highlight=False, emoji=False, soft_wrap=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        console.print(Text.assemble((printable(prompt), "dim"), " ▸ " * bool(prompt), printable(completion)))


def _show_outcome(run: Run, caption: str) -> None:
    summary = run.summary
    done = summary["iterations"]
    print(f"\n{summary['status'].capitalize()} after {done} iteration{'s' * (done != 1)}.", end=" ")
    print(caption if summary["end"] else "")
    if summary["end"]:
        _before_and_after({run.path.name: run})


def _before_and_after(runs: Mapping[str, Run]) -> None:
    summaries = {
        f"{name}: {task}" if task else name: its
        for name, run in runs.items()
        for task, its in each_task(run.summary).items()
    }
    ends = [summary[end] for summary in summaries.values() for end in ("start", "end")]
    shared = (key for key in _FIGURES if len(runs) == 1 or all(key in end for end in ends))
    keys = [key for key in shared if any(end.get(key) is not None for end in ends)]
    if "accuracy" in keys and all(end["judge"] == end["accuracy"] for end in ends):
        keys.remove("judge")
    verdicts = ["verdict"] if len(summaries) > 1 else []
    rows = [
        [name, *(_change(summary, key) for key in keys), *(summary[key] or "" for key in verdicts)]
        for name, summary in summaries.items()
    ]
    print_table(["run", *(_FIGURES[key] for key in keys), *verdicts], rows)


def _change(summary: Mapping[str, Any], key: str) -> str:
    start, end = summary["start"].get(key), summary["end"].get(key)
    return "" if start is None or end is None else f"{start:z.2f} → {end:z.2f}"


def _show_curves(path: Path) -> None:
    """`make demo` runs from an environment that is not on the PATH, so the command may need its full name."""
    beside = Path(sys.executable).with_name("tensorboard")
    program = _shown(beside) if beside.exists() and shutil.which("tensorboard") != str(beside) else "tensorboard"
    if any(path.glob("tensorboard")) or any(path.glob("*/tensorboard")):
        print(f"Curves: {program} --logdir {_shown(path)}")


def _shown(path: Path) -> str:
    return printable(shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)))
