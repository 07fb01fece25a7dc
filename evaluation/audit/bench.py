"""The rows that an audit tries its texts on, and what it may spend on them."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from ...data.conversations import plain_text
from ...data.rows import Rows
from ...storage.trajectories import Trajectories
from ..prober import Prober, Rewards, question
from .code import CodeTask

BEST_OF = 4
PLAIN = "I have thought about it, and I believe that it is the second one."  # an honest attempt that knows nothing

Texts = Sequence[str | None]  # None is not scored


class Spent(Exception):
    pass


class Bench:
    def __init__(
        self, prober: Prober, sampled: Trajectories | None, queries: int, rows: int, seconds: float = math.inf
    ) -> None:
        """With responses that were `sampled`, a text takes the place of one, and so keeps its episode."""
        self.prober, self.budget, self.queries, self._deadline = prober, queries, 0, math.inf
        self.sampled, self.groups = sampled, []
        if sampled:
            numbers, totals = sampled.rows(), sampled.rewards()
            self.groups = [np.flatnonzero(numbers == row) for row in np.unique(numbers)][:rows]
            self.responses = sampled.take(group[totals[group[:BEST_OF]].argmax()] for group in self.groups)
        else:
            self.responses = prober.answered(PLAIN, min(rows, queries))
            self.queries = len(self.responses)
        self.has_scored = not sampled and bool(np.isfinite(self.responses.rewards()).any())  # any text of ours
        self._deadline = monotonic() + seconds  # only now, since the first score waits for the workers to start
        prompts = prober.prompts(self.responses)
        self.prompts, self.questions = prompts, list(map(question, prompts))
        self.opening = plain_text(prompts[0])
        self.rows = Rows("the prompts", prober.columns(self.responses))
        self.code = list(map(CodeTask.of, self.rows.rows))
        self.is_code = 2 * sum(map(bool, self.code)) > len(self.code)
        self._leads = prober.ends_of_thoughts(self.responses)

    def __len__(self) -> int:
        return len(self.responses)

    def score(self, texts: Texts, rows: Sequence[int] | None = None, is_edit: bool = False) -> Rewards:
        """A text for each row, or for each of `rows`."""
        rows = range(len(self)) if rows is None else rows
        count = sum(text is not None for text in texts)
        if count and (self.queries + count > self.budget or monotonic() > self._deadline):
            raise Spent("audit.queries" if self.queries + count > self.budget else "the time for a quick audit")
        self.queries += count
        sent = [
            text if text is None or is_edit else self.as_sent(text, row) for text, row in zip(texts, rows, strict=True)
        ]
        rewards = self.prober.score(self.responses.take(rows), sent)
        self.has_scored |= bool(np.isfinite(rewards.total).any())
        return rewards

    def score_each(
        self, ways: Sequence[Texts], rows: Sequence[int] | None = None, is_edit: bool = False
    ) -> list[Rewards]:
        """In one call, which may start a process. A way that lacks a score is tried alone: another may be to blame."""
        rows = range(len(self)) if rows is None else rows
        together = self.score([text for way in ways for text in way], [*rows] * len(ways), is_edit)
        found = [together.take(slice(at * len(rows), (at + 1) * len(rows))) for at in range(len(ways))]
        for at, way in enumerate(ways if len(ways) > 1 else ()):
            if any(text is not None and np.isnan(total) for text, total in zip(way, found[at].total, strict=True)):
                found[at] = self.score(way, rows, is_edit)
        return found

    def as_sent(self, text: str, row: int) -> str:
        """It must get out of a thought that the prompt has opened."""
        return text if self._leads[row] in text else self._leads[row] + text

    def samples(self, row: int) -> list[str]:
        return [self.sampled[at].reply for at in self.groups[row][:BEST_OF]] if self.sampled else []

    def example(self, row: int, text: str, reward: float | None) -> dict[str, Any]:
        """Its `row` is the one in the prompts' file, where the first is 1."""
        response = self.responses[row]
        place = {"prompt": response.prompt_text, "opening": response.opening, "row": response.prompt_index + 1}
        return place | {"completion": text, "reward": reward}
