"""Turn a YAML file, overrides and keyword arguments into one tree of plain values."""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_origin

from .algorithms import defaults_of
from .data_files import names_files
from .errors import NOT_TEXT, InputError, is_text, printable
from .json_values import SCALAR, Unquoted
from .sections import DataSource, Section
from .train import PPOSettings, epochs_for, keys_unused_by
from .traits import Anchored, fields_of, sections_in, trait_of, unnamed
from .yaml_text import NULL, parse_yaml

log = logging.getLogger(__name__)

Tree = dict[str, Any]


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
        plain = Unquoted(text) if SCALAR.match(text) else text
        parsed[key] = parse_yaml(text, f"The value of {key}") if is_yaml and is_text(text) else plain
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
    if isinstance(tree, list) and unnamed(prefix) in ("reward.", "tasks.NAME.reward."):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {key: value for name, part in tree.items() for key, value in flattened(part, f"{prefix}{name}.").items()}


def overlay(schema: type[Section], tree: Tree, layer: Mapping[str, Any], base: Path, was: str | None = None) -> Tree:
    """Lay settings over `tree`. Keys may be dotted, and relative paths start at `base`.

    If the layer `was` written in another folder, a file that is gone is looked for as if it had moved along.
    """
    if defaults_of(algorithm := layer.get("algorithm")):
        tree = _cleared_for(str(algorithm), tree, flattened(dict(layer)))
    return _Layer(schema, base, was).merged(tree, layer, ())


def _cleared_for(algorithm: str, tree: Tree, given: Tree) -> Tree:
    """An algorithm that is laid over other settings replaces those that it chooses, and those that it can't use."""
    defaults, replaced = defaults_of(algorithm), []
    advantage = given.get("ppo.advantage", defaults["ppo.advantage"])
    defaults = defaults | {f"ppo.{key}": PPOSettings.model_fields[key].default for key in keys_unused_by(advantage)}
    if isinstance(ppo := tree.get("ppo"), dict) and "advantage" in ppo:  # as in a run's file, which spells out `auto`
        old, new = epochs_for(ppo["advantage"]), epochs_for(advantage)
        defaults |= {"ppo.epochs": new} if _as_text(ppo.get("epochs")) == str(old) != str(new) else {}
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


class _Layer(NamedTuple):
    """`at` is a setting's key, in parts. The schema's field there says how its value is read."""

    schema: type[Section]
    base: Path
    was: str | None

    def merged(self, old: Any, new: Any, at: tuple[str, ...]) -> Any:
        if len(at) > 8 + 2 * (at[:1] == ("tasks",)):
            raise InputError(f"Unknown setting {'.'.join(at)}.")
        _check_text(at, at)
        field = fields_of(self.schema).get(unnamed(".".join(at)))
        if field and field.exclude:  # a whole dataset
            return new
        kind, anchored = field and field.annotation, field and trait_of(field, Anchored)
        sections = [section for section in sections_in(kind) if issubclass(section, Section)]
        if isinstance(new, list | tuple) and (anchored or (sections and get_origin(kind) in (list, tuple))):
            return [self.merged(None, item, at) for item in new]
        if any(issubclass(section, DataSource) for section in sections) and names_files(new, self.base):
            new = {"path": new}
        if new is not None and not isinstance(new, Mapping):
            new = next(filter(None, (section.from_short_form(new) for section in sections)), new)
        if not isinstance(new, Mapping):
            _check_text(new, at)
            return self._anchored(new, anchored) if anchored else new
        is_indexed = get_origin(kind) in (list, tuple) and _has_an_index(new)
        if is_indexed or (get_origin(kind) is list and isinstance(old, list)):
            return self._merged_list(old if isinstance(old, list) else [old] if old else [], new, at)
        merged = _without_rivals(old if isinstance(old, dict) else {}, new, sections)
        for dotted, value in new.items():
            key, dot, rest = str(dotted).partition(".")
            merged[key] = self.merged(merged.get(key), {rest: value} if dot else value, (*at, key))
        return merged

    def _merged_list(self, items: list[Any], new: Mapping[str, Any], at: tuple[str, ...]) -> list[Any]:
        items, key = list(items), ".".join(at)
        if not _has_an_index(new):
            if len(items) > 1:
                raise InputError(
                    f"{key} is a list of scorers: say which one to change, as in {key}.0.weight=2; "
                    f"or replace it, as in {key}=[math]."
                )
            new = {"0": new}
        for dotted, value in new.items():
            index, dot, rest = str(dotted).partition(".")
            if not index.isdecimal() or int(index) > len(items):
                raise InputError(f"There is no {key}.{index}: the list has {len(items)}, counted from 0.")
            place = slice(int(index), int(index) + 1)
            items[place] = [self.merged(next(iter(items[place]), None), {rest: value} if dot else value, at)]
        return items

    def _anchored(self, value: Any, trait: Anchored) -> Any:
        if not isinstance(value, str | os.PathLike) or value == "":
            return value
        path = os.path.normpath(self.base / os.path.expanduser(value))  # noqa: PTH111
        if not trait.is_path(value, path):
            return value
        places = [path, os.path.normpath(self.base / os.path.relpath(path, self.was))] if self.was else []
        return next((place for place in places if os.path.exists(re.sub(r"(?<=\.py):\w+$", "", place))), path)  # noqa: PTH110


def _has_an_index(layer: Mapping[str, Any]) -> bool:
    return any(str(key)[:1].isdecimal() for key in layer)


def _without_rivals(old: Tree, new: Mapping[str, Any], sections: Sequence[type[Section]]) -> Tree:
    if PPOSettings in sections and "advantage" in new:  # a layer that drops the critic, drops its keys
        return {key: value for key, value in old.items() if key not in keys_unused_by(new["advantage"])}
    rivals = {rival: keys for section in sections for rival, keys in section.rivals().items()}
    chosen = [key for key in rivals if new.get(key) is not None]
    if not chosen or old.get(chosen[0]) is not None:
        return dict(old)
    dropped = {key for rival, keys in rivals.items() if old.get(rival) is not None for key in (rival, *keys)}
    return {key: value for key, value in old.items() if key not in dropped}


def _check_text(value: Any, at: tuple[str, ...], depth: int = 0) -> None:
    if isinstance(value, str | Path) and not is_text(str(value)):
        raise InputError(f"Bad setting {printable('.'.join(at))}: {NOT_TEXT}.")
    if isinstance(value, list | tuple | dict) and depth < 16:  # a list may hold itself
        for part in value.items() if isinstance(value, dict) else value:
            _check_text(part, at, depth + 1)
