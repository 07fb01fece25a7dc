"""How a task is named in stored documents and in messages. The one task of a run without `tasks` has the name ""."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .errors import InputError


def each_task(document: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Stored settings, a summary or its inputs, as each task would have them in a run of its own."""
    shared = {key: value for key, value in document.items() if key != "tasks"}
    return {name: shared | (part or {}) for name, part in (document.get("tasks") or {"": {}}).items()}


def about(task: str, text: str) -> str:
    return f"Task {task}: {text}" if task else text


@contextmanager
def naming(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (about(task, str(error)),)
        raise
