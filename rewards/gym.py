"""`reward: gym`: reasoning-gym's own scorers. Some pass the answer to `eval`, so they run in the sandbox."""

import json
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..config.errors import InputError
from ..data.gym import OPTIONS, plain, require_gym
from ..data.literals import parse_literal
from ..data.rows import Row, Rows
from ..data.thoughts import tagged_answer
from ..usercode.sandbox import Box, side_by_side
from .protocol import Scorer, Scores, ScoringBatch

_PROGRAM = Path(__file__).with_name("gym_boxed.py").read_text()
_START_SECONDS = 120
_ROWS_TO_CHECK = 8


class Task(NamedTuple):
    name: str
    options: str  # as JSON


def answer_in(response: str) -> str:
    """As reasoning-gym reads it: what the last pair of answer tags holds. With none, the whole reply."""
    return tagged_answer(response).strip()


@cache
def gym_modules(box: Box) -> dict[str, str]:
    require_gym()
    result = box.run(_PROGRAM, pickle.dumps(None).hex(), _START_SECONDS)
    if result.exit_code:
        raise InputError(f"reasoning-gym can't be imported in the sandbox: {_last_line(result.stderr)}")
    return json.loads(_last_line(result.stdout))


@dataclass
class GymScorer(Scorer):
    box: Box
    seconds: float
    modules: Mapping[str, str]
    pays_in_part: bool = True

    def score(self, batch: ScoringBatch) -> Scores:
        """A dataset's answers share a box, unless its scorer evaluates one or fails. Then each gets its own."""
        entries, answers = list(map(_entry, batch.columns)), list(map(answer_in, batch.completions))
        tasks = list(map(self._task, batch.columns))
        values: dict[int, float] = {}
        for task in filter(None, dict.fromkeys(tasks)):
            places = [at for at, other in enumerate(tasks) if other == task]
            pairs = [(answers[at], entries[at]) for at in places]
            with suppress(ValueError):
                values |= zip(places, self._scores(task, pairs, may_eval=False), strict=True)

        keys = list(zip(batch.prompt_indices, answers, strict=True))

        def alone(key: tuple[int, str]) -> float:
            with suppress(ValueError):
                if task := tasks[at := keys.index(key)]:
                    return self._scores(task, [(answers[at], entries[at])])[0]
            return 0.0

        left = [at for at, task in enumerate(tasks) if task and at not in values]
        values |= zip(left, side_by_side(alone, [keys[at] for at in left]), strict=True)
        values = values if self.pays_in_part else {at: float(value == 1) for at, value in values.items()}
        return Scores([values.get(at) for at in range(len(tasks))])

    def check(self, rows: Rows) -> None:
        """Refuses a dataset whose scorer fails on its first rows, or pays none of their gold answers in full."""
        first: dict[Task | None, list[int]] = {}
        for index, row in enumerate(rows.rows):
            first.setdefault(self._task(row), []).append(index)
        if not any(first):
            raise rows.error(0, "the gym scorer needs reasoning-gym's rows, as from prompts.gym=chain_sum")
        for task, indices in ((task, indices) for task, indices in first.items() if task):
            entries = [_entry(rows.rows[index]) for index in indices[:_ROWS_TO_CHECK]]
            try:
                paid = self._scores(task, [((entry["answer"] or "").strip(), entry) for entry in entries], True, True)
            except ValueError as error:
                raise rows.error(indices[0], f"reasoning-gym's scorer of {task.name} fails: {error}") from None
            if max(paid) < 1 and (gold := entries[0]["answer"]):  # a puzzle with many solutions may name none
                cause = f"reasoning-gym's scorer of {task.name} pays {paid[0]:g} for its own answer, {gold[:60]!r}"
                raise rows.error(indices[0], f"{cause}. Use another dataset, or a reward function")

    def _task(self, row: Row) -> Task | None:
        name = str(_entry(row)["metadata"].get("source_dataset"))
        return Task(name, row.get(OPTIONS) or "{}") if name in self.modules else None

    def _scores(self, task: Task, pairs: Sequence[Any], may_eval: bool = True, is_first: bool = False) -> list[float]:
        """Raises ValueError if the box gave none."""
        job = {"module": self.modules[task.name], "name": task.name, "options": json.loads(task.options)}
        job |= {"answers": pairs, "may_eval": may_eval}
        result = self.box.run(_PROGRAM, pickle.dumps(job).hex(), _START_SECONDS if is_first else self.seconds)
        if result.exit_code or not re.fullmatch(r"\[[^\[]+\]", line := _last_line(result.stdout)):
            raise ValueError(_last_line(result.stderr))
        scores = map(float, line[1:-1].split(","))
        return [min(max(score, 0.0), 1.0) if math.isfinite(score) else 0.0 for score in scores]


def _entry(row: Row) -> dict[str, Any]:
    metadata = row.get("metadata")
    with suppress(ValueError):
        metadata = parse_literal(metadata) if isinstance(metadata, str) else metadata
    metadata = plain(metadata) if isinstance(metadata, dict) else {}
    answer = row.get("answer")
    return {
        "question": str(row.get("question")),
        "answer": None if answer is None else str(answer),
        "metadata": metadata,
    }


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]
