"""Find responses in a run's files. Only the columns that decide are read from all of them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config.errors import InputError, first_line
from ..storage.columns import read_columns, read_table, task_tables

_compute: Any = pc  # its functions are made at import
_FILES_AT_ONCE = 32


class Query(NamedTuple):
    order: Literal["best", "worst"] | None = None  # else the newest file first
    by: str = "reward"
    prompt_index: int | None = None
    pattern: str | None = None  # in the prompt or the response
    task: str | None = None


def find_responses(files: Sequence[Path], query: Query, limit: int) -> tuple[list[dict[str, Any]], int]:
    """The first rows, and how many there are in all. Each has its `length` in place of its per-token columns."""
    if not files:
        return [], 0
    files = files[::-1]
    groups = [files[at : at + _FILES_AT_ONCE] for at in range(0, len(files), _FILES_AT_ONCE)]
    with ThreadPoolExecutor(os.cpu_count() if query.pattern else 1) as threads:  # only text is worth the contention
        sizes, keys = map(np.concatenate, zip(*threads.map(partial(_search, query), groups), strict=True))
    starts, found = np.cumsum(sizes) - sizes, np.flatnonzero(np.isfinite(keys))
    chosen = found[np.argsort(keys[found], kind="stable")[:limit]]
    numbers = (np.searchsorted(starts, chosen, side="right") - 1).tolist()
    tables = {number: read_table(files[number]) for number in set(numbers)}
    return [_shown(tables[number], at - starts[number]) for number, at in zip(numbers, chosen, strict=True)], len(found)


def _search(query: Query, files: Sequence[Path]) -> tuple[list[int], np.ndarray]:
    """How many rows each file has, and what each row is sorted by: NaN if it is not wanted.

    Arrow's own way to numpy would import pandas, which takes longer than going through lists.
    """
    columns = [query.by] * bool(query.order) + ["prompt", "completion", "opening"] * bool(query.pattern)
    tables = [read_columns(file, [*columns, "prompt_index", "episode", *["task"] * bool(query.task)]) for file in files]
    table = pa.concat_tables(tables, promote_options="permissive")
    keys = np.full(len(table), np.nan if query.order else 0.0)
    if query.order and query.by in table.column_names:
        keys = np.array(table[query.by].to_pylist(), float) * (-1 if query.order == "best" else 1)
    if query.prompt_index is not None:
        keys[np.array(table["prompt_index"].to_pylist()) != query.prompt_index] = np.nan
    if query.task:
        keys[np.array(table["task"].to_pylist()) != query.task] = np.nan
        table = table.drop_columns("task")  # which a pattern must not find
    if query.pattern:
        keys[~_has_pattern(table, query.pattern)] = np.nan
    if "episode" in table.column_names:  # its first row stands for it
        keys[np.concatenate([np.diff(_episodes(each), prepend=-1) == 0 for each in tables])] = np.nan
    return list(map(len, tables)), keys


def _episodes(table: pa.Table) -> Sequence[int]:
    is_numbered = "episode" in table.column_names and not table["episode"].null_count
    return table["episode"].to_pylist() if is_numbered else range(len(table))


def _has_pattern(table: pa.Table, pattern: str) -> np.ndarray:
    texts = [column for column in table.columns if column.type == pa.string()]
    try:
        found = reduce(_compute.or_kleene, (_compute.match_substring_regex(column, pattern) for column in texts))
    except pa.ArrowInvalid as error:
        raise InputError(f"Bad pattern {pattern!r}: {first_line(error)}. Put \\ before a special sign.") from None
    return np.array(found.to_pylist(), bool)


def _shown(table: pa.Table, at: int) -> dict[str, Any]:
    episodes = _episodes(table)
    row, *_ = rows = next(task_tables(table.slice(at, episodes.count(episodes[at])))).to_pylist()
    length = sum(sum(each["action_mask"]) if "action_mask" in each else len(each["completion_ids"]) for each in rows)
    shown = {name: value for name, value in row.items() if name == "forfeits" or not isinstance(value, list)}
    return shown | {"length": length}
