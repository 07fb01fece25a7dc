"""A user's function as a setting: `file.py:name`, or in Python a callable."""

from typing import Any

IN_PYTHON = "<passed in Python>"
_FORMS = "write it as file.py:name, or in Python pass the function or the class itself"


def is_function(value: Any) -> bool:
    file, _, name = str(value).rpartition(":")
    return callable(value) or (file.endswith(".py") and name.isidentifier())


def checked_function(value: Any, *names: str) -> Any:
    """`names` are what the setting takes besides a function."""
    if value == IN_PYTHON:
        raise ValueError("this function was passed in Python, and must be passed again, as itself or as file.py:name")
    if not (is_function(value) or value in names):
        raise ValueError(f"it should be {', '.join(names)}, or file.py:name" if names else _FORMS)
    return value if callable(value) else str(value)


def stored_function(value: Any) -> Any:
    return IN_PYTHON if callable(value) else value
