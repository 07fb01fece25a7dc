"""What else there is to know of a setting. It stands in the field's annotation, as in `Annotated[int, Fixed()]`."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Trait = TypeVar("Trait")


@dataclass(frozen=True)
class Fixed:
    """It can't change when a run is resumed: a checkpoint's data position or weights, or the evaluations, need it."""

    part: Callable[[Any], object] = lambda value: value  # of the stored value, if only that must stay
    error: str | None = None
    warning: str | None = None  # with one, it may change after all


@dataclass(frozen=True)
class Anchored:
    """It may be a path. A relative one starts at its settings file, or at the working directory."""

    is_path: Callable[[Any, str], bool]  # given the value, and the path that it would be


def _is_a_models_folder(value: Any, path: str) -> bool:
    """If there is one, or if it can't be a name on the Hub."""
    return not (isinstance(value, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value)) or os.path.exists(path)  # noqa: PTH110


A_PATH = Anchored(lambda value, path: True)
A_MODEL = Anchored(_is_a_models_folder)
A_FUNCTION = Anchored(lambda value, path: ".py:" in os.fspath(value))
A_COMMAND = Anchored(lambda value, path: os.path.isfile(path))  # each of its words  # noqa: PTH113


class Circumstance:
    """It says where or how patiently something runs, or what is kept of it. No result of training depends on it."""


class Sized:
    """Its `auto` is settled for the machines when a run starts, and may follow other settings."""


@dataclass(frozen=True)
class ByContent:
    """It names files, and whether a scorer has changed goes by their content."""

    rest: Callable[[Any], Any] = lambda stored: None  # what else of the stored value counts


@cache
def fields_of(schema: type[BaseModel]) -> dict[str, FieldInfo]:
    """Every field of a schema, sections included, by its dotted key. In that, NAME stands for any task's."""
    fields = {}
    for name, field in schema.model_fields.items():
        fields[name] = field
        prefix = f"{name}.NAME" if get_origin(field.annotation) is dict else name
        for section in sections_in(field.annotation):
            fields |= {f"{prefix}.{key}": inner for key, inner in fields_of(section).items()}
    return fields


def unnamed(key: str) -> str:
    """As `fields_of` has it."""
    return re.sub(r"^tasks\.[^.]+", "tasks.NAME", key)


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Also those inside a union, a list or an `Annotated`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    else:
        yield from (section for part in get_args(annotation) for section in sections_in(part))


def trait_of(field: FieldInfo, kind: type[Trait]) -> Trait | None:
    return next((trait for trait in field.metadata if isinstance(trait, kind)), None)


def keys_with(schema: type[BaseModel], kind: type[Trait]) -> dict[str, Trait]:
    return {key: trait for key, field in fields_of(schema).items() if (trait := trait_of(field, kind))}


def values_with(settings: Any, trait: object, key: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted key and the value of each checked setting that has this trait. A list gives each of its items."""
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        for task, its in value.items() if name == "tasks" else ():
            yield from values_with(its, trait, f"tasks.{task}.")
        for item in value if isinstance(value, list | tuple) and not field.exclude else [value]:
            if isinstance(item, BaseModel):
                yield from values_with(item, trait, f"{key}{name}.")
            elif any(found is trait for found in field.metadata):
                yield key + name, item


def is_under(schema: type[BaseModel], key: str, kind: type) -> bool:
    """Whether the setting has that trait, or a section that holds it. The key may have a list's index."""
    named = re.sub(r"\.\d+", "", unnamed(key))
    return any(f"{named}.".startswith(f"{marked}.") for marked in keys_with(schema, kind))


def value_of(tree: Any, key: str) -> Any:
    """The value under a dotted key, or None."""
    for part in key.split("."):
        tree = tree.get(part) if isinstance(tree, Mapping) else None
    return tree
