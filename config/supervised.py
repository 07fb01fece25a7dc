"""The settings of `kleash sft` and `kleash reward`. docs/settings.md explains each one."""

from typing import Generic, Literal, Self, TypeVar

from pydantic import model_validator

from .sections import (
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


class SupervisedSettings(Job, Optimization, Memory):
    """One iteration is one optimiser step on `batch_size` examples."""

    epochs: Count = 1
    iterations: Count | None = None
    batch_size: Count = 16
    max_tokens: Count = 1024
    lr: Positive = 5e-5
    decay: Literal["none", "linear", "cosine"] = "linear"
    adam_eps: Positive = 1e-8

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.iterations is not None and self.epochs != 1:
            raise ValueError("give epochs or iterations, not both")
        return self


class SFTSettings(SupervisedSettings):
    data: DemonstrationSource
    eval: HeldOutSettings[DemonstrationSource] = HeldOutSettings[DemonstrationSource]()


class RewardModelSettings(SupervisedSettings):
    data: PairSource
    eval: HeldOutSettings[PairSource] = HeldOutSettings[PairSource]()
    center_coef: NonNegative = 0.01
    lm_coef: NonNegative = 0.0
