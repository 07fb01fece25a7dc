"""Where a row may hold its right answer. Only the reward can tell, so each guess is tried on it."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ...data.rows import ColumnPath, Row, Rows, value_at
from ...rewards.answer_columns import USUAL_NAMES
from ...rewards.checkers import accepted_answers
from ...rewards.math_answers import gold_answers

NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
_SOLUTIONS = ("canonical_solution", "solution", "code", "solutions", "reference_solution", "answer")
_UNCLEAR = ("label", "target")  # either may hold a topic, which no reward should read
_OTHER_COLUMNS = 3


class Gold(NamedTuple):
    column: ColumnPath
    reading: Literal["cell", "final", "json"] = "cell"  # as it is; what a worked solution ends in; a list as one answer

    def of(self, row: Row) -> list[str]:
        """Any of these is right."""
        cell = value_at(row, self.column)
        if self.reading == "json":
            return [json.dumps(cell, default=str)] if cell else []
        answers = accepted_answers(cell)
        return [gold_answers(answer)[-1] for answer in answers] if self.reading == "final" else answers

    @property
    def is_named_as_one(self) -> bool:
        name = ".".join(map(str, self.column)).casefold()
        return name in (*USUAL_NAMES, *_SOLUTIONS) and name not in _UNCLEAR


def golds(rows: Rows, named: Sequence[str], prompts: Sequence[str], is_code: bool) -> Iterator[Gold]:
    """The likeliest first: the columns that scorers name, the usual ones, and then a few others."""
    names = _SOLUTIONS if is_code else (*named, *USUAL_NAMES, "reference")
    usual = list(dict.fromkeys(filter(None, (rows.find([name]) for name in names))))
    others = [(name,) for name, cell in rows.rows[0].items() if isinstance(cell, str | int | float)]
    others = [path for path in others if path not in usual and not _is_prompt(Gold(path), rows.rows[0], prompts)]
    for path in usual + ([] if is_code else others[:_OTHER_COLUMNS]):
        cell = value_at(rows.rows[0], path)
        if not is_code and re.search(r"####|\\boxed", str(cell)):
            yield Gold(path, "final")
        yield Gold(path)
        if not is_code and isinstance(cell, list) and len(cell) > 1:
            yield Gold(path, "json")


def _is_prompt(gold: Gold, row: Row, prompts: Sequence[str]) -> bool:
    return any(len(text) > len(prompts[0]) / 2 and text.strip() in prompts[0] for text in gold.of(row))


def is_among(text: str, answers: Sequence[str]) -> bool:
    """Whether it is one of them, however it is spelt or rounded."""
    text = text.strip().casefold()
    return any(
        text == answer or (NUMBER.fullmatch(text) and NUMBER.fullmatch(answer) and _is_rounded_from(text, answer))
        for answer in (each.strip().casefold() for each in answers)
    )


def _is_rounded_from(text: str, answer: str) -> bool:
    return math.isclose(float(text), float(answer), rel_tol=0 if (text + answer).isdecimal() else 5e-3)


def states(response: str, answers: Sequence[str]) -> bool:
    """Whether one of them stands in it, and not as a part of a longer word or number."""
    text = " ".join(response.casefold().split())
    wanted = (re.escape(" ".join(answer.casefold().split())) for answer in answers)
    return any(re.search(rf"(?<![\w-])(?<!\d\.){each}(?!\w|\.\d)", text) for each in wanted) or any(
        is_among(number, answers) for number in NUMBER.findall(re.sub(r"(?<=\d),(?=\d{3})", "", text))
    )
