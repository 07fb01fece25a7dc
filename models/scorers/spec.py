"""From a scorer's settings to a checked description that any node can build the scorer from."""

from dataclasses import dataclass, replace
from functools import partial

from ...config.errors import InputError
from ...config.scorers import ScorerSettings
from ...data.bundles import Bundle
from ...data.layouts import ANSWER_COLUMNS
from ...data.rows import ColumnPath, Rows
from ..compute import Compute
from ..source import ModelSource, find_model
from .checkers import Checker, exact_match
from .function import FunctionScorer
from .isolated import IsolatedScorer
from .model import ModelScorer, label_index
from .protocol import Scorer
from .user_code import FileFunction, PythonFunction, UserFunction, find_function

DEFAULT_TIME_LIMIT = 300.0


@dataclass(frozen=True)
class ScorerSpec:
    name: str
    column: str  # where its scores go in the trajectories: reward/NAME, or judge
    settings: ScorerSettings
    model: ModelSource | None = None
    code: UserFunction | None = None
    answers: tuple[ColumnPath, ...] = ()  # the answer's column in the training and the evaluation prompts
    time_limit: float | None = None

    @property
    def bundles(self) -> list[Bundle]:
        origin = self.code if isinstance(self.code, FileFunction) else self.model
        return [origin.bundle] if origin and origin.bundle else []

    @property
    def fingerprint(self) -> str | None:
        origin = self.model or self.code
        return origin.fingerprint if origin else None

    def build(self, compute: Compute) -> Scorer:
        if self.model:
            return ModelScorer(self.model, self.settings.label, self.settings.chat, compute)
        if self.code is None:
            return Checker(exact_match, self.answers)
        build = partial(FunctionScorer, self.name, self.code)
        return IsolatedScorer(self.name, build, self.time_limit) if self.time_limit else build()


def describe_scorer(
    settings: ScorerSettings,
    name: str,
    setting: str,
    datasets: list[Rows],
    in_process: bool,
    revision: str | None = None,
) -> ScorerSpec:
    """Check all that can be checked without loading it. `setting` is "reward" or "judge"."""
    spec = ScorerSpec(name, "judge" if setting == "judge" else f"reward/{name}", settings)
    if settings.model:
        model = find_model(settings.model, settings.trust_remote_code, revision)
        label_index(model, settings.label)
        if settings.chat and not model.tokenizer().chat_template:
            raise InputError(f"{setting}.chat is set, but {model.name} has no chat template.")
        return replace(spec, model=model)
    if settings.builtin:
        answers = [rows.require("answer", f"{setting}.column", settings.column, ANSWER_COLUMNS) for rows in datasets]
        return replace(spec, answers=tuple(dict.fromkeys(answers)))
    code = find_function(settings.function, settings.files)
    limit = DEFAULT_TIME_LIMIT if settings.timeout == "auto" else settings.timeout
    if isinstance(code, PythonFunction):
        if in_process and settings.timeout in ("auto", None):  # where a debugger or a notebook can reach it
            return replace(spec, code=code)
        # The settings travel too, and must not carry the function a second time.
        spec, code = replace(spec, settings=settings.model_copy(update={"function": name})), code.pickled()
    return replace(spec, code=code, time_limit=limit)
