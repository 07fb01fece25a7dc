"""`function`: the user's own, as `file.py:name` or a callable."""

import re
from functools import partial
from typing import Annotated, Any, ClassVar

from ...config.functions import CodeSettings, Function
from ...config.sections import Auto, Positive
from ...config.traits import ByContent, Circumstance
from ...usercode.functions import PythonFunction, bundles_of, find_function
from ...usercode.signatures import asks_for
from ..function import FunctionScorer
from ..isolated import within
from ..spec import SHARD_SECONDS, RunContext, ScorerRole, ScorerSettings, ScorerSpec


class FunctionSettings(CodeSettings, ScorerSettings):
    kind: ClassVar = "function"

    function: Annotated[Function, ByContent(lambda stored: stored.rpartition(":")[2])]
    """`file.py:name`; in Python, any callable."""
    timeout: Annotated[Positive | Auto | None, Circumstance()] = "auto"
    """Seconds per shard, in a child process; auto is 300; null runs it inside the worker."""

    def describe(self, role: ScorerRole, run: RunContext) -> ScorerSpec:
        code, settings = find_function(self.function, self.files), self
        limit = SHARD_SECONDS if self.timeout == "auto" else self.timeout
        environment = run.environment if run.environment and asks_for(code, "environments") else None
        if isinstance(code, PythonFunction):
            if run.in_process and self.timeout in ("auto", None):  # where a debugger or a notebook can reach it
                limit = None
            else:  # the settings travel too, and must not carry the function a second time
                code, settings = code.pickled(), self.model_copy(update={"function": role.name})
        scorer = partial(FunctionScorer, role.name, code, environment, run.sandbox)
        return ScorerSpec(
            role,
            settings,
            lambda _: within(limit, role.name, scorer),
            code.fingerprint,
            bundles_of(code, environment),
            limit,
            environment=environment,
        )

    @property
    def default_title(self) -> str:
        if callable(self.function):
            return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")
        return self.function.rpartition(":")[2]

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any] | None:
        return {"function": value} if callable(value) or re.fullmatch(r".*\.py(:\w*)?", str(value)) else None
