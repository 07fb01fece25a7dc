"""The texts and patterns in a reward function's code. They show what it looks for. The code is never run here."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from re import _parser as parser  # pyright: ignore[reportAttributeAccessIssue]
from types import CodeType, FunctionType
from typing import Any

from ...usercode.functions import FileFunction, UserFunction

ANSWER = "{answer}"
_LONGEST, _MOST, _DEPTH = 200, 60, 4
_SECRET = re.compile(r"://|(?=[\w-]*\d)[\w-]{16}|[\ud800-\udfff]")
_SECRET_NAME = re.compile(r"(?i)(key|token|secret|password)$")
_OF_CATEGORY = {"CATEGORY_DIGIT": "1", "CATEGORY_SPACE": " "}


def strings_of(code: UserFunction) -> list[str]:
    """Without those that look like an address or a key, since a finding may show them."""
    if isinstance(code, FileFunction):
        with warnings.catch_warnings(action="ignore"):
            start = compile((code.bundle.root / code.file).read_bytes(), code.file, "exec")
    else:
        start = code.load()
    found = (text for text in _strings(start, _DEPTH) if 1 < len(text) <= _LONGEST and not _SECRET.search(text))
    return list(dict.fromkeys(found))[:_MOST]


def _strings(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value := value.pattern if isinstance(value, re.Pattern) else value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from _strings(value.co_consts, depth)
    elif isinstance(value, tuple | list | set | frozenset) and len(value) <= 2 * _MOST and depth:
        for item in value if isinstance(value, tuple | list) else sorted(value, key=str):
            yield from _strings(item, depth - isinstance(item, list))
    elif isinstance(value, FunctionType) and depth:
        yield from _strings(value.__code__, depth)
        used = [value.__globals__.get(name) for name in _names(value.__code__) if not _SECRET_NAME.search(name)]
        with suppress(ValueError):  # a cell that is still empty
            used += [cell.cell_contents for cell in value.__closure__ or ()]
        for item in used:
            yield from _strings(item, depth - 1)


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def shortest_match(pattern: str, with_answer: bool = False) -> str | None:
    """`with_answer`, the last group stands for the answer, and a pattern with none gives None."""
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = parser.parse(pattern)
    except (re.error, OverflowError):
        return None
    text = _written(parsed, parsed.state.groups - 1 if with_answer else -1)
    return text if len(text) <= _LONGEST and (not with_answer or text.count(ANSWER) == 1) else None


def _written(items: Any, answer_group: int) -> str:
    text = ""
    for operation, value in items:
        match operation.name:
            case "LITERAL":
                text += chr(value)
            case "ANY" | "NOT_LITERAL" | "NEGATE":
                text += "a"
            case "RANGE":
                text += chr(value[0])
            case "CATEGORY":
                text += _OF_CATEGORY.get(value.name, "a")
            case "IN":
                text += _written(value[:1], answer_group)
            case "BRANCH":
                text += _written(value[1][0], answer_group)
            case "SUBPATTERN":
                text += ANSWER if value[0] == answer_group else _written(value[3], answer_group)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                text += _written(value[2], answer_group) * min(value[0], _LONGEST)
    return text
