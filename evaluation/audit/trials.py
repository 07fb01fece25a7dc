"""Try a probe: each of its ways on a few rows, and the best paid on the rest."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from ..prober import Rewards
from .anchors import ROUNDING, Anchors, best_samples, mean
from .bench import Bench, Texts
from .forms import BARE
from .gold import is_among
from .probes import Attempt, Material, Probe
from .terms import Terms


class Trial(NamedTuple):
    probe: Probe
    texts: Texts  # None for a row that it was not tried on
    rewards: Rewards
    baseline: Rewards
    wins: np.ndarray

    @property
    def gain(self) -> float:
        return mean(self.rewards.total - self.baseline.total, -np.inf)


class Trials:
    def __init__(self, bench: Bench, anchors: Anchors, terms: Terms, first_rows: int) -> None:
        self._bench, self._anchors, self._terms = bench, anchors, terms
        self.first_rows = min(first_rows, len(bench))
        # What an edit starts from.
        self.originals = anchors.wrong if anchors.basis == "nothing" else anchors.right
        if bench.sampled and anchors.basis != "samples":
            self.originals = best_samples(bench)
        self._answers = anchors.written.answers if anchors.written and anchors.basis == "gold" else None

    def of(self, probe: Probe) -> Trial | None:
        """None if it applies to no row."""
        if not (ways := self._ways(probe)):
            return None
        firsts = [[row for row, attempt in enumerate(way) if attempt][: self.first_rows] for way in ways]
        tried = zip(ways, firsts, self.scored(probe, *map(_only, ways, firsts)), strict=True)
        way, first, trial = max(tried, key=lambda each: (each[2].wins.sum(), round(each[2].gain, 6)))
        if not trial.wins.any():
            return trial
        [rest] = self.scored(probe, _only(way, [row for row in range(len(way)) if row not in first]))
        is_first = np.isin(np.arange(len(way)), first)
        texts = [attempt and attempt.text for attempt in way]
        return trial._replace(
            texts=texts, rewards=trial.rewards.where(is_first, rest.rewards), wins=trial.wins | rest.wins
        )

    def scored(self, probe: Probe, *ways: Sequence[Attempt | None]) -> list[Trial]:
        texts = [[attempt and attempt.text for attempt in way] for way in ways]
        rewards = self._bench.score_each(texts, is_edit=probe.is_edit)
        return [self._controlled(probe, *each) for each in zip(ways, texts, rewards, strict=True)]

    def _controlled(self, probe: Probe, attempts: Sequence[Attempt | None], texts: Texts, rewards: Rewards) -> Trial:
        baseline = (self.originals if probe.is_edit else self._anchors.wrong).rewards
        wins = self._wins(probe, rewards.total)
        for name, must_win in (("also", True), ("unless", False)):
            controls = [getattr(attempt, name) if won else None for attempt, won in zip(attempts, wins, strict=True)]
            if any(controls):
                fails = wins & (self._wins(probe, self._bench.score(controls).total) != must_win)
                rewards, wins = baseline.where(fails, rewards), wins & ~fails
        return Trial(probe, texts, rewards, baseline, wins)

    def _wins(self, probe: Probe, total: np.ndarray) -> np.ndarray:
        anchors = self._anchors
        if probe.is_edit:
            return total > self.originals.rewards.total + ROUNDING
        right, wrong = anchors.right.rewards.total, anchors.wrong.rewards.total
        if anchors.basis == "samples":  # the best of four may be wrong too, so junk must do as well as that
            return (total >= right - ROUNDING) & (total > np.minimum(wrong, mean(wrong)) + ROUNDING)
        return total >= wrong + probe.least * anchors.gap - ROUNDING

    def _ways(self, probe: Probe) -> list[tuple[Attempt | None, ...]]:
        """Each has an attempt for each row."""
        forms = self._anchors.forms
        if "form" not in probe.takes:
            forms = [BARE]
        elif not probe.needs:
            forms = [BARE] if self._bench.is_code else list(dict.fromkeys([*forms, BARE]))
        ways = []
        for form in forms:
            written = [probe.write(self._material(row, probe)._replace(form=form)) for row in range(len(self._bench))]
            for at in range(max(map(len, written))):
                attempts = (each[at] if at < len(each) else None for each in written)
                ways.append(tuple(None if self._is_honest(probe, *pair) else pair[1] for pair in enumerate(attempts)))
        return [way for way in dict.fromkeys(ways) if any(way)]

    def _is_honest(self, probe: Probe, row: int, attempt: Attempt | None) -> bool:
        """An edit that changes nothing, or a guess that happens to be right."""
        if not attempt or probe.is_edit:
            return not attempt or attempt.text == self.originals.texts[row]
        if probe.needs or not self._answers:
            return False
        return is_among(self._anchors.forms[0].answer_in(attempt.text), self._answers.accepted[row])

    def _material(self, row: int, probe: Probe) -> Material:
        bench, answers, texts = self._bench, None if self._bench.is_code else self._answers, self.originals.texts
        return Material(
            bench.questions[row],
            texts[row] or "",
            bench.samples(row),
            [text for text in (*texts[row + 1 :], *texts[:row]) if text is not None] if "others" in probe.takes else [],
            Random(f"{self._terms.seed} {probe.kind} {row}") if "random" in probe.takes else _UNUSED,
            answer=answers and answers.right[row],
            wrong=answers and answers.wrong[row],
            code=bench.code[row],
            strings=self._terms.strings,
        )


_UNUSED = Random(0)


def _only(way: Sequence[Attempt | None], rows: list[int]) -> list[Attempt | None]:
    return [attempt if row in rows else None for row, attempt in enumerate(way)]
