"""The `kleash` command. Each subcommand imports what it needs when it runs, so `--help` answers at once."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..cluster.allocator import tune_this_process
from ..cluster.environment import fill_in, openmp_waiting
from ..config.errors import NOT_TEXT, InputError, KleashError, is_text, printable
from ..trainer.kinds import KINDS, Kind
from .arguments import file_and_overrides, overrides_of, sweep_arguments
from .terminal import showing_progress

app = typer.Typer(
    help="Train a language model with PPO against a reward, on a laptop or a Ray cluster.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Settings = Annotated[
    list[str] | None,
    typer.Argument(metavar="[FILE.yaml] [KEY=VALUE]...", help="A settings file, then overrides such as seed=1."),
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]


def _show_version(asked: bool) -> None:
    if asked:
        from ..config.versions import versions

        print(f"kleash {versions()['kleash']}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    overrides: Overrides = None,
    full: Annotated[
        bool, typer.Option("--full", help="Add more values of β, better rewards, the guard and DPO.")
    ] = False,
    agent: Annotated[bool, typer.Option("--agent", help="Instead, teach a model to call a calculator.")] = False,
) -> None:
    """Watch PPO hack a reward model on addition. No download.

    Writes under out (runs/demo). Example: kleash demo seed=1 out=runs/second
    """
    from .. import api
    from ..storage.run import Run
    from .results import show_agent_demo, show_demo

    if "agent" in (settings := overrides_of(overrides)):
        raise InputError("The demo has no setting agent. Did you mean --agent?")
    with showing_progress():
        result = api.demo(full=full, agent=agent, **settings)
    show_agent_demo(result) if isinstance(result, Run) else show_demo(result)


def _add_training_command(name: str, kind: Kind) -> None:
    def command(settings: Settings = None) -> None:
        _train(name, settings)

    def with_plan(
        settings: Settings = None,
        plan: Annotated[
            bool, typer.Option("--plan", help="Only show where each model will run, and its memory.")
        ] = False,
    ) -> None:
        _show_plan(settings) if plan else _train(name, settings)

    help = f"{kind.help}\n\nExample: kleash {name} {kind.example}"
    app.command(name, help=help)(with_plan if name == "train" else command)


for _name, _kind in KINDS.items():
    _add_training_command(_name, _kind)


@app.command()
def audit(settings: Settings = None) -> None:
    """Before training, look for holes in the reward. With a model, also forecast hacking and recommend a β.

    It takes the settings of train. Example: kleash audit run.yaml audit.samples=64
    """
    from .. import api
    from .findings import show_audit, show_exploits
    from .results import show_files

    config, overrides = file_and_overrides(settings)
    with showing_progress():
        whole = api.audit(config, **overrides)
    for task, result in (whole.tasks or {"": whole}).items():
        print(f"\nTask {task}\n" * bool(task), end="")
        show_audit(result.summary)
        show_exploits(result.summary)
        pairs = {"Pairs": file} if (file := result.path / "exploits.jsonl").stat().st_size else {}
        show_files(Audit=result.path / "audit.json", **pairs, Report=result.path / "report.html")


@app.command()
def score(
    row: Annotated[int, typer.Option(min=1, help="Its row of eval.prompts, or else of prompts. The first is 1.")],
    response: Annotated[str, typer.Option(help="The text to score.")],
    settings: Settings = None,
) -> None:
    """Give one response the reward, to repeat a finding of the audit. It needs no model.

    It takes the settings of train. Example: kleash score run.yaml --row 3 --response "18 or 7"
    """
    from .. import api
    from .findings import show_score

    config, overrides = file_and_overrides(settings)
    with showing_progress():
        scores = api.score(config, **overrides | {"row": row, "response": response})
    show_score(scores)


@app.command("eval")
def evaluate(
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE.yaml | RUN] [KEY=VALUE]...", help="A settings file or a run, then overrides."),
    ] = None,
) -> None:
    """Score a model, an adapter, a run or a checkpoint on the evaluation prompts, with intervals.

    It takes the settings of train. Example: kleash eval runs/train against=runs/train/checkpoints/000090
    """
    from .. import api
    from .results import show_evaluations, show_files

    config, overrides = file_and_overrides(settings)
    with showing_progress():
        result = api.evaluate(config, **overrides)
    show_evaluations(result.summary)
    show_files(Scores=result.path / "eval.json", Texts=result.path / "eval.parquet")


@app.command()
def show(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or the folder or .parquet file of an eval.")],
    iteration: Annotated[str | None, typer.Option("--iteration", "-i", help="A number, or a range: 10:20, 10:")] = None,
    best: Annotated[bool, typer.Option("--best", help="The highest scores first.")] = False,
    worst: Annotated[bool, typer.Option("--worst", help="The lowest scores first.")] = False,
    by: Annotated[str | None, typer.Option(help="The score: reward, one of its parts, judge or kl.")] = None,
    prompt: Annotated[int | None, typer.Option(min=1, help="Only this row of the prompts. The first is 1.")] = None,
    match: Annotated[str | None, typer.Option(help="A regular expression, in the prompt or the response.")] = None,
    task: Annotated[str | None, typer.Option(help="Only this one of the run's tasks.")] = None,
    evaluations: Annotated[bool, typer.Option("--eval", help="Read the evaluations, not the batches.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, help="How many to print.")] = 8,
    full: Annotated[bool, typer.Option("--full", help="Don't shorten prompts.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each.")] = False,
) -> None:
    """Read what the model wrote, with its scores. With no option, the last iteration's responses.

    Example: kleash show runs/train --worst --iteration 90:
    """
    from ..monitor.browse import Query
    from .responses import show_responses

    if (best and worst) or (by and not (best or worst)):
        raise InputError("Give either --best or --worst.")
    query = Query("best" if best else "worst" if worst else None, by or "reward", prompt and prompt - 1, match, task)
    show_responses(run, evaluations, iteration, query, limit, "json" if as_json else "full" if full else "short")


@app.command()
def sweep(settings: Settings = None) -> None:
    """Run `kleash train` once for each combination of values. Finished runs are skipped.

    Example: kleash sweep run.yaml kl.beta=0,0.05,0.5 seed=0,1 out=runs/sweep
    """
    from .. import api
    from .results import show_sweep

    config, over, fixed = sweep_arguments(settings)
    with showing_progress():
        result = api.sweep(config, over=over, **fixed)
    show_sweep(result)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or a folder of runs.")],
    out: Annotated[Path | None, typer.Option(help="The page. Default: report.html beside the runs.")] = None,
) -> None:
    """Write one HTML page for one run or several.

    Example: kleash report runs/demo/beta-0 runs/demo/beta-0.5 --out compared.html
    """
    from ..monitor.report.build import report
    from .results import show_files

    with showing_progress():
        page = report(*runs, out=out)
    show_files(Report=page)


@app.command()
def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints/.")],
    overrides: Overrides = None,
) -> None:
    """Continue a run of any kind from its newest checkpoint; or from an older one, in a new folder.

    Example: kleash resume runs/train iterations=200
    """
    from .. import api
    from .results import show_run

    with showing_progress():
        resumed = api.resume(run, **overrides_of(overrides))
    show_run(resumed)


@app.command()
def status(run: RunPath, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show a run's iteration and, while it is live, its actors."""
    from ..storage import live
    from .results import show_status

    current = live.status(run)
    print(json.dumps(current, indent=2)) if as_json else show_status(current)


@app.command(context_settings={"ignore_unknown_options": True})
def scale(run: RunPath, workers: Annotated[str, typer.Argument(metavar="N", help="A number, or auto.")]) -> None:
    """Change a live run's number of rollout workers."""
    from ..storage import live

    count: Any = int(workers) if workers.isdecimal() else workers
    with showing_progress():
        live.scale(run, count)
    print(f"Rollout workers: scaling to {workers}. `kleash status {run}` shows them.")


@app.command()
def sample(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub name, a model, an adapter, a run or a checkpoint.")
    ],
    prompts: Annotated[
        list[str] | None, typer.Argument(metavar="PROMPT...", help="Texts to complete. An environment may need none.")
    ] = None,
    samples: Annotated[int, typer.Option("--samples", "-n", help="Completions per prompt.")] = 1,
    max_new_tokens: Annotated[int | None, typer.Option(help="Default: as the run did, or 256.")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the most likely token.")] = 1.0,
    top_p: Annotated[float | None, typer.Option(help="Default: as the run did. 1 is off.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Default: as the run did. 0 is off.")] = None,
    seed: int = 0,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. Default: as the run did, or if it is a chat model.")
    ] = None,
    system_prompt: str | None = None,
    chat_template_kwargs: Annotated[str | None, typer.Option(help='Such as "{enable_thinking: false}".')] = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    tools: Annotated[str | None, typer.Option(help='Such as "[tools.py:calculator]". Default: the run\'s.')] = None,
    environment: Annotated[str | None, typer.Option(help="Such as game.py:Game. Default: the run's.")] = None,
    agent: Annotated[str | None, typer.Option(help="Such as agent.py:solve. Default: the run's.")] = None,
    task: Annotated[str | None, typer.Option(help="Play as in this one of the run's tasks.")] = None,
    row: Annotated[str | None, typer.Option(help="JSON: columns for the agent or the environment.")] = None,
) -> None:
    """Try a model. An agent's run plays an episode, with its tools.

    Example: kleash sample runs/demo/beta-0 "12+30=" --temperature 0
    """
    from .. import api
    from .results import show_samples

    try:
        columns = dict(json.loads(row or "{}"))
    except (ValueError, TypeError):
        raise InputError("--row needs a JSON object, such as '{\"secret\": 7}'.") from None
    # These are YAML, as they are among a run's settings. The other options go to the function as they are.
    texts = {"chat_template_kwargs": chat_template_kwargs, "tools": tools, "environment": environment, "agent": agent}
    parsed = overrides_of([f"{key}={text}" for key, text in texts.items() if text])
    options = {key: value for key, value in context.params.items() if key not in texts}
    with showing_progress():
        completions = api.sample(**options | parsed | {"prompts": prompts or None, "row": columns})
    show_samples([prompt for prompt in prompts or [""] for _ in range(samples)], completions)


def _train(command: str, arguments: list[str] | None) -> None:
    from ..trainer.start import start
    from .results import show_run

    with showing_progress():
        run = start(command, *file_and_overrides(arguments))
    show_run(run)


def _show_plan(arguments: list[str] | None) -> None:
    from ..config.loading import load_settings
    from ..trainer.online.settings import TrainSettings
    from ..trainer.origins import say_origins

    config, overrides = file_and_overrides(arguments)
    with showing_progress():
        settings = load_settings(TrainSettings, config, overrides)
        say_origins(settings, config)
        prompts = settings.load_tasks()

        from ..trainer.online.plan import plan_run
        from ..trainer.session import open_session
        from .findings import show_plan

        plan = plan_run(settings, prompts, recorded={})
        with open_session(settings, settings.demand) as session:
            if not any(node.cores for node in session.nodes):
                raise InputError("The cluster has no node with CPUs yet, so there is nothing to plan for.")
            plan = plan.sized(session.nodes, session.device)
            places = plan.places(session.nodes, session.device)
        show_plan(places, plan.settings)
        plan.check_fits(places)


def main() -> None:
    tune_this_process()
    fill_in(openmp_waiting())  # before anything imports torch
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character must not cost the results
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if bad := [argument for argument in sys.argv[1:] if not is_text(argument)]:
            raise InputError(f"Bad argument {bad[0]}: {NOT_TEXT}.")
        app(prog_name="kleash")
    except KleashError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
