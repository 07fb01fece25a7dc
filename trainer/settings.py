"""What the settings of every kind of run share. Nothing here imports torch, so a mistake costs no wait."""

import sys
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from ..config.cluster import ClusterSettings
from ..config.errors import InputError
from ..config.sections import CheckpointSettings, CommonSettings
from ..config.traits import Circumstance
from ..rewards.kinds import AnyScorer

if TYPE_CHECKING:
    from .job import Job


class RunSettings(CommonSettings):
    command: ClassVar[str]
    inputs_key: ClassVar[str]  # under which summary.json says what the run was made from

    checkpoint: Annotated[CheckpointSettings, Circumstance()] = CheckpointSettings()
    cluster: Annotated[ClusterSettings, Circumstance()] = ClusterSettings()

    @property
    @abstractmethod
    def uses_ray(self) -> bool: ...

    @abstractmethod
    def job(self, recorded: Mapping[str, Any]) -> "Job[Any]":
        """Read and check the data, and only then import torch. `recorded` is what a resumed run was made from."""

    @model_validator(mode="after")
    def _can_run_here(self) -> Self:
        """Supervising processes takes POSIX signals, sessions and pipes."""
        if sys.platform == "win32":
            raise InputError("kleash can't train on Windows. Run it under WSL 2 or in Docker, or on Linux or macOS.")
        return self

    @classmethod
    def changes_on_resume(cls, changes: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """What to lay over the `stored` settings, when the user asks for `changes`."""
        return changes


class ScoredSettings(RunSettings):
    """Of a run that samples responses and scores them."""

    reward: list[AnyScorer] = Field(default_factory=list)  # scorers of the answers sampled at each evaluation
    judge: AnyScorer | None = None  # a scorer that is measured and never trained on

    @property
    def scorers(self) -> list[AnyScorer]:
        return [*self.reward, *filter(None, [self.judge])]

    @property
    def has_judge(self) -> bool:
        return self.judge is not None or self.is_its_own_judge

    @property
    def is_its_own_judge(self) -> bool:
        """With no other judge, a checker in the reward serves as one."""
        return self.judge is None and any(scorer.is_checker for scorer in self.reward)

    @model_validator(mode="after")
    def _only_measures_with_the_judge(self) -> Self:
        if self.judge and self.judge.weight != 1:
            raise ValueError("judge.weight has no effect: a judge is measured, never trained on")
        return self
