"""Read a row's tests for `reward: code`: HumanEval's, MBPP's, or pairs of standard input and output."""

import ast
import builtins
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..data.literals import parse_literal
from ..data.rows import Row, Rows, folded
from ..usercode.sandbox import OUTPUT_BYTES

_LAYOUTS = "test and entry_point, as in HumanEval; test_list, as in MBPP; or inputs and outputs"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


class Calls(NamedTuple):
    """Tests that call the solution."""

    given: str  # the prompt, if it is Python
    tests: str
    entry_point: str
    wanted: list[str]  # other names that the solution must define
    modules: list[str]  # that the tests use without importing them


class Cases(NamedTuple):
    """For a whole program."""

    inputs: list[str]
    outputs: list[str]


def tests_of(row: Row) -> Calls | Cases | None:
    """None if it has none. Raises ValueError for tests that could not be run."""
    cells = {folded(name): cell for name, cell in row.items() if not _is_empty(cell)}
    if {"test", "entry_point"} <= cells.keys():
        return _of_entry_point(str(cells["test"]), str(cells["entry_point"]).strip(), cells.get("prompt"))
    if asserts := _texts(cells, "test_list"):
        return _of_asserts([*_texts(cells, "test_imports"), str(cells.get("test_setup_code", ""))], asserts)
    inputs, outputs = _texts(cells, "inputs"), _texts(cells, "outputs")
    if len(inputs) != len(outputs):
        raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    if any(len(output.encode()) > OUTPUT_BYTES for output in outputs):
        raise ValueError(f"an output is longer than the {OUTPUT_BYTES:,} bytes that a program may print")
    return Cases(inputs, outputs) if inputs else None


def checked_tests(rows: Rows) -> list[Calls | Cases | None]:
    found = []
    for index, row in enumerate(rows.rows):
        try:
            found.append(tests_of(row))
        except ValueError as error:
            raise rows.error(index, str(error)) from None
    if not any(found):
        raise rows.error(0, f"the code scorer needs the columns {_LAYOUTS} (found: {', '.join(rows.columns[:20])})")
    return found


def _of_entry_point(tests: str, entry_point: str, prompt: Any) -> Calls:
    tree = _parsed(tests, "test")
    _parsed(entry_point, "entry_point")
    has_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    if any(
        isinstance(node, ast.ClassDef) and "TestCase" in "".join(map(ast.unparse, node.bases)) for node in tree.body
    ):
        raise ValueError("its test uses unittest, which raises no error for a failure. Write it as asserts")
    if not has_check and all(isinstance(node, (*_DEFINITIONS, ast.If)) for node in tree.body):
        raise ValueError("its test would run nothing: it must define check(candidate), or assert at its top level")
    return Calls(_as_python(prompt), tests, entry_point, [], _modules(tree))


def _of_asserts(setup: Sequence[str], asserts: Sequence[str]) -> Calls:
    """The solution supplies the names that nothing else does, so it can't redefine `sorted` or `math` for its tests."""
    tree = _parsed(tests := "\n".join([*setup, *asserts]), "test_list")
    modules = _modules(tree)
    wanted = sorted(_unbound(tree) - {*modules, *vars(builtins)})
    if not wanted:  # the task is to write a function such as `sum`
        called = (node.func for node in ast.walk(_parsed(asserts[0], "test_list")) if isinstance(node, ast.Call))
        wanted = [name.id for name in called if isinstance(name, ast.Name) and name.id in _unbound(tree)][:1]
    if not wanted:
        raise ValueError("its test_list calls no function that a solution could define")
    return Calls("", tests, "", wanted, modules)


def _modules(tree: ast.AST) -> list[str]:
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return sorted({node.id for node in owners if isinstance(node, ast.Name)} & sys.stdlib_module_names & _unbound(tree))


def _unbound(tree: ast.AST) -> set[str]:
    used, bound = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add(node.asname or node.name.partition(".")[0])
        else:  # a function, a class, an argument or a caught error
            bound.add(node.arg if isinstance(node, ast.arg) else getattr(node, "name", None))
    return used - bound


def _as_python(prompt: Any) -> str:
    """It may stop at a function's colon. Prose gives an empty text."""
    for ending in ("", " ...") if isinstance(prompt, str) else ():
        try:
            tree = _parsed(code := prompt.rstrip() + ending, "prompt")
        except ValueError:
            continue
        return code if any(isinstance(node, _DEFINITIONS) for node in tree.body) else ""
    return ""


def _parsed(code: str, column: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of "\d"
            return ast.parse(code)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"its {column} is not Python: {error}") from None


def _texts(cells: Row, column: str) -> list[str]:
    """A table's cell may spell the list out."""
    cell = cells.get(column, [])
    try:
        items = parse_literal(cell) if isinstance(cell, str) else cell
    except ValueError:
        items = None
    items = getattr(items, "tolist", lambda: items)()
    if not isinstance(items, list | tuple) or not all(isinstance(item, str | int) for item in items):
        raise ValueError(f"its {column} must be a list of texts")
    return list(map(str, items))


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and cell != cell) or (isinstance(cell, str) and not cell.strip())
