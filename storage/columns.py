"""Trajectories as one ragged Arrow table, which is how they travel and are stored. docs/runs.md lists the columns.

`kleash show` imports this, and has no time to load anything heavy.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..config.errors import InputError, first_line
from .trajectory import ACCURACY, JUDGE, REWARD_PART, Ending, EpisodeDetails, GreedyAnswer, Trajectory

TRAJECTORY_FORMAT = 1
_UNSTORED = "unstored/"  # starts the name of a column that is left out of files

# Each table has a field's name, and then its column's name and type.
Layout = Mapping[str, tuple[str, Any]]
_ALWAYS: Layout = {
    "iteration": ("iteration", pa.int32()),
    "policy_version": ("policy_version", pa.int32()),
    "row": ("row", pa.int32()),
    "sample": ("sample", pa.int32()),
    "prompt_index": ("prompt_index", pa.int64()),
    "prompt_text": ("prompt", pa.string()),
    "completion_text": ("completion", pa.string()),
    "finished": ("finished", pa.bool_()),
    "prompt_cut": ("prompt_cut", pa.bool_()),
}
_IDS: Layout = {"prompt": ("prompt_ids", np.int32), "completion": ("completion_ids", np.int32)}
# The column has an entry for each completion token, which is 0 for context.
_PER_ACTION: Layout = {
    "logprobs": ("logprobs", np.float32),
    "values": ("values", np.float32),
    "kept": ("kept_tokens", np.int32),
    "kept_logprob": ("kept_logprob", np.float32),
    "ref_logprobs": ("ref_logprobs", np.float32),
}
# There is a column for each key, and its name starts like this.
_BY_NAME: Layout = {"cut": ("cut/", pa.bool_()), "metrics": ("metric/", pa.float64()), "extra": ("extra/", pa.string())}
_BY_TOOL: Layout = {"calls": ("calls/", pa.int32()), "failures": ("failures/", pa.int32())}
_EPISODE: Layout = {
    "turns": ("turns", pa.int32()),
    "longest_turn": ("longest_turn", pa.int32()),
    "ending": ("ending", pa.string()),
    "opening": ("opening", pa.string()),
    "reply": ("reply", pa.string()),
    "malformed_calls": ("malformed_calls", pa.int32()),
    "observations_cut": ("observations_cut", pa.int32()),
    "error": ("error", pa.string()),
    "tool_seconds": (f"{_UNSTORED}tool_seconds", pa.float64()),
    "restarts": (f"{_UNSTORED}restarts", pa.int32()),
    "environment": (f"{_UNSTORED}environment", pa.large_binary()),
}
_GREEDY: Layout = {
    "completion_text": ("greedy_completion", pa.string()),
    "reply": ("greedy_reply", pa.string()),
    "accuracy": ("greedy_accuracy", pa.float64()),
}

Columns = Iterator[tuple[str, pa.Array]]


def read_columns(path: Path, columns: list[str] | None = None) -> pa.Table:
    """Those of the columns that it has, or all."""
    try:
        with pa.OSFile(str(path)) as source:
            return pq.ParquetFile(source, pre_buffer=False).read(columns, use_threads=columns is None)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Can't read {path}: {first_line(error)}") from None


def read_table(path: Path) -> pa.Table:
    table = read_columns(path)
    if int((table.schema.metadata or {}).get(b"format", 0)) != TRAJECTORY_FORMAT:
        raise InputError(f"{path} is not in trajectory format {TRAJECTORY_FORMAT}. Upgrade kleash.")
    needed = [column for column, _ in (*_ALWAYS.values(), *_IDS.values(), _PER_ACTION["logprobs"])]
    if missing := [column for column in needed if column not in table.column_names]:
        raise InputError(f"Can't read {path}: it has no column {missing[0]}.")
    return table


def to_parquet(table: pa.Table, like: Path | None = None) -> memoryview:
    """With its columns in the order of the file `like`, so that a folder's files can be joined as they are."""
    sink, names = pa.BufferOutputStream(), [name for name in table.column_names if not name.startswith(_UNSTORED)]
    metadata = {"format": str(TRAJECTORY_FORMAT), **(table.schema.metadata or {})}
    with suppress(OSError, pa.ArrowException):
        if like and "task" in names:  # it may lack a task that the other has
            table = pa.concat_tables([pq.read_schema(like).empty_table(), table], promote_options="default")
            names = [name for name in table.column_names if not name.startswith(_UNSTORED)]
        elif like and {*(order := pq.read_schema(like).names), "forfeits"} == set(names):  # which is optional
            names = order
    pq.write_table(table.select(names).replace_schema_metadata(metadata), sink)
    return memoryview(sink.getvalue())


def to_table(responses: Sequence[Trajectory]) -> pa.Table:
    """A row for each sequence. A null score has a meaning, so the metadata says which columns are each task's."""
    if not any(response.task for response in responses):
        return _table_of_a_task(responses)
    tables, owned = [], dict[str, list[str]]()
    for task, its in groupby(responses, lambda response: response.task):
        table = _table_of_a_task(list(its))
        tables.append(table.append_column("task", pa.array([task] * len(table))))
        owned[task] = list(dict.fromkeys([*owned.get(task, ()), *tables[-1].column_names]))
    table = pa.concat_tables(tables, promote_options="default")
    if "episode" in table.column_names:
        numbers = pa.array([at for at, each in enumerate(responses) for _ in range(len(each.breaks) + 1)], pa.int32())
        table = table.set_column(table.column_names.index("episode"), "episode", numbers)
    return table.replace_schema_metadata({"tasks": json.dumps(owned)})


def task_tables(table: pa.Table) -> Iterator[pa.Table]:
    """Each stretch of one task's rows, without the columns that only other tasks have."""
    owned, start = json.loads((table.schema.metadata or {}).get(b"tasks", "{}")), 0
    if not owned:
        yield table
    for task, rows in groupby(table["task"].to_pylist() if owned else ()):
        yield (part := table.slice(start, len(list(rows)))).select([c for c in table.column_names if c in owned[task]])
        start += len(part)


def _table_of_a_task(responses: Sequence[Trajectory]) -> pa.Table:
    """A field that they don't have gets no column."""
    sequences = [response.sequences() for response in responses]
    responses = list(chain.from_iterable(sequences))
    columns = {
        column: pa.array([getattr(response, field) for response in responses], kind)
        for field, (column, kind) in _ALWAYS.items()
    }
    columns.update(_token_columns(responses))
    if episodes := [response.episode for response in responses if response.episode]:
        columns.update(_columns(episodes, _EPISODE))
        columns["messages"] = pa.array([json.dumps(episode.messages, ensure_ascii=False) for episode in episodes])
        columns.update(_named_columns(episodes, _BY_TOOL))
    if any(response.has_outside_agent for response in responses):
        columns["episode"] = pa.array([at for at, its in enumerate(sequences) for _ in its], pa.int32())
        columns.setdefault("error", pa.nulls(len(responses), pa.string()))
    columns.update(_columns(responses, {"kl": ("kl", pa.float64())}))
    columns.update(_named_columns(responses, {"scores": ("", pa.float64()), **_BY_NAME}))
    columns["forfeits"] = pa.array([response.forfeits for response in responses], pa.list_(pa.string()))
    if rewards := [response.reward for response in responses if response.reward is not None]:
        columns["reward"] = pa.array([None if math.isnan(reward) else reward for reward in rewards], pa.float64())
    if answers := [response.greedy for response in responses if response.greedy]:
        columns.update(_columns(answers, _GREEDY))
        columns.setdefault("greedy_accuracy", pa.nulls(len(answers), pa.float64()))
    if exploits := [response.exploit for response in responses if response.exploit is not None]:
        columns["exploit"] = pa.array([exploit or None for exploit in exploits], pa.string())
    return pa.table(columns)


def from_table(table: pa.Table) -> list[Trajectory]:
    return [response for part in task_tables(table) if len(part) for response in _of_a_task(part)]


def _of_a_task(table: pa.Table) -> list[Trajectory]:
    fields = _fields(table, {**_ALWAYS, "kl": ("kl", None)}) | _token_fields(table) | _named_fields(table, _BY_NAME)
    names = table.column_names
    if scores := [name for name in names if name.startswith(REWARD_PART) or name in (JUDGE, ACCURACY)]:
        fields["scores"] = table.select(scores).to_pylist()
    if "task" in names:
        fields["task"] = table["task"].to_pylist()
    if "forfeits" in names:
        fields["forfeits"] = list(map(tuple, table["forfeits"].to_pylist()))
    if "reward" in names:
        fields["reward"] = [math.nan if reward is None else reward for reward in table["reward"].to_pylist()]
    if "turns" in names:
        details = _fields(table, _EPISODE) | _named_fields(table, _BY_TOOL)
        details["ending"] = list(map(Ending, details["ending"]))
        details["messages"] = list(map(json.loads, table["messages"].to_pylist()))
        fields["episode"] = [EpisodeDetails(**row) for row in _rows(details)]
    if "greedy_accuracy" in names:
        fields["greedy"] = [GreedyAnswer(**row) for row in _rows(_fields(table, _GREEDY))]
    if "exploit" in names:
        fields["exploit"] = [exploit or "" for exploit in table["exploit"].to_pylist()]
    sequences = [Trajectory(**row) for row in _rows(fields)]
    numbers = iter(table["episode"].to_pylist() if "episode" in names else range(len(table)))
    return [reduce(Trajectory.followed_by, its) for _, its in groupby(sequences, lambda _: next(numbers))]


def _columns(records: Sequence[Any], layout: Layout) -> Columns:
    for field, (column, kind) in layout.items():
        values = [getattr(record, field) for record in records]
        if any(value is not None for value in values):
            yield column, pa.array(values, kind)


def _fields(table: pa.Table, layout: Layout) -> dict[str, list[Any]]:
    names = table.column_names
    return {
        field: table[column].to_pylist() if column in names else [None] * len(table)
        for field, (column, _) in layout.items()
    }


def _named_columns(records: Sequence[Any], layout: Layout) -> Columns:
    for field, (prefix, kind) in layout.items():
        mappings = [getattr(record, field) for record in records]
        for name in dict.fromkeys(name for mapping in mappings for name in mapping):
            yield prefix + name, pa.array([mapping.get(name) for mapping in mappings], kind)


def _named_fields(table: pa.Table, layout: Layout) -> dict[str, list[Any]]:
    fields = {}
    for field, (prefix, _) in layout.items():
        columns = [column for column in table.column_names if column.startswith(prefix)]
        named = {column.removeprefix(prefix): table[column].to_pylist() for column in columns}
        fields[field] = list(_rows(named)) or [{}] * len(table)
    return fields


def _token_columns(responses: Sequence[Trajectory]) -> Columns:
    if not responses:
        return
    for field, (column, kind) in _IDS.items():
        ids = [getattr(response, field) for response in responses]
        yield column, pa.ListArray.from_arrays(_offsets(map(len, ids)), np.concatenate(ids).astype(kind))
    masks = [response.action_mask for response in responses]
    offsets, is_action = _offsets(map(len, masks)), np.concatenate(masks)
    for field, (column, kind) in _PER_ACTION.items():
        if arrays := [array for response in responses if (array := getattr(response, field)) is not None]:
            values = np.zeros(len(is_action), kind)
            values[is_action] = np.concatenate(arrays)
            yield column, pa.ListArray.from_arrays(offsets, values)
    if responses[0].episode or not is_action.all():
        yield "action_mask", pa.ListArray.from_arrays(offsets, is_action.astype(np.int8))


def _token_fields(table: pa.Table) -> dict[str, list[Any]]:
    """With no mask, every completion token is an action."""

    def flat(column: str) -> np.ndarray:
        return table[column].combine_chunks().flatten().to_numpy(zero_copy_only=False)

    def offsets(column: str) -> np.ndarray:
        return _offsets(table[column].combine_chunks().value_lengths().to_pylist())

    fields = {field: _split(flat(column).astype(np.int64), offsets(column)) for field, (column, _) in _IDS.items()}
    tokens = offsets("completion_ids")
    is_action = flat("action_mask") != 0 if "action_mask" in table.column_names else np.ones(tokens[-1], bool)
    fields["action_mask"], actions = _split(is_action, tokens), np.append(0, is_action.cumsum())[tokens]
    for field, (column, kind) in _PER_ACTION.items():
        if column in table.column_names:
            values = flat(column)[is_action]
            fields[field] = _split(values.astype(np.int64) if kind is np.int32 else values, actions)
    return fields


def _offsets(lengths: Iterable[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def _split(values: np.ndarray, offsets: np.ndarray) -> list[np.ndarray]:
    return [values[start:end] for start, end in pairwise(offsets.tolist())]


def _rows(fields: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True))
