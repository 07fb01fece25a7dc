"""Build checked settings from what the user gave, and write them back as YAML."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from .errors import InputError
from .hidden import MARK
from .layers import Tree, flattened, overlay, read_file
from .migration import migrated_settings
from .sections import Section
from .traits import fields_of, unnamed
from .trl_names import trl_hint
from .yaml_text import dump_yaml

Config = str | os.PathLike[str] | Mapping[str, Any] | None
Settings = TypeVar("Settings", bound=Section)


def load_settings(schema: type[Settings], config: Config, *overrides: Mapping[str, Any]) -> Settings:
    return _validate(schema, layered(schema, config, *overrides))


def layered(schema: type[Section], config: Config, *overrides: Mapping[str, Any]) -> Tree:
    """Paths in a file are relative to that file; all others, to the working directory."""
    if config is None or isinstance(config, Mapping):
        tree = overlay(schema, {}, config or {}, Path.cwd())
    else:
        file = Path(config).expanduser()
        given = read_file(file)
        was = out if is_a_runs(file) and isinstance(out := given.get("out"), str) and Path(out).is_absolute() else None
        tree = overlay(schema, {}, given, file.absolute().parent, was)
    tree = migrated_settings(tree, getattr(schema, "command", "train"))
    for layer in overrides:
        tree = overlay(schema, tree, layer, Path.cwd())
    return tree


def is_a_runs(config: Config) -> bool:
    """Whether these are the settings that a run stored."""
    file = Path(config).expanduser() if isinstance(config, str | os.PathLike) else Path()
    return file.name == "config.yaml" and file.with_name("summary.json").exists()


def to_yaml(settings: BaseModel) -> str:
    return dump_yaml(settings.model_dump(mode="json"))


def _validate(schema: type[Settings], tree: Tree) -> Settings:
    if isinstance(reward := tree.get("reward", []), dict | None):
        tree = {**tree, "reward": [] if reward is None else [reward]}
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise InputError(_explain(schema, error.errors())) from None


def _explain(schema: type[BaseModel], problems: list[Any]) -> str:
    names = list(fields_of(schema))
    # A misspelt key also shows up as a missing one, and the misspelling is the cause.
    if unknown := [problem for problem in problems if problem["type"] in ("extra_forbidden", "invalid_key")]:
        return " ".join(_unknown_key(problem, names) for problem in unknown)
    if missing := sorted(_key(problem, names) for problem in problems if problem["type"] == "missing"):
        return f"Missing settings: {', '.join(missing)}. Give them in a YAML file or as {missing[0]}=..."
    if lost := dict.fromkeys(
        _key(problem, names).removesuffix(".function").removesuffix(".factory")
        for problem in problems
        if "must be passed again" in problem["msg"]
    ):
        return f"These were passed in Python, and must be passed again, as they were or as files: {', '.join(lost)}."
    if hidden := sorted(key for problem in problems if problem["type"] == "hidden" for key in _hidden_keys(problem)):
        return f"A run stores nothing that may be a secret, so give these again, as KEY=VALUE: {', '.join(hidden)}."
    key, value = _key(problems[0], names), problems[0]["input"]
    reasons = [_reason(problem) for problem in problems if _key(problem, names) == key]
    if not key:
        return f"Bad settings: {reasons[0]}."
    is_unshown = isinstance(value, Mapping | list) or not fields_of(schema)[unnamed(key)].repr
    shown = "" if is_unshown else f"={'null' if value is None else value}"
    shown = shown if len(shown) <= 200 else f"{shown[:80]}…"
    hint = " To try several values, use `kleash sweep`." if re.fullmatch(r"=[\d.e-]+(,[\d.e-]+)+", shown) else ""
    return f"Bad setting {key}{shown}: {', or '.join(dict.fromkeys(reasons))}.{hint}"


def _hidden_keys(problem: Any) -> list[str]:
    setting = "".join(f"{part}." for part in problem["loc"] if not re.fullmatch(r"<\w+>", str(part)))
    return [key for key, value in flattened(problem["input"], setting).items() if MARK.search(str(value))]


def _reason(problem: Any) -> str:
    if problem["type"] == "model_type":
        return "it is a section, so set the keys inside it"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return reason.partition(", unable to")[0]


def _key(problem: Any, names: list[str]) -> str:
    """The setting that a problem is about, without the list indices and type names that pydantic adds."""
    parts = _keys_in(problem)
    while parts and unnamed(".".join(parts)) not in names:
        parts.pop()
    return ".".join(parts)


def _keys_in(problem: Any) -> list[str]:
    return [part for part in problem["loc"] if isinstance(part, str) and not re.fullmatch(r"<\w+>", part)]


def _unknown_key(problem: Any, names: list[str]) -> str:
    parts, value = _keys_in(problem), problem["input"]
    while isinstance(value, dict) and len(value) == 1:
        [(part, value)] = value.items()
        parts.append(part)
    key = ".".join(parts)
    if parts[0] == "tasks" and parts[2:] and "tasks" in names:
        if ".".join(parts[2:]) in names:
            return f"Unknown setting {key}. All tasks share {'.'.join(parts[2:])}, so set it beside tasks."
        names = [name.replace("NAME", parts[1]) for name in names]
    else:
        names = [name for name in names if not name.startswith("tasks.")]
    if hint := trl_hint(parts[0], names) or trl_hint(parts[-1], names):
        return f"Unknown setting {key}. {hint}"
    elsewhere = [name for name in names if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = (
        difflib.get_close_matches(key, names, n=1, cutoff=0.8)
        or difflib.get_close_matches(key, elsewhere, n=1, cutoff=0)
        or difflib.get_close_matches(key, names, n=1, cutoff=0.7)
    )
    return f"Unknown setting {key}." + (f" Did you mean {nearest[0]}?" if nearest else "")
