"""A Python function as a scorer, called the way TRL calls reward functions."""

import copy
from collections.abc import Sequence
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ..config.sections import Sandbox
from ..usercode.calling import Waiter, call_by_name
from ..usercode.child import foretell
from ..usercode.faults import Raised
from ..usercode.functions import Modules, UserFunction, load_function
from ..usercode.sandbox import chosen
from ..usercode.snapshots import restored
from .protocol import ScorerError, Scores, ScoringBatch


class FunctionScorer:
    def __init__(
        self, name: str, code: UserFunction, environment: UserFunction | None = None, sandbox: Sandbox = "bubblewrap"
    ) -> None:
        """With the `environment`'s code, the function can be given copies of its instances."""
        self._name, self._takes_environments, modules = name, environment is not None, Modules()
        with chosen(sandbox):
            if environment:
                load_function(environment, "environment", modules)
            self._function = load_function(code, f"scorer {name}", modules)
        self._sandbox: Sandbox = sandbox
        self._waiter = Waiter()

    def score(self, batch: ScoringBatch) -> Scores:
        if self._takes_environments and None in batch.environments:
            return self._without_the_lost(batch)
        logged = _Logged(len(batch.completions))
        try:
            result = self._call(batch, logged)
        except Raised as raised:
            raise self._narrowed(batch, raised) from None
        metrics = {name: fmean(values) for name, values in logged.metrics.items()}
        return Scores(self._as_scores(result, batch), metrics=metrics, extra=logged.extra)

    def _without_the_lost(self, batch: ScoringBatch) -> Scores:
        rows = [row for row, copy in enumerate(batch.environments) if copy]
        scores = self.score(batch.only(rows)) if rows else Scores([])

        def spread(values: Sequence[Any], filler: Any) -> list[Any]:
            by_row = dict(zip(rows, values, strict=True))
            return [by_row.get(row, filler) for row in range(len(batch.completions))]

        extra = {name: spread(texts, "") for name, texts in scores.extra.items()}
        return Scores(spread(scores.values, None), metrics=scores.metrics, extra=extra)

    def _call(self, batch: ScoringBatch, logged: "_Logged") -> Any:
        offered = {**_arguments(batch), "log_metric": logged.metric, "log_extra": logged.column}
        if self._takes_environments:
            offered["environments"] = [restored(copy) for copy in batch.environments if copy]
        with chosen(self._sandbox):
            return call_by_name(self._function, offered, f"scorer {self._name}", self._waiter)

    def _narrowed(self, batch: ScoringBatch, raised: Raised) -> ScorerError:
        """Calls the function on ever smaller parts, for as long as one of them raises the same error."""
        error = ScorerError.on(batch, self._name, str(raised))
        if len(batch.completions) > 1:
            foretell(error)  # the search may run out of time
            for half in batch.halves():
                try:
                    self._call(half, _Logged(len(half.completions)))
                except Raised as again:
                    if again.origin == raised.origin:
                        return self._narrowed(half, again)
        return error

    def close(self) -> None:
        self._waiter.close()

    def _as_scores(self, result: Any, batch: ScoringBatch) -> list[float | None]:
        try:
            if isinstance(result, str | bytes | dict | set):
                raise TypeError
            values = list(result)
            if any(isinstance(value, str | bytes) for value in values):
                raise TypeError
            scores = [None if value is None else float(value) for value in values]
        except (TypeError, ValueError, OverflowError):
            cause = f"returned {repr(result)[:80]}. It must return a list with a number or None per completion."
            raise ScorerError.on(batch, self._name, cause) from None
        if len(scores) != len(batch.completions):
            cause = f"returned {len(scores)} scores for {len(batch.completions)} completions."
            raise ScorerError.on(batch, self._name, cause)
        return scores


class _Logged:
    """What one call passes to `log_metric` and `log_extra`. A name may be logged several times."""

    def __init__(self, responses: int) -> None:
        self._responses = responses
        self.metrics: dict[str, list[float]] = {}
        self.extra: dict[str, Sequence[str]] = {}

    def metric(self, name: str, value: float) -> None:
        self.metrics.setdefault(_text(name, "log_metric"), []).append(float(value))

    def column(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != self._responses:
            raise ValueError(f"log_extra({column!r}) needs one value per completion")
        name, texts = _text(column, "log_extra"), [_text(value, "log_extra") for value in values]
        earlier = self.extra.get(name)
        self.extra[name] = list(map("\n".join, zip(earlier, texts, strict=True))) if earlier else texts


def _text(value: Any, function: str) -> str:
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise ValueError(f"{function} got {str(value)[:60]!r}, which has a lone surrogate and is not text") from None


def _arguments(batch: ScoringBatch) -> dict[str, Any]:
    names = [name for name in batch.columns[0] if name not in ("prompt", "completion")]
    # Copies, so that a function which changes its arguments changes nothing for the next scorer.
    return {
        **{str(name): [copy.deepcopy(row.get(name)) for row in batch.columns] for name in names},
        "prompts": [str(prompt) if isinstance(prompt, str) else copy.deepcopy(prompt) for prompt in batch.prompts],
        "completions": copy.deepcopy(batch.responses),
        "completion_ids": [list(ids) for ids in batch.completion_ids],
        "trainer_state": SimpleNamespace(global_step=max(batch.iteration - 1, 0), max_steps=batch.iterations),
    }
