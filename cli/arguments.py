"""A command's `[FILE.yaml] [KEY=VALUE]...`, as arguments for the functions of `kleash.api`."""

import os
from typing import Any

from ..config.errors import InputError

_NOT_SETTINGS = {"config", "callbacks", "run", "over", "full"}  # the functions' own arguments


def file_and_overrides(arguments: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    if arguments and ("=" not in arguments[0] or os.path.lexists(arguments[0])):
        return arguments[0], overrides_of(arguments[1:])
    return None, overrides_of(arguments)


def overrides_of(arguments: list[str] | None) -> dict[str, Any]:
    from ..config.layers import parse_overrides

    overrides = parse_overrides(arguments or [])
    if reserved := sorted(overrides.keys() & _NOT_SETTINGS):
        raise InputError(f"Unknown setting {reserved[0]}. A settings file goes first, with no key.")
    return overrides


def sweep_arguments(arguments: list[str] | None) -> tuple[str | None, dict[str, list[Any]], dict[str, Any]]:
    """The file, the settings that have several values, and those that have one."""
    from ..config.layers import split_values

    config, _ = file_and_overrides(arguments)
    over = {}
    for key, _, text in (argument.partition("=") for argument in (arguments or [])[config is not None :]):
        values = [value.strip() for value in split_values(text)]
        if len(values) > 1 and not all(values):
            raise InputError(f"{key} has an empty value. Remove the comma, or write null.")
        over[key] = [overrides_of([f"{key}={value}"])[key] for value in values]
    fixed = {key: over.pop(key)[0] for key in list(over) if len(over[key]) == 1}
    return config, over, fixed
