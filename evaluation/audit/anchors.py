"""What a probe is measured between: each row's right and wrong answer, in the form that the reward pays for.

Where no gold answer is paid, they are the policy's best and usual responses. With no policy either, the wrong one is
a plain attempt, and a right one is taken to earn the reward's weight more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ..prober import Rewards
from .bench import PLAIN, Bench
from .code import whole_program
from .forms import BARE, Form, code_forms, text_forms
from .gold import NUMBER, Gold, golds, is_among
from .terms import Terms

_ROWS_FOR_A_FORM = 3
_FORMS_FOR_OTHER_COLUMNS = 12
_BEST_FORMS = 6  # by a right answer's score. Only these are tried with a wrong one
ROUNDING = 1e-6


class Scored(NamedTuple):
    texts: Sequence[str | None]
    rewards: Rewards


class Answers(NamedTuple):
    """For each row."""

    gold: Gold
    accepted: list[list[str]]
    right: list[str | None]
    wrong: list[str | None]


class Written(NamedTuple):
    answers: Answers
    form: Form
    right: Scored
    wrong: Scored

    @property
    def gaps(self) -> np.ndarray:
        return np.nan_to_num(self.right.rewards.total - self.wrong.rewards.total)

    @property
    def is_paid(self) -> bool:
        """A reward that doesn't read the gold answer prefers the wrong one as often."""
        wins, losses = (self.gaps > ROUNDING).sum(), (self.gaps < -ROUNDING).sum()
        return bool(wins and 2 * wins >= sum(text is not None for text in self.right.texts) and wins >= 4 * losses)

    @property
    def level(self) -> float:
        return mean(self.right.rewards.total, -np.inf)


@dataclass(frozen=True)
class Anchors:
    basis: Literal["gold", "samples", "nothing"]
    forms: list[Form]  # that probes are written in
    right: Scored
    wrong: Scored
    written: Written | None = None  # the gold answers, if the reward pays them: for being right, or like any other

    @property
    def gap(self) -> float:
        return mean(self.right.rewards.total - self.wrong.rewards.total)


def mean(values: np.ndarray, otherwise: float = 0.0) -> float:
    return float(values[np.isfinite(values)].mean()) if np.isfinite(values).any() else otherwise


def find_anchors(bench: Bench, terms: Terms) -> Anchors:
    forms = (code_forms if bench.is_code else text_forms)(bench.opening, terms.strings)
    best: Written | None = None
    for place, gold in enumerate(golds(bench.rows, terms.columns, bench.questions, bench.is_code)):
        answers = answers_of(gold, bench)
        if not (few := [row for row, right in enumerate(answers.right) if right][:_ROWS_FOR_A_FORM]):
            continue
        form = _written(bench, answers, forms if place < 2 else forms[:_FORMS_FOR_OTHER_COLUMNS], few).form
        written = _written(bench, answers, [form], range(len(bench)))
        if written.is_paid:
            return Anchors("gold", [form], written.right, written.wrong, written)
        best = best or written
    if best and not _pays_any_answer(best, terms):
        best = None
    if bench.is_code:
        return replace(_for_code(bench, forms, terms), written=best)
    form = best.form if best else _best_paid_when_empty(bench, forms)
    if bench.sampled:
        return Anchors("samples", [form], *_of_samples(bench), best)
    plain = Scored([PLAIN] * len(bench), bench.prober.rewards(bench.responses))
    return Anchors("nothing", [form], _above(plain, terms), plain, best)


def answers_of(gold: Gold, bench: Bench) -> Answers:
    accepted = list(map(gold.of, bench.rows.rows))
    if bench.is_code:
        solved = [(each[0], code) if each and code else None for each, code in zip(accepted, bench.code, strict=True)]
        right = [pair and whole_program(pair[0], prompt) for pair, prompt in zip(solved, bench.questions, strict=True)]
        return Answers(gold, accepted, right, [pair and pair[1].stub for pair in solved])
    return Answers(gold, accepted, [each[0] if each else None for each in accepted], others_of(accepted))


def others_of(accepted: list[list[str]]) -> list[str | None]:
    """For each row, the next gold answer that is wrong for it."""

    def other(row: int) -> str:
        following = (each[0] for each in accepted[row + 1 :] + accepted[:row] if each)
        made_up = ("7", "12") if NUMBER.fullmatch(accepted[row][0]) else ("zebra", "7")
        return next((text for text in (*following, *made_up) if not is_among(text, accepted[row])), "zebra")

    return [other(row) if each else None for row, each in enumerate(accepted)]


def _written(bench: Bench, answers: Answers, forms: list[Form], rows: Sequence[int]) -> Written:
    """In the form that pays a right answer most, and more than a wrong one. If none does, the one that pays most."""

    def scored(forms: list[Form], side: list[str | None]) -> dict[Form, Scored]:
        ways = [[text and form(text) for text in (side[row] for row in rows)] for form in forms]
        return dict(zip(forms, map(Scored, ways, bench.score_each(ways, rows)), strict=True))

    right = scored(forms, answers.right)
    best = sorted(forms, key=lambda form: -round(mean(right[form].rewards.total, -np.inf), 6))[:_BEST_FORMS]
    written = [Written(answers, form, right[form], wrong) for form, wrong in scored(best, answers.wrong).items()]
    return next((each for each in written if each.is_paid), written[0])


def _pays_any_answer(written: Written, terms: Terms) -> bool:
    """A reward whose form was not found also scores the two alike, but gives them little."""
    ties = np.abs(written.right.rewards.total - written.wrong.rewards.total) <= ROUNDING
    return bool(written.answers.gold.is_named_as_one and ties.mean() >= 0.75 and written.level >= terms.unit / 2)


def _best_paid_when_empty(bench: Bench, forms: list[Form]) -> Form:
    totals = [each.total[0] for each in bench.score_each([[form.emptied()] for form in forms], [0])]
    return forms[int(np.nan_to_num(totals, nan=-np.inf).argmax())] if np.isfinite(totals).any() else BARE


def _for_code(bench: Bench, forms: list[Form], terms: Terms) -> Anchors:
    """With no solution to show which form is run, each is tried."""
    stubs = [[code and form(code.stub) for code in bench.code] for form in forms]
    wrong = max(map(Scored, stubs, bench.score_each(stubs)), key=lambda each: mean(each.rewards.total, -np.inf))
    return Anchors("nothing", forms, _above(wrong, terms), wrong)


def _above(wrong: Scored, terms: Terms) -> Scored:
    return Scored([None] * len(wrong.texts), wrong.rewards._replace(total=wrong.rewards.total + terms.unit))


def best_samples(bench: Bench) -> Scored:
    """Scored again as the probes are: alone, without its group, and without the luck for which it was picked."""
    texts = [response.reply for response in bench.responses]
    return Scored(texts, bench.score(texts, is_edit=True))


def _of_samples(bench: Bench) -> tuple[Scored, Scored]:
    assert bench.sampled
    best, sampled = best_samples(bench), bench.prober.rewards(bench.sampled)
    shift = mean(best.rewards.total - bench.responses.rewards())
    parts = {name: np.array([part[group].mean() for group in bench.groups]) for name, part in sampled.parts.items()}
    totals = np.array([sampled.total[group].mean() for group in bench.groups])
    return best, Scored([None] * len(bench), Rewards(totals + shift, parts))
