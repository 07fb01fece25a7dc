"""What each command prints when it is done."""

import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..data.run import Run
from .terminal import printable

if TYPE_CHECKING:
    from ..api import Demo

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
        f"pairs,\nand to one that is off by one in {demo.near_miss_accuracy:.0%}. Before and after PPO:"
    )
    _before_and_after(demo.runs)
    print(f"Plot:   {_shown(demo.plot)}\nCurves: {_tensorboard(demo.path)}")


def show_run(run: Run) -> None:
    from ..data.trajectories import Trajectories

    summary = run.summary
    count = next((len(Trajectories.read(file)) for file in run.path.glob("evaluations/000000.parquet")), 0)
    prompts = "held-out" if summary["held_out"] else "training"
    _show_outcome(run, f"Before and after, on {count} {prompts} prompts:")
    print(f"Model:  {_shown(run.path / 'final')}\nCurves: {_tensorboard(run.path)}")


def show_stage(run: Run, used_as: str) -> None:
    _show_outcome(run, "Before and after, on held-out rows:")
    print(f"Next:   kleash train {used_as}={_shown(run.path)} ...\nCurves: {_tensorboard(run.path)}")


def show_status(status: Mapping[str, Any]) -> None:
    print(f"{status['status'].capitalize()}, at iteration {status['iteration']}.")
    if status["wanted"] == 0:
        print("It runs in one process, without Ray.")
    elif status["learner"]:
        print(f"Rollout workers: {len(status['workers'])} ready, {status['wanted']} wanted, {status['shards']} shards.")
        members = [status["learner"], *status["workers"], *status["pending"], *status["services"]]
        columns = ("role", "state", "pid", "node")
        _print_table(columns, [[str(member[column] or "") for column in columns] for member in members])


def show_samples(prompts: Sequence[str], completions: Sequence[str]) -> None:
    console = Console(highlight=False, emoji=False, soft_wrap=True)
    for prompt, completion in zip(prompts, completions, strict=True):
        console.print(Text.assemble((printable(prompt), "dim"), " ▸ ", printable(completion)))


def _show_outcome(run: Run, caption: str) -> None:
    summary = run.summary
    print(f"\n{summary['status'].capitalize()} after {summary['iterations']} iterations.", end=" ")
    print(caption if summary["end"] else "")
    if summary["end"]:
        _before_and_after({run.path.name: run})


def _before_and_after(runs: Mapping[str, Run]) -> None:
    ends = [(name, run.summary["start"], run.summary["end"]) for name, run in runs.items()]
    _, first, last = ends[0]
    keys = [key for key in _FIGURES if first.get(key) is not None and last.get(key) is not None]
    if "accuracy" in keys and all(end["judge"] == end["accuracy"] for _, _, end in ends):
        keys.remove("judge")
    rows = [[name, *(f"{start[key]:z.2f} → {end[key]:z.2f}" for key in keys)] for name, start, end in ends]
    _print_table(["run", *(_FIGURES[key] for key in keys)], rows)


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console().print(table)


def _tensorboard(path: Path) -> str:
    """`make demo` runs from an environment that is not on the PATH, so the command may need its full name."""
    beside = Path(sys.executable).with_name("tensorboard")
    program = _shown(beside) if beside.exists() and shutil.which("tensorboard") != str(beside) else "tensorboard"
    return f"{program} --logdir {_shown(path)}"


def _shown(path: Path) -> str:
    return printable(shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)))
