"""Read JSON Lines and JSON."""

import json
from pathlib import Path
from typing import Any, TextIO

from ..config.errors import InputError
from .rows import Row, Rows
from .text_files import MAX_ROW_CHARACTERS, lines

MAX_NESTING = 64
_TOO_DEEP = f"values may be nested {MAX_NESTING} deep at most"


def read_json_lines(file: TextIO, path: Path) -> Rows:
    rows, numbers = [], []
    for number, line in enumerate(lines(file, path), 1):
        if not line or line.isspace():
            continue
        if not rows and (line.lstrip().startswith("[") or line.strip() == "{"):  # one document, misnamed
            return _read_document(line + file.read(), path, first_line=number)
        try:
            value = json.loads(line)
            may_be_bad = line.count("{") + line.count("[") > MAX_NESTING or "\\ud" in line or "\\uD" in line
            rows.append(value if type(value) is dict and not may_be_bad else checked_row(value))
        except json.JSONDecodeError as error:
            raise _not_json(path, number, error) from None
        except (ValueError, RecursionError) as error:
            cause = _TOO_DEEP if isinstance(error, RecursionError) else error
            raise InputError(f"{path}, line {number}: {cause}.") from None
        numbers.append(number)
    return Rows(str(path), rows, numbers)


def read_json(file: TextIO, path: Path) -> Rows:
    text = file.read()
    try:
        return _read_document(text, path)
    except _SeveralDocumentsError:  # JSON Lines under a .json name, as `datasets` writes it
        file.seek(0)
        return read_json_lines(file, path)


class _SeveralDocumentsError(InputError):
    pass


def _read_document(text: str, path: Path, first_line: int = 1) -> Rows:
    try:
        document = json.loads(text) if text.strip() else []
    except json.JSONDecodeError as error:
        problem = _not_json(path, error.lineno + first_line - 1, error)
        raise (_SeveralDocumentsError(*problem.args) if error.msg == "Extra data" else problem) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {_TOO_DEEP if isinstance(error, RecursionError) else error}.") from None
    return checked_rows(str(path), _listed_rows(document, path))


def _listed_rows(document: Any, path: Path) -> list[Any]:
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a list of rows.")
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    wrappers = [key for key in lists if key.casefold() in ("data", "rows", "items", "examples", "records")]
    if len(wrappers) == 1:
        return lists[wrappers[0]]
    if len(lists) < len(document) or lists.keys() & {"messages", "conversations", "chosen"}:
        return [document]
    if len(lists) == 1 and all(isinstance(item, dict) for item in next(iter(lists.values()))):
        return next(iter(lists.values()))
    if len({len(column) for column in lists.values()}) > 1:
        raise InputError(f"{path} holds lists of different lengths ({', '.join(lists)}). Save one list of rows.")
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def checked_rows(name: str, values: list[Any]) -> Rows:
    rows: list[Row] = []
    for number, value in enumerate(values, 1):
        try:
            rows.append(checked_row(value))
        except ValueError as error:
            raise InputError(f"{name}, row {number}: {error}.") from None
    return Rows(name, rows)


def checked_row(value: Any) -> Row:
    """A bare text or a bare list of messages stands for a row with that prompt."""
    if not isinstance(value, dict | str | list):
        raise ValueError(f"a row must be an object or a text, not {str(value)[:40]}")
    if _size(value, depth=0) > MAX_ROW_CHARACTERS:
        raise ValueError(f"a row may hold {MAX_ROW_CHARACTERS:,} characters at most")
    return value if isinstance(value, dict) else {"prompt": value}


def _size(value: Any, depth: int) -> int:
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise ValueError("it holds half of a surrogate pair, which is not text") from None
        return len(value)
    if not isinstance(value, dict | list):
        return 1
    if depth >= MAX_NESTING:
        raise ValueError(_TOO_DEEP)
    return sum([_size(item, depth + 1) for item in (value.values() if isinstance(value, dict) else value)])


def _not_json(path: Path, line: int, error: json.JSONDecodeError) -> InputError:
    return InputError(f"{path}, line {line}: not valid JSON ({error.msg}: column {error.colno}).")
