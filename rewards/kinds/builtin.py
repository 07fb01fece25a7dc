"""`builtin`: a scorer that goes by the row's answer, its tests, or its generator."""

import logging
import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import model_validator

from ...config.sections import Auto, Positive, Text
from ...data.gym import require_gym
from ...data.rows import Rows
from ...data.thoughts import THOUGHT_TAGS
from ...usercode.sandbox import checked_box
from ..answer_columns import answer_columns
from ..checkers import Checker, WithWholeMarkers, exact_match, lacks_bare_answer
from ..code import CodeScorer
from ..code_tests import Cases, checked_tests
from ..gym import GymScorer, gym_modules
from ..isolated import within
from ..math_answers import lacks_math_answer, math_match
from ..protocol import Scorer
from ..spec import SHARD_SECONDS, RunContext, ScorerRole, ScorerSettings, ScorerSpec

log = logging.getLogger(__name__)

# Raise one when that checker marks differently, so that a resumed run scores its past again.
REVISIONS = {"exact_match": "2", "math": "4", "code": "1", "gym": "1"}
BOX_SECONDS = 10.0


class _Plan(NamedTuple):
    build: Callable[[], Scorer]
    revision: str
    time_limit: float | None


class BuiltinSettings(ScorerSettings):
    kind: ClassVar = "builtin"

    builtin: Literal["exact_match", "math", "code", "gym", "gym_solved"]  # a checker, or reasoning-gym's own score
    column: Text | None = None  # of the right answers; null looks among the usual ones
    timeout: Positive | Auto = "auto"  # for `code` and `gym`, seconds for one run of a response; auto is 10

    def describe(self, role: ScorerRole, run: RunContext) -> ScorerSpec:
        plan = self._code(role, run) if self.builtin == "code" else self._gym(run) if self._is_boxed else None
        build_checker, revision, limit = plan or self._comparison(role, run)
        stops = () if self.builtin in ("exact_match", "code") else run.stop_strings
        template = str(run.policy.tokenizer().chat_template)
        policy = run.policy if stops or any(opening in template for opening in THOUGHT_TAGS) else None

        def build(_: Any) -> Scorer:
            return WithWholeMarkers(build_checker(), policy and policy.decoder(), stops)

        return ScorerSpec(role, self, build, revision, policy.bundles if policy else (), limit)

    def _comparison(self, role: ScorerRole, run: RunContext) -> _Plan:
        answers = answer_columns(role, run.datasets, self.column, self.builtin)
        # SymPy can take for ever on what a policy writes, so it gets a process and a limit.
        if self.builtin == "math":
            checks, limit = (math_match, lacks_math_answer), SHARD_SECONDS
        else:
            checks, limit = (exact_match, lacks_bare_answer), None
        build = partial(within, limit, role.name, partial(Checker, *checks, answers))
        return _Plan(build, REVISIONS[self.builtin], limit)

    def _code(self, role: ScorerRole, run: RunContext) -> _Plan:
        tests = [each for rows in _datasets(run) for each in checked_tests(rows)]
        if untested := tests.count(None):
            log.warning("The scorer %s: %d of %d rows have no tests, and go unscored.", role.name, untested, len(tests))
        checked_box(sandbox := run.sandbox)
        runs, seconds = max(len(each.inputs) if isinstance(each, Cases) else 1 for each in tests), self._seconds
        limit = run.batch_size * runs * seconds
        return _Plan(lambda: CodeScorer(checked_box(sandbox), seconds), REVISIONS["code"], limit)

    def _gym(self, run: RunContext) -> _Plan:
        sandbox, seconds, pays_in_part = run.sandbox, self._seconds, not self.is_checker
        modules = gym_modules(checked_box(sandbox, True))

        def build() -> GymScorer:
            require_gym()
            return GymScorer(checked_box(sandbox, True), seconds, modules, pays_in_part)

        for rows in _datasets(run):
            build().check(rows)
        return _Plan(build, f"{REVISIONS['gym']} of {version('reasoning-gym')}", 2 * run.batch_size * seconds)

    @property
    def is_checker(self) -> bool:
        return self.builtin != "gym"  # which gives partial credit

    @property
    def default_title(self) -> str:
        return self.builtin

    @property
    def _is_boxed(self) -> bool:
        return self.builtin not in ("exact_match", "math")

    @property
    def _seconds(self) -> float:
        return BOX_SECONDS if self.timeout == "auto" else self.timeout

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> Self:
        if self.column if self._is_boxed else self.timeout != "auto":
            raise ValueError(f"{'column' if self._is_boxed else 'timeout'} does not apply to {self.builtin}")
        return self

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any] | None:
        """A near miss counts, so that it is refused as a checker's name rather than looked for on the Hub."""
        names = "exact[-_ ]?match|maths?|code|gym([-_ ]?solved)?"
        return {"builtin": value} if isinstance(value, str) and re.fullmatch(names, value) else None


def _datasets(run: RunContext) -> list[Rows]:
    """Training and evaluation may share their rows."""
    return list({id(rows): rows for rows in run.datasets}.values())
