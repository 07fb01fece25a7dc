"""Find responses in a run's files. Only the columns that decide are read from all of them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..config.errors import InputError, first_line
from ..storage.trajectories import Trajectories

_compute: Any = pc  # its functions are made at import


class Query(NamedTuple):
    order: Literal["best", "worst"] | None = None  # else the newest file first
    by: str = "reward"
    prompt_index: int | None = None
    pattern: str | None = None  # in the prompt or the response


def find_responses(files: Sequence[Path], query: Query, limit: int) -> tuple[list[dict[str, Any]], int]:
    """The first rows, and how many there are in all. Each has its `length` in place of its per-token columns."""
    texts = ["prompt", "completion", "opening"] * bool(query.pattern)
    columns, files = (
        [query.by] * bool(query.order) + ["prompt_index"] * (query.prompt_index is not None or not query.order) + texts,
        files[::-1],
    )

    def matches(file: Path) -> tuple[np.ndarray, np.ndarray]:
        try:
            table = pq.ParquetFile(file, pre_buffer=False).read(columns, use_threads=False)
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Can't read {file}: {first_line(error)}") from None
        return _matches(table, query)

    with (
        ThreadPoolExecutor(os.cpu_count()) if query.pattern else nullcontext() as threads
    ):  # only text is worth the contention
        found = list((threads.map if threads else map)(matches, files))
    numbers = np.repeat(np.arange(len(files)), [len(rows) for rows, _ in found])
    rows, keys = (np.concatenate(own) for own in zip(*found, strict=True)) if found else (numbers, numbers)
    chosen = np.argsort(keys, kind="stable")[:limit]
    tables = {number: Trajectories.read(files[number]) for number in set(numbers[chosen].tolist())}
    return [_shown(tables[numbers[at]].table.slice(rows[at], 1)) for at in chosen], len(rows)


def _matches(table: pa.Table, query: Query) -> tuple[np.ndarray, np.ndarray]:
    """The rows, and what they are sorted by."""
    keep, keys = np.ones(len(table), bool), np.zeros(len(table))
    if query.order:
        if query.by not in table.column_names:
            return np.empty(0, int), np.empty(0)
        keys = np.array(table[query.by].to_pylist(), float) * (-1 if query.order == "best" else 1)
        keep &= np.isfinite(keys)
    if query.prompt_index is not None:
        keep &= np.array(table["prompt_index"].to_pylist()) == query.prompt_index
    if query.pattern:
        try:
            texts = (column for column in table.columns if column.type == pa.string())
            keep &= np.any([_compute.match_substring_regex(column, query.pattern).to_pylist() for column in texts], 0)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"Bad pattern {query.pattern!r}: {first_line(error)}. Put \\ before a special sign."
            ) from None
    return np.flatnonzero(keep), keys[keep]


def _shown(response: pa.Table) -> dict[str, Any]:
    [row] = response.to_pylist()
    length = sum(row["action_mask"]) if "action_mask" in row else len(row["completion_ids"])
    return {name: own for name, own in row.items() if not isinstance(own, list)} | {"length": length}
