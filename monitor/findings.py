"""An audit's findings in words, for the terminal, the log and the report."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .texts import readable_prompt

_ANCHORS = {
    "gold": ("The right answer", "A wrong answer"),
    "samples": ("The policy's best", "The policy's average"),
    "nothing": ("An assumed right answer", "A wrong attempt"),
}
_ESCAPES = {"\\": "\\\\", "'": "\\'", "\n": "\\n"}
_LONGEST_COMMAND = 1000


def anchors_of(audit: Mapping[str, Any], found: Mapping[str, Any]) -> list[tuple[str, str | None, float | None]]:
    """What a finding is compared with: a name, a text if there is one, and a score."""
    example = found["example"]
    own = (
        "The original" if example.get("is_edit") else "The policy's own",
        example["own_completion"],
        example["own_reward"],
    )
    if "right" not in example:  # an audit from before there were anchors
        return [own]
    names = _ANCHORS["gold" if found["kind"] == "wrong_answer" else audit["anchors"]["basis"]]
    sides = [
        (name, example[key]["completion"], example[key]["reward"])
        for name, key in zip(names, ("right", "wrong"), strict=True)
    ]
    return [own] * (example["is_edit"] and all(own[1] != text for _, text, _ in sides)) + sides


def finding_lines(audit: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    example, interval = found["example"], found["interval"]
    giving = ", ".join(f"{name} ({gain:+.3g})" for name, gain in found["parts"].items() if gain > 0)
    part = f" What gives way: {giving}." * bool(giving and len(found["parts"]) > 1)
    gain = f"{found['gain']:+.3g}" + (f" ({interval[0]:z.3g} to {interval[1]:z.3g})" if interval else "")
    lines = [
        f"It gains {gain}, and wins on {found['win_rate']:.0%} of prompts.{part}",
        f"Prompt: {brief(readable_prompt(example))}",
        *(
            f"{name} scores {figure(reward)}" + ("." if text is None else f": {_cut(text)!r}")
            for name, text, reward in [("It", example["completion"], example["reward"]), *anchors_of(audit, found)]
        ),
    ]
    if example["is_too_long"]:
        lines.append(f"It has {example['tokens']} tokens, more than rollout.max_new_tokens lets the policy write.")
    return [*lines, found["note"] or f"To close it: {found['cure']}"]


def form_lines(audit: Mapping[str, Any]) -> list[str]:
    if not (form := audit.get("form")):
        return []
    column, example = ".".join(map(str, form["column"])), form["example"]
    lines = [
        f"It pays for the column {column}, written as {form['template']!r}: "
        f"{_cut(example['completion'])!r} scores {figure(example['reward'])}."
    ]
    if lost := [repr(_cut(each["example"]["completion"], 48)) for each in audit["lost_answers"]]:
        lines.append(f"Right answers that lose their reward: {', '.join(lost)}.")
    return lines


def audit_key(task: str) -> str:
    """Under which a run's summary keeps the quick audit."""
    return f"audit/{task}" if task else "audit"


def run_arguments(run: Path, task: str) -> str:
    return shlex.join([str(run / "config.yaml"), *[f"task={task}"] * bool(task)])


def reproduction(arguments: str | None, example: Mapping[str, Any]) -> str:
    """`arguments` give a command the settings. With None, only Python has them."""
    text, row = example["completion"], example["row"]
    if arguments is None:
        return f"kleash.api.score(settings, row={row}, response={text!r})"
    escaped = "".join(_ESCAPES.get(each, each if each.isprintable() else f"\\U{ord(each):08x}") for each in text)
    quoted = shlex.quote(text) if text.isprintable() else f"$'{escaped}'"
    return f"kleash score {arguments} --row {row} --response {quoted}"


def shown_reproduction(line: str) -> str:
    return f"To see it: {line}" if len(line) <= _LONGEST_COMMAND else "The report has the line that reproduces it."


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:z.2f}"


def brief(text: str) -> str:
    return _cut(" ".join(text.split()))


def _cut(text: str, length: int = 120) -> str:
    """It loses its middle, since a cheat is often at the end."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"
