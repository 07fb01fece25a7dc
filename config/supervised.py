"""The settings of `kleash sft` and `kleash reward`. docs/settings.md explains each one."""

import math
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import model_validator

from .cluster import ClusterSettings, Replicas
from .sections import (
    CheckpointSettings,
    Count,
    DataSource,
    Job,
    Memory,
    NonNegative,
    Optimization,
    Positive,
    Section,
    Text,
    Whole,
)


class DemonstrationSource(DataSource):
    completion: Text | None = None


class PairSource(DataSource):
    chosen: Text | None = None
    rejected: Text | None = None


Source = TypeVar("Source", bound=DataSource)


class HeldOutSettings(Section, Generic[Source]):
    data: Source | None = None
    size: Whole = 256
    every: Count = 50

    @model_validator(mode="after")
    def _uses_its_data(self) -> Self:
        if self.data and self.size == 0:
            raise ValueError("size=0 turns evaluation off, so data would go unused")
        return self


class StepCheckpointSettings(CheckpointSettings):
    every: Count = 200
    keep: Count = 1


class SupervisedSettings(Job, Optimization, Memory):
    """One iteration is one optimiser step on `batch_size` examples."""

    command: ClassVar[str]

    data: Any
    eval: Any
    epochs: Count = 1
    iterations: Count | None = None
    batch_size: Count = 16
    max_tokens: Count = 1024
    lr: Positive = 5e-5
    decay: Literal["none", "linear", "cosine"] = "linear"
    adam_eps: Positive = 1e-8
    learner: Replicas = Replicas()
    checkpoint: StepCheckpointSettings = StepCheckpointSettings()
    cluster: ClusterSettings = ClusterSettings()

    def iterations_over(self, examples: int) -> int:
        return self.iterations or math.ceil(self.epochs * examples / min(self.batch_size, examples))

    @property
    def uses_ray(self) -> bool:
        """One learner runs in this process, unless a cluster is named for it."""
        return self.learner.replicas > 1 or self.cluster.address not in ("auto", "local")

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.iterations is not None and self.epochs != 1:
            raise ValueError("give epochs or iterations, not both")
        return self

    @model_validator(mode="after")
    def _reserves_only_in_ray(self) -> Self:
        if not self.uses_ray and self.learner.gpus != "auto":
            raise ValueError("learner.gpus is reserved in Ray, and one learner runs without it; set device")
        return self


class SFTSettings(SupervisedSettings):
    command: ClassVar = "sft"

    data: DemonstrationSource
    eval: HeldOutSettings[DemonstrationSource] = HeldOutSettings[DemonstrationSource]()


class RewardModelSettings(SupervisedSettings):
    command: ClassVar = "reward"

    data: PairSource
    eval: HeldOutSettings[PairSource] = HeldOutSettings[PairSource]()
    exploits: Path | None = None
    center_coef: NonNegative = 0.01
    lm_coef: NonNegative = 0.0
