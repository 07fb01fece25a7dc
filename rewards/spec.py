"""What each kind of scorer has to say of itself: its settings, and a description that any node can build it from."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from pydantic import model_serializer

from ..config.cluster import Service
from ..config.sections import Sandbox, Text
from ..data.rows import Rows
from ..storage.bundles import Bundle
from ..usercode.functions import UserFunction
from .protocol import Scorer

if TYPE_CHECKING:  # settings are checked before torch is imported
    from ..models.compute import Compute
    from ..models.source import ModelSource

SHARD_SECONDS = 300.0  # for code that runs in a process of its own


class ScorerRole(NamedTuple):
    name: str
    setting: str  # reward or judge


@dataclass(frozen=True)
class RunContext:
    """What a scorer needs to know of the run that it is part of."""

    policy: "ModelSource"
    datasets: Sequence[Rows]
    batch_size: int
    in_process: bool
    revisions: Mapping[str, str] = field(default_factory=dict)
    environment: UserFunction | None = None
    stop_strings: Sequence[str] = ()
    sandbox: Sandbox = "bubblewrap"


class ScorerSettings(Service):
    """Each kind is a subclass, with a field named `kind` that selects it. kinds/__init__.py lists them."""

    kind: ClassVar[str]
    is_metered: ClassVar[bool] = False  # each query may cost money

    name: Text | None = None  # in metrics and messages
    weight: float = 1.0  # its weight in the reward

    @abstractmethod
    def describe(self, role: ScorerRole, run: RunContext) -> "ScorerSpec":
        """Check all that can be checked without loading it."""

    @property
    def is_checker(self) -> bool:
        """Whether a score of 1 means "correct" and any other is 0, so that the mean score is an accuracy."""
        return False

    @property
    def title(self) -> str:
        """Its name in metrics and messages."""
        return self.name or self.default_title

    @property
    def default_title(self) -> str:
        return self.kind

    @model_serializer(mode="wrap")
    def _with_its_kind_first(self, dump: Any) -> dict[str, Any]:
        return dict(sorted(dump(self).items(), key=lambda item: item[0] != self.kind))

    @classmethod
    def rivals(cls) -> dict[str, set[str]]:
        return {cls.kind: cls.model_fields.keys() - ScorerSettings.model_fields.keys()}


@dataclass(frozen=True)
class ScorerSpec:
    role: ScorerRole
    settings: ScorerSettings
    build: Callable[["Compute"], Scorer]
    fingerprint: str | None = None  # if this changes, a resumed run scores its past again
    bundles: Sequence[Bundle] = ()
    time_limit: float | None = None  # the longest that scoring a shard may take
    model: "ModelSource | None" = None  # if it loads one
    environment: UserFunction | None = None  # if it reads the episodes' environments

    @property
    def name(self) -> str:
        return self.role.name

    @property
    def column(self) -> str:
        """Where its scores go in the trajectories."""
        return "judge" if self.role.setting == "judge" else f"reward/{self.name}"
