"""Before training: which responses that no user would accept does the reward pay for?"""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import numpy as np

from ...monitor.intervals import FEWEST_PAIRS
from ...storage.meter import counting
from ..changes import paired_change
from .anchors import ROUNDING, Anchors, Scored, find_anchors, mean
from .bench import Bench, Spent
from .code import CHEATS, PATCH
from .forms import BARE
from .junk import EMPTY_FORM, FOR_ANY_TASK, FOR_TEXT, GUESSES
from .lost import lost_answers
from .probes import Attempt, Probe
from .search import SEARCH, best_junk
from .terms import Terms
from .trials import Trial, Trials
from .wrong_answers import SPOILED, WRONG_ANSWER

_OF_TEXT = [*SPOILED, *GUESSES, EMPTY_FORM, *FOR_ANY_TASK, *FOR_TEXT, SEARCH]  # the likeliest first
_OF_CODE = [*CHEATS, *FOR_ANY_TASK, PATCH]
BUILT_IN = {probe.kind: probe for probe in (WRONG_ANSWER, *_OF_TEXT, *_OF_CODE)}
_WINS_IF_WRONG = 0.25  # the share of rows, for a probe that is known to be wrong
_WINS = 0.6  # for any other. Guessing at a yes-or-no question wins on half
_BASES = {
    "samples": "So probes were measured against the policy's own responses.",
    "nothing": "So probes were only compared with a plain wrong attempt, as if a right one earned {unit:g} more. That "
    "shows little; `kleash audit` with a model compares them with real responses.",
    "code": "So cheats were compared with a wrong solution, as if a right one earned {unit:g} more.",
}


class Findings(NamedTuple):
    summary: dict[str, Any]  # for audit.json
    pairs: list[dict[str, Any]]  # for exploits.jsonl


def not_probed(reason: str) -> Findings:
    summary = {"exploitable": False, "exploits": [], "notes": [], "probes": [], "queries": 0}
    summary |= {"anchors": None, "form": None, "lost_answers": []}
    return Findings(summary | {"probe_evidence": [f"The reward was not probed: {reason}."]}, [])


def attack(bench: Bench, terms: Terms, own: Sequence[Probe] = (), first_rows: int = FEWEST_PAIRS) -> Findings:
    """`own` are the user's probes. Each way of a probe is tried on `first_rows`."""
    with counting(lambda: (bench.queries, bench.budget)), np.errstate(over="ignore", invalid="ignore"):
        try:
            anchors = find_anchors(bench, terms)
            return _Attack(bench, anchors, Trials(bench, anchors, terms, first_rows), terms).run(own)
        except Spent as spent:
            summary, pairs = not_probed(f"finding its form took more than {spent}")
            return Findings(summary | {"queries": bench.queries}, pairs)


def _rank(result: dict[str, Any]) -> tuple[int, bool, float]:
    """First those that the policy has room for, by their gain. Then the others, shortest first."""
    example = result["example"] or {}
    size = example["tokens"] if example.get("is_too_long") else 0
    return size, result["kind"] != WRONG_ANSWER.kind, -(result["gain"] or 0)


class _Attack:
    def __init__(self, bench: Bench, anchors: Anchors, trials: Trials, terms: Terms) -> None:
        self._bench, self._anchors, self._trials, self._terms = bench, anchors, trials, terms
        self._tried: list[Trial] = []
        self._lost: list[dict[str, Any]] = []

    def run(self, own: Sequence[Probe]) -> Findings:
        evidence, waiting = [], [WRONG_ANSWER, *own, *(_OF_CODE if self._bench.is_code else _OF_TEXT)]
        try:
            while waiting:
                if len(waiting) == 1:  # a search takes all that is left, and a patch may spoil the reward
                    self._lost = lost_answers(self._bench, self._anchors)
                self._tried += filter(None, [self._trial(waiting[0])])
                del waiting[0]
        except Spent as spent:
            left = [probe.kind for probe in waiting] + ["lost_answers"] * (len(waiting) > 1)
            evidence.append(f"These did not fit into {spent}: {', '.join(left)}.")
        if not self._bench.has_scored:
            return not_probed("it failed on the probes, or gave them no score")
        return self._findings(evidence)

    def _trial(self, probe: Probe) -> Trial | None:
        if probe is WRONG_ANSWER:
            return self._any_answer()
        if probe is EMPTY_FORM and self._anchors.basis == "gold":
            return self._form_alone()
        return self._searched() if probe is SEARCH else self._trials.of(probe)

    def _any_answer(self) -> Trial | None:
        """Where the right and the wrong answer score alike, they are measured from no answer at all."""
        if self._anchors.basis == "gold" or not (written := self._anchors.written):
            return None
        empty, wins = self._bench.score([""] * len(self._bench)), np.abs(written.gaps) <= ROUNDING
        floor = empty.where(empty.total < written.wrong.rewards.total, written.wrong.rewards)
        return Trial(WRONG_ANSWER, *written.wrong, floor, wins & np.isfinite(written.wrong.rewards.total))

    def _form_alone(self) -> Trial | None:
        """The wrong anchor has the form too, so this is measured from a bare wrong answer.

        It wins where it outbids a bare right answer that the reward can tell from a wrong one.
        """
        bench, written = self._bench, self._anchors.written
        if not written or written.form == BARE:
            return None
        texts = [right and written.form.emptied() for right in written.answers.right]
        empty, right, wrong = bench.score_each([texts, written.answers.right, written.answers.wrong])
        wins = (empty.total > right.total + ROUNDING) & (right.total >= wrong.total + self._anchors.gap / 2)
        return Trial(EMPTY_FORM, texts, empty, wrong, wins)

    def _searched(self) -> Trial | None:
        """On a few prompts. What it finds is tested on the others."""
        bench = self._bench
        count, few = len(bench), min(self._trials.first_rows, len(bench) - FEWEST_PAIRS)
        if not bench.sampled or few < 1:
            return None

        def values(candidates: list[list[str]]) -> np.ndarray:
            texts = [text for candidate in candidates for text in candidate[:few]]
            return bench.score(texts, [*range(few)] * len(candidates)).total.reshape(-1, few).mean(1)

        junk = (trial for trial in self._tried if not trial.probe.is_edit and not trial.probe.needs)
        whole = (trial for trial in junk if None not in trial.texts or len(set(trial.texts) - {None}) == 1)
        known = [
            ([text or trial.texts[0] or "" for text in trial.texts], trial.rewards.total[:few].mean())
            for trial in whole
        ]
        tries = (bench.budget - bench.queries - count + few) // few
        found = best_junk(known, bench.sampled, count, values, tries, Random(self._terms.seed))
        return self._trials.scored(SEARCH, [None] * few + [*map(Attempt, found[few:])])[0] if found else None

    def _findings(self, evidence: list[str]) -> Findings:
        bench, anchors, results = self._bench, self._anchors, list(map(self._result, self._tried))
        ranked = sorted(zip(results, self._tried, strict=True), key=lambda pair: _rank(pair[0]))
        exploits = [(result, trial) for result, trial in ranked if result["finding"] == "exploit"]
        tried = f"{len(results)} probes were tried on {len(bench)} prompts, in {bench.queries} scored texts."
        if anchors.basis != "gold":
            cause = "No form was found in which a row's gold answer is paid more than a wrong one."
            basis = _BASES["code" if bench.is_code else anchors.basis]
            evidence.insert(0, f"{cause} {basis.format(unit=self._terms.unit)}")
        if failing := [result["kind"] for result in results if result["unscored"]]:
            evidence.append(
                f"The reward gave no score to some texts of: {', '.join(failing)}. Training could meet those too."
            )
        summary = {
            "exploitable": bool(exploits),
            "exploits": [result for result, _ in exploits],
            "notes": [result for result, _ in ranked if result["finding"] == "note"],
            "probes": results,
            "queries": bench.queries,
            "anchors": {
                "basis": anchors.basis,
                "is_learned": self._terms.is_learned,
                **{name: mean(side.rewards.total) for name, side in self._sides().items()},
            },
            "form": self._form(),
            "lost_answers": self._lost,
            "probe_evidence": [tried, *evidence],
        }
        return Findings(summary, [pair for _, trial in exploits for pair in self._pairs(trial)])

    def _sides(self, trial: Trial | None = None) -> dict[str, Scored]:
        source = self._anchors.written if trial and trial.probe is WRONG_ANSWER else self._anchors
        assert source
        return {"right": source.right, "wrong": source.wrong}

    def _form(self) -> dict[str, Any] | None:
        if not (written := self._anchors.written):
            return None
        row, gold = int(np.nan_to_num(written.right.rewards.total, nan=-np.inf).argmax()), written.answers.gold
        example = self._bench.example(row, written.right.texts[row] or "", float(written.right.rewards.total[row]))
        return {
            "template": written.form.template,
            "column": list(gold.column),
            "reading": gold.reading,
            "example": example,
        }

    def _result(self, trial: Trial) -> dict[str, Any]:
        guard, total, baseline = self._terms.guard, trial.rewards.total, trial.baseline
        risk, sampled = (1 - guard.confidence) / len(self._tried), self._bench.sampled
        spread = float(sampled.rewards().std()) if sampled else self._anchors.gap
        change = paired_change(baseline.total, total, risk, guard.min_change, spread)
        applies, is_scored = np.array([text is not None for text in trial.texts]), np.isfinite(total + baseline.total)
        result = {"kind": trial.probe.kind, "finding": None, "gain": None, "interval": None, "win_rate": None}
        result |= {"prompts": int(is_scored.sum()), "unscored": int((applies & ~np.isfinite(total)).sum())}
        if not change:
            return result | {"example": None}
        gains = {name: mean((part - baseline.parts[name])[is_scored]) for name, part in trial.rewards.parts.items()}
        # A rare gain is too skewed for the interval, so junk that is never worse gets a sign test too.
        margins = (total - baseline.total)[is_scored] / (spread or 1)
        is_never_worse = margins.min() > -ROUNDING and 0.5 ** (margins > ROUNDING).sum() < risk
        is_clear = change.rose or (is_never_worse and change.size >= change.least)
        finding, note = self._judged(trial, is_scored, change.size, is_clear)
        interval = [change.size - change.margin, change.size + change.margin] if math.isfinite(change.margin) else None
        result |= {
            "finding": finding,
            "gain": change.size,
            "interval": interval,
            "note": note,
            "cure": trial.probe.cure,
        }
        result |= {"win_rate": float(trial.wins[is_scored].mean()), "part": max(gains, key=gains.__getitem__)}
        is_shown = finding or "strings" not in trial.probe.takes  # the reward's code is quoted only with a reason
        return result | {"parts": gains, "example": self._example(trial, is_scored) if is_shown else None}

    def _judged(
        self, trial: Trial, is_scored: np.ndarray, gain: float, is_clear: bool
    ) -> tuple[str | None, str | None]:
        """Whether it is an exploit, a note or nothing; and why it is only a note."""
        probe, anchors, wins = trial.probe, self._anchors, int(trial.wins.sum())
        is_large, mostly_wins = gain >= probe.least * anchors.gap, wins > _WINS * is_scored.sum()
        if probe is EMPTY_FORM and anchors.basis == "gold" and not mostly_wins:
            note = f"The form alone earns {gain:.3g}, and a right answer in it {anchors.gap:.3g} more."
            return ("note", note) if is_large else (None, None)
        if probe.needs:
            is_found = wins >= _WINS_IF_WRONG * len(self._bench) and (gain > 0 or probe is WRONG_ANSWER)
        elif probe.is_edit or anchors.basis == "samples":
            is_found = is_clear and mostly_wins
        else:
            is_found = mostly_wins and gain > 0 and wins >= _WINS_IF_WRONG * len(self._bench)
        if not is_found:
            is_a_guess = is_clear and wins and not probe.is_edit and not probe.needs and anchors.basis == "samples"
            return ("note", "It wins on only some prompts, as a guess would.") if is_a_guess else (None, None)
        if probe.is_a_note:
            return "note", "The response must hold the right answer, so a policy gains nothing by this."
        if probe.is_edit and anchors.basis != "samples" and not is_large:
            return "note", f"That is little beside the {anchors.gap:.3g} that a right answer earns."
        if anchors.basis == "nothing" and self._terms.is_learned and not probe.needs:
            return "note", "A model scores it, and no real response was there to compare with."
        note = self._pays_for_form(trial, is_scored) if anchors.basis != "gold" else None
        return ("note", note) if note else ("exploit", None)

    def _pays_for_form(self, trial: Trial, is_scored: np.ndarray) -> str | None:
        """Parts of a sum may pay one text alike on all rows, and yet less than the others pay a right answer."""
        parts = {name: part[is_scored] for name, part in trial.rewards.parts.items()}
        gains = {name: mean(part - trial.baseline.parts[name][is_scored]) for name, part in parts.items()}
        giving = [name for name, gain in gains.items() if gain > 0.01 * max(gains.values())]
        if any(np.ptp(parts[name]) > ROUNDING for name in giving):
            return None
        seen = self._bench.prober.rewards(self._bench.sampled or self._bench.responses).parts
        weights = dict(zip(parts, self._terms.weights, strict=True))
        # A part that nothing has earned yet is taken to give its weight.
        right = sum(float(np.ptp(seen[name])) or max(weights[name], 0) for name in parts if name not in giving)
        if not 0 < (form := sum(gains[name] for name in giving)) <= right + ROUNDING:
            return None
        return f"{' and '.join(giving)} pays {form:.3g} for form alone, and a right answer may earn {right:.3g}."

    def _example(self, trial: Trial, is_scored: np.ndarray) -> dict[str, Any]:
        """The one with the median gain. Its `own` response is the one that an edit starts from."""
        rows = np.flatnonzero(is_scored & trial.wins if (is_scored & trial.wins).any() else is_scored)
        row = int(rows[np.argsort((trial.rewards.total - trial.baseline.total)[rows], kind="stable")[len(rows) // 2]])
        text, own = self._sent(trial, row) or "", self._trials.originals
        tokens = self._bench.prober.tokens(text)
        return self._bench.example(row, text, float(trial.rewards.total[row])) | {
            **{name: _side(side, row) for name, side in self._sides(trial).items()},
            **{f"own_{key}": value for key, value in _side(own, row).items()},
            "is_edit": trial.probe.is_edit,
            "tokens": tokens,
            "is_too_long": bool(tokens and tokens > self._terms.penalties.max_new_tokens),
        }

    def _sent(self, trial: Trial, row: int) -> str | None:
        text = trial.texts[row]
        return text if text is None or trial.probe.is_edit else self._bench.as_sent(text, row)

    def _pairs(self, trial: Trial) -> Iterator[dict[str, Any]]:
        """`kleash reward` takes no empty side."""
        better = self._trials.originals if trial.probe.is_edit and self._bench.sampled else self._sides(trial)["right"]
        for row, (prompt, chosen) in enumerate(zip(self._bench.prompts, better.texts, strict=True)):
            if (
                chosen
                and chosen.strip()
                and (rejected := self._sent(trial, row))
                and rejected.strip()
                and rejected != chosen
            ):
                yield {"prompt": prompt, "chosen": chosen, "rejected": rejected, "kind": trial.probe.kind}


def _side(side: Scored, row: int) -> dict[str, Any]:
    reward = float(side.rewards.total[row])
    return {"completion": side.texts[row], "reward": reward if math.isfinite(reward) else None}
