"""Turn a YAML file, overrides and keyword arguments into one tree of plain values."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .algorithms import defaults_of
from .errors import NOT_TEXT, InputError, is_text, printable
from .scorers import SCORER_KINDS
from .train import PPOSettings, keys_unused_by
from .yaml_text import NULL, parse_yaml

log = logging.getLogger(__name__)

Tree = dict[str, Any]

_SOURCES = {("prompts",), ("data",), ("eval", "prompts"), ("eval", "data")}
_SCORERS = {("reward",), ("judge",)}
_CODE: dict[tuple[str, ...], str] = {("tools",): "function", ("environment",): "factory"}  # short forms' keys
# Setting one of these keys drops its rivals from the layers below.
_RIVALS = {
    **dict.fromkeys(_SOURCES, {"path": set(), "dataset": {"subset", "split"}, "rows": set()}),  # noqa: RUF024
    **dict.fromkeys(_SCORERS, SCORER_KINDS),
}
_SHORT_SCORERS = {"builtin": "exact[-_ ]?match|maths?", "url": "https?://.*", "function": r".*\.py(:\w*)?"}


def read_file(path: Path, typed: bool = False) -> Tree:
    """Values stay text, unless the file is one that kleash wrote, in which they are `typed`."""
    try:
        tree = parse_yaml(path.read_bytes(), str(path), typed)
    except UnicodeError:
        raise InputError(f"Can't open the settings file {printable(str(path))}: {NOT_TEXT}.") from None
    except OSError as error:
        hint = f" Did you mean {path / 'config.yaml'}?" if os.path.isfile(path / "config.yaml") else ""  # noqa: PTH113
        raise InputError(f"Can't read the settings file {path}: {error.strerror}.{hint}") from None
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} must hold settings as `key: value` lines.")
    return tree or {}


def parse_overrides(overrides: Sequence[str]) -> Tree:
    """Values stay text. Only null, [lists], {mappings} and "quoted text" are YAML."""
    parsed: Tree = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals and key.endswith((".yaml", ".yml")):
            raise InputError(f"{override!r} is in the wrong place: one settings file may come before the overrides.")
        if not key or not equals:
            raise InputError(f"{override!r} is not a setting. Write it as key=value, such as kl.beta=0.1.")
        is_yaml = text[:1] + text[-1:] in ("[]", "{}", '""') or NULL.match(text)
        parsed[key] = parse_yaml(text, override) if is_yaml and is_text(text) else text
    return parsed


def split_values(text: str) -> list[str]:
    """At the commas that are outside brackets and "quotes"."""
    values, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return values


def flattened(tree: Any, prefix: str = "") -> Tree:
    """Every value under its dotted key. The scorers of a list are numbered."""
    if prefix == "reward." and isinstance(tree, list):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {key: value for name, part in tree.items() for key, value in flattened(part, f"{prefix}{name}.").items()}


def overlay(tree: Tree, layer: Mapping[str, Any], base: Path) -> Tree:
    """Lay settings over `tree`. Keys may be dotted, and relative paths start at `base`."""
    if defaults_of(algorithm := layer.get("algorithm")):
        tree = _cleared_for(str(algorithm), tree, flattened(dict(layer)))
    return _merge(tree, layer, (), base)


def _cleared_for(algorithm: str, tree: Tree, given: Tree) -> Tree:
    """An algorithm that is laid over other settings replaces those that it chooses, and those that it can't use."""
    defaults, replaced = defaults_of(algorithm), []
    unused = keys_unused_by(given.get("ppo.advantage", defaults["ppo.advantage"]))
    defaults = defaults | {f"ppo.{key}": PPOSettings.model_fields[key].default for key in unused}
    tree = {name: dict(part) if isinstance(part, dict) else part for name, part in tree.items()}
    for dotted, default in defaults.items():
        section, key = dotted.split(".")
        if isinstance(tree.get(section), dict) and key in tree[section]:
            value = _as_text(tree[section].pop(key))
            if dotted not in given and value != _as_text(default):
                replaced.append(f"{dotted}={value} (now {_as_text(default)})")
    if replaced:
        log.warning(
            "algorithm=%s replaces %s. To keep a value, give it as an override too.", algorithm, ", ".join(replaced)
        )
    return tree


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, bool | None) else str(value).removesuffix(".0")


def _merge(old: Any, new: Any, at: tuple[str, ...], base: Path) -> Any:
    if len(at) > 8:
        raise InputError(f"Unknown setting {'.'.join(at)}.")
    _check_text(at, at)
    new = _spelled_out(new, at)
    if at in (("reward",), ("tools",), ("audit", "probes")) and isinstance(new, list | tuple):
        return [_merge(None, item, at, base) for item in new]
    if at[-1:] == ("rows",):
        return new
    if not isinstance(new, Mapping):
        _check_text(new, at)
        return _anchored(new, at, base)
    if at == ("reward",) and (isinstance(old, list) or any(str(key)[:1].isdecimal() for key in new)):
        return _merge_scorer_list(old if isinstance(old, list) else [old] if old else [], new, base)
    merged = _without_rivals(old if isinstance(old, dict) else {}, new, at)
    for dotted, value in new.items():
        key, dot, rest = str(dotted).partition(".")
        merged[key] = _merge(merged.get(key), {rest: value} if dot else value, (*at, key), base)
    return merged


def _check_text(value: Any, at: tuple[str, ...], depth: int = 0) -> None:
    if isinstance(value, str | Path) and not is_text(str(value)):
        raise InputError(f"Bad setting {printable('.'.join(at))}: {NOT_TEXT}.")
    if isinstance(value, list | tuple | dict) and depth < 16:  # a list may hold itself
        for part in value.items() if isinstance(value, dict) else value:
            _check_text(part, at, depth + 1)


def _merge_scorer_list(scorers: list[Any], new: Mapping[str, Any], base: Path) -> list[Any]:
    scorers = list(scorers)
    if not any(str(key)[:1].isdecimal() for key in new):
        if len(scorers) > 1:
            raise InputError(
                "reward is a list of scorers: say which one to change, as in reward.0.weight=2; "
                "or replace it, as in reward=[math]."
            )
        new = {"0": new}
    for dotted, value in new.items():
        index, dot, rest = str(dotted).partition(".")
        if not index.isdecimal() or int(index) > len(scorers):
            raise InputError(f"There is no reward.{index}: the list has {len(scorers)}, counted from 0.")
        place = slice(int(index), int(index) + 1)
        old = next(iter(scorers[place]), None)
        scorers[place] = [_merge(old, {rest: value} if dot else value, ("reward",), base)]
    return scorers


def _without_rivals(old: Tree, new: Mapping[str, Any], at: tuple[str, ...]) -> Tree:
    if at == ("ppo",) and "advantage" in new:  # a layer that drops the critic, drops its keys
        return {key: value for key, value in old.items() if key not in keys_unused_by(new["advantage"])}
    rivals = _RIVALS.get(at, {})
    chosen = [key for key in rivals if new.get(key) is not None]
    if not chosen or old.get(chosen[0]) is not None:
        return dict(old)
    dropped = {key for rival, keys in rivals.items() if old.get(rival) is not None for key in (rival, *keys)}
    return {key: value for key, value in old.items() if key not in dropped}


def _spelled_out(value: Any, at: tuple[str, ...]) -> Any:
    """Expand the short forms: a file or rows for a data source; a callable or a name for a scorer or other code."""
    if value is None or isinstance(value, Mapping):
        return value
    if at in _SOURCES:
        return {"path" if isinstance(value, str | os.PathLike) else "rows": value}
    if at in _CODE and not isinstance(value, list | tuple):
        return {_CODE[at]: value}
    if at in _SCORERS and callable(value):
        return {"function": value}
    if at in _SCORERS and isinstance(value, str | os.PathLike):
        kinds = (kind for kind, form in _SHORT_SCORERS.items() if re.fullmatch(form, os.fspath(value)))
        return {next(kinds, "model"): value}
    return value


def _anchored(value: Any, at: tuple[str, ...], base: Path) -> Any:
    if not isinstance(value, str | os.PathLike) or value == "":
        return value
    text = os.fspath(value)
    path = os.path.normpath(base / os.path.expanduser(text))  # noqa: PTH111
    if at[-1] in ("out", "path", "exploits") or (
        at[-1] in ("function", "factory", "loss", "advantage", "probes") and ".py:" in text
    ):
        return path
    if at[-1] in ("model", "against"):  # a folder if there is one, or if it can't be a name on the Hub
        is_hub_name = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text)
        return text if is_hub_name and not os.path.exists(path) else path  # noqa: PTH110
    return value
