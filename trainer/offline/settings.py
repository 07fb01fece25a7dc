"""The settings that SFT, reward models and DPO share."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from ...config.cluster import Replicas
from ...config.sections import CheckpointSettings, Count, Memory, Optimization, Positive
from ...config.traits import Fixed
from ..settings import RunSettings


class StepCheckpointSettings(CheckpointSettings):
    every: Count = 200
    keep: Count = 1


class OfflineSettings(RunSettings, Optimization, Memory):
    """One iteration is one optimiser step on `batch_size` examples."""

    inputs_key: ClassVar = "made_from"
    usual_lrs: ClassVar = 5e-5, 5e-4

    data: Any  # demonstrations or pairs: a file or a data source
    eval: Any
    epochs: Count = 1  # passes over the data
    iterations: Count | None = None  # a number of steps, in place of `epochs`
    batch_size: Annotated[Count, Fixed()] = 16  # examples, or pairs, per step
    max_tokens: Count = 1024  # longer examples are shortened, prompts first, and counted
    decay: Literal["none", "linear", "cosine"] = "linear"
    adam_eps: Positive = 1e-8
    learner: Replicas = Replicas()
    checkpoint: StepCheckpointSettings = StepCheckpointSettings()  # pyright: ignore[reportIncompatibleVariableOverride]

    def iterations_over(self, examples: int) -> int:
        return self.iterations or math.ceil(self.epochs * examples / min(self.batch_size, examples))

    @property
    def uses_ray(self) -> bool:
        """One learner runs in this process, unless a cluster is named for it."""
        return self.learner.replicas > 1 or self.cluster.address not in ("auto", "local")

    @classmethod
    def changes_on_resume(cls, changes: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
        """A new length replaces the old one, whichever way that was given."""
        return {"epochs": 1, "iterations": None, **changes} if changes.keys() & {"epochs", "iterations"} else changes

    @model_validator(mode="before")
    @classmethod
    def _with_its_lr(cls, tree: Any) -> Any:
        if not isinstance(tree, dict) or tree.get("lr", "auto") != "auto":
            return tree
        return tree | {"lr": cls.usual_lrs[isinstance(lora := tree.get("lora"), dict) and bool(lora.get("rank"))]}

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.iterations is not None and self.epochs != 1:
            raise ValueError("give epochs or iterations, not both")
        if not self.uses_ray and self.learner.gpus != "auto":
            raise ValueError("learner.gpus is reserved in Ray, and one learner runs without it; set device")
        return self
