"""A user's function as a setting: `file.py:name`, or in Python a callable."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, model_validator

from .sections import Section, Texts
from .traits import A_COMMAND, A_FUNCTION, ByContent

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


Function = Annotated[Any, AfterValidator(checked_function), PlainSerializer(stored_function), A_FUNCTION]
OptionalFunction = Annotated[
    Any, AfterValidator(lambda value: value and checked_function(value)), PlainSerializer(stored_function), A_FUNCTION
]


def _as_words(command: Any) -> Any:
    if command is not None and not (command and isinstance(command, list | tuple)):
        raise ValueError("write it as a list, such as [node, agent.js]")
    return command


Words = Annotated[tuple[str, ...] | None, BeforeValidator(_as_words), A_COMMAND]  # of a command


class CodeSettings(Section):
    """Of a section that names a `Function`."""

    files: Annotated[Texts, ByContent()] = ()  # other files that it opens, as globs relative to its file

    @model_validator(mode="after")
    def _has_a_folder_for_its_files(self) -> Self:
        if self.files and any(callable(value) for _, value in self):
            raise ValueError("files applies only to code given as file.py:name")
        return self
