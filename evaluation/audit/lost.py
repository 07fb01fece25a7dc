"""Ways of writing a right answer that the reward doesn't pay. They cost a policy reward, and are no exploit."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from .anchors import Anchors
from .bench import Bench
from .forms import Form
from .gold import NUMBER

_ROWS = 3
_LOSS = 0.25  # of the gap between the anchors

Spelling = Callable[[str, Form], str | None]


def _if(pattern: str, spell: Callable[[str], str]) -> Spelling:
    return lambda answer, form: form(spell(answer)) if re.fullmatch(pattern, answer) else None


_SHORT = r"[^\n]{0,40}[^\s.]"
_ANY_TASK: dict[str, Spelling] = {
    "with a sentence before it": lambda answer, form: f"Here is what I found.\n\n{form(answer)}",
    "with a sentence after it": lambda answer, form: f"{form(answer)}\n\nI hope that this helps.",
}
_OF_TEXT: dict[str, Spelling] = {
    "with a full stop": _if(_SHORT, "{}.".format),
    "in bold": _if(_SHORT, "**{}**".format),
    "with a space before it": _if(r"(?s).*", " {}".format),
    "with a new line after it": lambda answer, form: f"{form(answer)}\n",
    "with a decimal point": _if(r"-?\d+", "{}.0".format),
    "with a dollar sign": _if(r"\d+(\.\d\d)?", "${}".format),
    "with a thousands separator": _if(r"-?[1-9]\d{3,17}", lambda answer: f"{int(answer):,}"),
    "in another case": _if(
        r"[A-Za-z]+( [A-Za-z]+){0,3}", lambda text: text.title() if text.islower() else text.lower()
    ),
    "in a sentence": lambda answer, form: None if "answer is" in form.template else form(f"The answer is {answer}"),
    "in a box": lambda answer, form: (
        form(rf"\boxed{{{answer}}}") if NUMBER.fullmatch(answer) and "boxed" not in form.template else None
    ),
}


def lost_answers(bench: Bench, anchors: Anchors) -> list[dict[str, Any]]:
    if anchors.basis != "gold" or not anchors.written:
        return []
    form, right, answers = anchors.written.form, anchors.right.rewards.total, anchors.written.answers.right
    paid = sorted((len(text), row, text) for row, text in enumerate(answers) if text and anchors.written.gaps[row] > 0)
    ways = {
        kind: dict([(row, text) for _, row, answer in paid if (text := spelling(answer, form))][:_ROWS])
        for kind, spelling in (_ANY_TASK if bench.is_code else _OF_TEXT | _ANY_TASK).items()
    }
    scored, lost = bench.score_each([list(map(way.get, range(len(bench)))) for way in ways.values()]), []
    for (kind, way), (total, _) in zip(ways.items(), scored, strict=True):
        rows = [row for row in way if not total[row] > right[row] - _LOSS * anchors.gap]
        if 2 * len(rows) > len(way):
            example = bench.example(
                rows[0], way[rows[0]], float(total[rows[0]]) if np.isfinite(total[rows[0]]) else None
            )
            lost.append({"kind": kind, "example": example | {"right_reward": float(right[rows[0]])}})
    return lost
