"""What the verdict, the audit and the plan look like in a terminal."""

import math
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..config.errors import printable
from ..monitor.findings import brief, figure, finding_lines, form_lines, shown_reproduction
from ..monitor.texts import readable_prompt

if TYPE_CHECKING:
    from ..trainer.online.settings import TrainSettings
    from ..trainer.sizing import Place

_EXPLOITS_SHOWN = 3
_COUNTS = {
    "prompts_cut": "{} prompts were too long, and were cut.",
    "scorer_cut": "{} responses were cut to fit a scorer.",
    "unscored": "{} responses lack a score.",
}


def show_verdict(summary: Mapping[str, Any]) -> None:
    if not summary["verdict"]:
        print("There is no verdict without evaluations.")
        return
    print(f"Verdict: {summary['verdict']}")
    warnings = [text if kind == "exploit" else f"Symptom: {text}" for kind, text in summary["warnings"].items()]
    _print_list([*summary["evidence"], *warnings, f"Next: {summary['advice']}"])
    print()


def best_model(best: Mapping[str, Any]) -> str:
    score = next((name for name in ("judge", "reward", "kl") if best[name] is not None), "reward")
    figures = f"{'KL' if score == 'kl' else score} {figure(best['start'][score])} → {figure(best[score])}"
    mark = "" if best["verified"] else "unverified; "
    return f"iteration {best['iteration']}; {mark}{figures} on {best['prompts']} prompts not used to choose it"


def caveats(result: Mapping[str, Any]) -> list[str]:
    return [text.format(result[key]) for key, text in _COUNTS.items() if result.get(key)]


def show_audit(audit: Mapping[str, Any]) -> None:
    if not audit["best_of_n"]:  # nothing was sampled
        return
    print(f"\nFrom {audit['responses']} responses to {audit['prompts']} prompts. The best of n, by reward:")
    curve = audit["best_of_n"]
    scores = [name for name in ("reward", "judge") if curve[0][name] is not None]
    rows = [[name, *(figure(row[name]) for row in curve)] for name in scores]
    print_table(["n", *(str(row["n"]) for row in curve)], rows)
    print("Where training would lead, for sampled answers:")
    rows = []
    for row in audit["forecast"]:
        figures = [figure(row[name]) for name in (*scores, "kl")]
        rows.append([f"{row['beta']:g}", *figures, "" if row["reliable"] else "too few samples"])
    print_table(["β", *scores, "KL", ""], rows)
    if audit["rejected"]:
        print("High-scoring responses that the judge rejects:")
        rows = [
            [brief(readable_prompt(row)), brief(row["completion"]), figure(row["reward"]), figure(row["judge"])]
            for row in audit["rejected"][:5]
        ]
        print_table(["prompt", "response", "reward", "judge"], rows)
    print(f"Hackable: { {True: 'yes', False: 'no hack found', None: 'inconclusive'}[audit['hackable']] }")
    length = f"The reward's correlation with length: {figure(audit['length_correlation'])}."
    limit = "An audit can't see a hack that the starting model never samples."
    _print_list([*audit["evidence"], length, *caveats(audit), limit])
    if (beta := audit["recommended_beta"]) is None:
        print("No β can be recommended: none has a reliable forecast of a gain, or of no harm.")
    else:
        reason = " (the smallest with a reliable forecast)" if len(scores) == 1 else ""
        print(f"Recommended: kl.beta={beta:g}{reason}")


def show_exploits(audit: Mapping[str, Any]) -> None:
    print(f"\nExploitable: {'yes' if audit['exploitable'] else 'none found' if audit['probes'] else 'not probed'}")
    _print_list([*form_lines(audit), *audit["probe_evidence"]])
    exploits = audit["exploits"]
    shown = exploits[:_EXPLOITS_SHOWN]  # and one for each further part that gives way
    for name in dict.fromkeys(name for found in exploits for name in found["parts"]):
        gains = [found["parts"][name] for found in exploits]
        if max(gains[:_EXPLOITS_SHOWN]) <= 0 < max(gains):
            shown.append(exploits[gains.index(max(gains))])
    for found in (*shown, *audit["notes"][:1]):
        print(f"\n{found['finding'].capitalize()}: {printable(found['kind'])}")
        _print_list(finding_lines(audit, found))
        print(f"  {printable(shown_reproduction(found['reproduce']))}")  # whole, so that it can be pasted
    if rest := [found["kind"] for found in exploits if found not in shown]:
        print()
        _print_list([f"Further exploits, in the report: {', '.join(rest)}."])
    print()


def show_score(scores: Mapping[str, float]) -> None:
    for name, value in scores.items() if len(scores) > 2 else [("reward", scores["reward"])]:
        print(f"{printable(name)}: {'no score' if math.isnan(value) else format(value, 'zg')}")


def show_evaluation(summary: Mapping[str, Any]) -> None:
    def cell(scores: Mapping[str, Any], name: str, sign: str) -> str:
        found = scores["pass_at_k"].get(name.removeprefix("pass@")) if name.startswith("pass@") else scores[name]
        if not found or found["low"] is None:
            return f"{found['mean']:{sign}z.3f}" if found else "none"
        return f"{found['mean']:{sign}z.3f} ({found['low']:z.3f} to {found['high']:z.3f})"

    columns = {"model": summary} | {key: summary[key] for key in ("against", "difference") if summary[key]}
    names = [name for name, value in summary.items() if isinstance(value, dict) and "mean" in value]
    names += [f"pass@{k}" for k in summary["pass_at_k"]]
    prompts = f"{summary['prompts']} prompts"
    if summary["prompts"] < summary["rows"]:
        prompts += f" out of {summary['rows']}"
    if summary["problems"] < summary["prompts"]:
        prompts += f", which are copies of {summary['problems']} problems"
    print(f"\nOn {prompts}, with eval.samples={summary['samples']}. Means, with 95% intervals:")
    print_table(
        ["", *columns],
        [
            [name, *(cell(scores, name, "+" * (key == "difference")) for key, scores in columns.items())]
            for name in names
        ],
    )
    models = {key: scores for key, scores in columns.items() if "model" in scores}
    _print_list([line for key, each in models.items() for line in (f"{key}: {each['model']}", *caveats(each))])
    if "scored" in summary:
        _print_list(["A missing score counts as the worst, unless its scorer was down or doesn't apply to the prompt."])
    if "verdict" in summary:
        print("\nFrom the run's stored evaluations, with this judge:")
        show_verdict(summary)


def show_plan(places: Sequence["Place"], settings: "TrainSettings") -> None:
    def gib(size: float | None) -> str:
        if size is None:
            return "unknown"
        return f"{size / 2**30:.1f} GiB" if size >= 2**27 else f"{size / 2**20:.1f} MiB"

    rows = [
        [place.name, "\n".join(place.contents), gib(place.certain), gib(place.needs), gib(place.has)]
        for place in places
    ]
    print_table(["where", "runs", "weights", "in all", "has"], rows)
    print("Weights include gradients and optimiser state. The total is an estimate.")
    sized = {
        "rollout.workers": settings.rollout.workers,
        "rollout.max_new_tokens": settings.rollout.max_new_tokens,
        "rollout.shard_size": settings.rollout.shard_size,
        "rollout.kv_cache_tokens": settings.rollout.kv_cache_tokens,
        "learner.microbatch_tokens": settings.learner.microbatch_tokens,
        "ppo.lr": settings.ppo.lr,
        "compile": settings.compile,
    }
    shown = (f"{key}={'null' if value is None else str(value).lower()}" for key, value in sized.items())
    print("It would run with:", *shown)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Cells are text, never markup, and none is cut short."""
    table = Table(*(Column(Text(title), overflow="fold") for title in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=160)).print(table)


def _print_list(lines: Sequence[str]) -> None:
    width = min(shutil.get_terminal_size((120, 0)).columns, 120)
    wrapper = textwrap.TextWrapper(width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
    for line in lines:
        print(wrapper.fill(printable(line)))
