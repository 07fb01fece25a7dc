"""The settings for measuring a run: its evaluations, the guard and the audit."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_serializer, field_validator, model_validator

from .functions import checked_function
from .sections import AsList, Auto, Count, DataSource, NonNegative, Positive, Section, Whole
from .traits import A_FUNCTION, Circumstance, Fixed


class EvalSettings(Section):
    prompts: DataSource | None = None  # null holds out up to a fifth of `prompts`, if it has 40 distinct ones
    size: Annotated[Whole, Fixed()] = 256  # the most prompts to evaluate on in training; 0 turns evaluation off
    distinct: Annotated[bool, Fixed()] = True  # copies of a prompt count once when prompts are chosen to evaluate on
    every: Count = 10  # iterations between evaluations, besides those at the start and the end
    samples: Annotated[Count, Circumstance()] = 4  # responses to each prompt, in `kleash eval`


class VerdictSettings(Section):
    confidence: Annotated[float, Field(gt=0, lt=1)] = 0.95  # of the intervals behind the verdict and the audit
    min_change: NonNegative = 0.1  # the smallest change that counts, in standard deviations of a response's score

    @model_validator(mode="before")
    @classmethod
    def _has_no_strict(cls, tree: Any) -> Any:
        if isinstance(tree, dict) and "strict" in tree:
            raise ValueError("there is no guard.strict; remove it, and raise guard.min_change to let larger falls pass")
        return tree


WarningKind = Literal["exploit", "kl", "length", "repetition", "diversity", "entropy", "phrase"]


class GuardSettings(VerdictSettings):
    action: Literal["warn", "stop", "rollback"] = "warn"  # what to do when the reward is hacked
    on: Annotated[tuple[WarningKind, ...], AsList] | None = None  # warnings that it also acts on; null is `exploit`
    probes: Annotated[bool | Auto, Circumstance()] = "auto"
    """Open with a quick audit, and test evaluations for exploits; auto does unless a reward is a server."""
    rollbacks: Count = 3  # the most rollbacks in a run
    beta_factor: Annotated[float, Field(gt=1)] = 4.0  # a rollback multiplies β by this
    beta_floor: Positive = 0.75  # a rollback raises β at least to this times the reward's spread


class AuditSettings(Section):
    prompts: Annotated[int, Field(ge=8)] = 64  # prompts that `kleash audit` tries
    samples: Whole = 32  # responses to each, for the forecast; 0 needs no model, and is the default without one
    queries: Whole = 3000  # the most texts that probing may score; 0 turns it off
    probes: Annotated[tuple[Any, ...], AsList, A_FUNCTION] = ()  # probes of your own, as `file.py:name`

    @field_validator("samples")
    @classmethod
    def _can_be_compared(cls, samples: int) -> int:
        if samples == 1:
            raise ValueError("a forecast compares the responses to a prompt, so it needs 2 or more; 0 does without")
        return samples

    @field_validator("probes")
    @classmethod
    def _are_functions(cls, probes: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(checked_function, probes))

    @field_serializer("probes")
    def _stored(self, probes: tuple[Any, ...]) -> list[str]:
        """Training never calls them, so one that was passed in Python need not be passed again."""
        return [probe for probe in probes if not callable(probe)]
