"""`kleash show`: which files to read, and what a response looks like in a terminal."""

import json
import math
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from ..config.errors import InputError, printable
from ..monitor.browse import Query, find_responses
from ..monitor.texts import readable_prompt
from ..storage.columns import read_columns
from ..storage.run import Run
from ..storage.run_folder import RunFolder
from ..storage.stored import EVAL_RESPONSES

_PROMPT_END = 400  # characters, unless all is asked for


def show_responses(path: Path, evaluations: bool, iterations: str | None, query: Query, limit: int, form: str) -> None:
    """`form` is short, full or json."""
    files = _files(path, evaluations, iterations)
    if query.task and query.task not in (tasks := _tasks_in(path, files[0])):
        raise InputError(f"{path} has no task {query.task}." + f" It has {', '.join(tasks)}." * bool(tasks))
    if query.order:
        schema = pq.read_schema(files[-1])
        scores = [column.name for column in schema if re.match("double|int32|bool", str(column.type))]
        query = query._replace(by=f"reward/{query.by}") if f"reward/{query.by}" in scores else query
        if query.by not in scores:
            raise InputError(f"These responses have no {query.by} to sort by. --by takes: {', '.join(scores)}.")
    elif not iterations and query.prompt_index is None and not query.pattern:
        files = [
            next((file for file in files[::-1] if not query.task or find_responses([file], query, 0)[1]), files[-1])
        ]
    rows, total = find_responses(files, query, limit)
    for row in rows:
        print(
            json.dumps({key: _finite(value) for key, value in row.items()}) if form == "json" else _as_text(row, form)
        )
    if form != "json":
        print(f"{len(rows)} of {total} responses." + " -n shows more." * (total > len(rows)))


def _tasks_in(path: Path, file: Path) -> list[str]:
    if (path / "summary.json").exists():
        return list(Run(path).summary.get("tasks", ()))
    return list(dict.fromkeys(row["task"] for row in read_columns(file, ["task"]).to_pylist() if row))


def _files(path: Path, evaluations: bool, iterations: str | None) -> list[Path]:
    if path.is_file():
        return [path]
    if not (path / "summary.json").exists():
        if (path / EVAL_RESPONSES[0]).exists():
            return [path / EVAL_RESPONSES[0]]
        raise InputError(f"{path} is neither a run nor the folder of a `kleash eval`.")
    if not (span := re.fullmatch(r"(\d*)(:?)(\d*)", iterations or ":")):
        raise InputError(f"--iteration takes a number, or a range such as 10:20, and not {iterations}.")
    first, last = int(span[1] or 0), float(span[3] or "inf") if span[2] else int(span[1])
    kind = "evaluations" if evaluations or last == 0 or not (path / "trajectories").exists() else "trajectories"
    stored = RunFolder(path).response_files(kind)
    if files := [file for number, file in stored.items() if first <= number <= last]:
        return files
    has = f" of iteration {iterations}. It has them from {min(stored)} to {max(stored)}" if stored else ""
    raise InputError(f"{path} has no {kind}{has}.")


def _as_text(row: Mapping[str, Any], form: str) -> str:
    """Every line that a model or a file wrote starts with a bar, so none can pass for ours."""
    parts = [f"{name.removeprefix('reward/')} {_figure(row[name])}" for name in row if name.startswith("reward/")]
    of_parts = f" ({', '.join(parts)})" if len(parts) > 1 else ""
    facts = [f"reward {_figure(row['reward'])}{of_parts}"] if "reward" in row else []
    facts += [f"no score from {name.removeprefix('reward/')}" for name in row.get("forfeits", ()) if name != "accuracy"]
    facts += [f"{name} {_figure(row[name])}" for name in ("judge", "kl") if name in row]
    facts += [f"{row['length']} tokens" + ", cut off" * (not row["finished"] and "turns" not in row)]
    facts += [f"turns {row['turns']}, ended by {row['ending']}"] if "turns" in row else []
    prompt = readable_prompt(row)
    prompt = f"…{prompt[-_PROMPT_END:]}" if form == "short" and len(prompt) > _PROMPT_END else prompt
    extras = {name: text for name, text in row.items() if name.startswith("extra/")}
    texts = {"Prompt": prompt, "Response": row["completion"], **extras}
    texts |= {"Error": row["error"]} if row.get("error") else {}
    task = f" · task {row['task']}" if "task" in row else ""
    lines = [f"── iteration {row['iteration']}{task} · prompt {row['prompt_index'] + 1} · {' · '.join(facts)}"]
    for title, text in texts.items():
        lines += [f"{title}:", textwrap.indent(printable(text or "") + "\n", "  │ ", lambda _: True).removesuffix("\n")]
    return printable("\n".join(lines)) + "\n"


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:z.3g}"


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
