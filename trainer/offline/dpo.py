"""`kleash dpo`. dpo_job.py has its job, and learner/dpo.py its loss."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from ...config.errors import InputError
from ...config.guard import VerdictSettings
from ...config.sections import DataSource, Positive
from ...config.supervised import HeldOutSettings, PairSource
from ...config.train import WorkerSettings
from ...config.traits import Fixed
from ...data.examples import Examples, split_pairs
from ...data.layouts import Chat
from ...data.prompts import pair_prompts
from ..settings import ScoredSettings
from .settings import OfflineSettings

if TYPE_CHECKING:
    from .dpo_job import DPOJob

_CHANGES_THE_LOSS = Fixed(
    warning="With another loss or beta, the losses and margins from here on don't compare with earlier ones."
)


class DPOEvalSettings(HeldOutSettings[PairSource]):
    prompts: DataSource | None = None  # what to sample from, in place of the held-out pairs' prompts


class DPOGuardSettings(VerdictSettings):
    action: Literal["warn", "stop"] = "warn"  # what to do when the reward is hacked


class DPOSettings(OfflineSettings, ScoredSettings):  # pyright: ignore[reportIncompatibleVariableOverride]
    command: ClassVar = "dpo"

    data: PairSource
    eval: DPOEvalSettings = DPOEvalSettings()
    usual_lrs: ClassVar = 5e-6, 5e-5
    beta: Annotated[Positive, _CHANGES_THE_LOSS] = 0.1  # how tightly the model is held to its start
    loss: Annotated[Literal["sigmoid", "ipo"], _CHANGES_THE_LOSS] = "sigmoid"  # DPO's loss, or IPO's
    rollout: WorkerSettings = WorkerSettings()
    guard: DPOGuardSettings = DPOGuardSettings()

    def job(self, recorded: Mapping[str, Any]) -> "DPOJob":
        if recorded and bool(self.scorers) != ("scorers" in recorded):
            raise InputError("A DPO run can't gain its first scorer, or lose its last, when resuming. Start a new run.")
        training, held_out = split_pairs(self.data, self.eval, chat := Chat.of(self))
        examples, prompts = Examples.of(training, held_out), None
        if self.scorers:  # evaluations then sample responses too
            asked = held_out if held_out.indexed else training
            prompts = pair_prompts(self.eval.prompts, self.eval, chat, asked, examples.training)
            prompts = prompts.dated(recorded.get("date"))

        from .dpo_job import DPOJob

        return DPOJob(self, examples, recorded, prompts)

    @property
    def uses_ray(self) -> bool:
        has_services = any(scorer.replicas for scorer in self.scorers)
        return super().uses_ray or has_services or self.rollout.workers not in (None, 0)

    @model_validator(mode="before")
    @classmethod
    def _has_no_other_reference(cls, tree: Any) -> Any:
        if isinstance(tree, dict) and "reference" in tree:
            raise ValueError("DPO has no reference setting: its reference is always the starting model")
        return tree

    @model_validator(mode="after")
    def _samples_only_for_scorers(self) -> Self:
        changed = {"rollout": self.rollout != WorkerSettings(), "guard": self.guard != DPOGuardSettings()}
        unused = [key for key, is_set in {**changed, "eval.prompts": self.eval.prompts}.items() if is_set]
        if unused and not self.scorers:
            raise ValueError(f"{unused[0]} has no effect: DPO samples only to evaluate with a reward or a judge")
        if self.scorers and self.eval.size == 0:
            raise ValueError("eval.size=0 turns evaluation off, so the reward and the judge would go unused")
        if self.uses_ray and self.rollout.workers == 0:
            raise ValueError("this run uses Ray, and rollout.workers=0 samples without it; set 1 or more")
        if not self.uses_ray and self.rollout.gpus != "auto":
            raise ValueError("rollout.gpus is reserved in Ray, which this run doesn't use; set rollout.workers")
        return self
