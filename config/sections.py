"""The pieces of settings that the commands share."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from .data_files import Files
from .json_values import with_json_types
from .template_kwargs import TemplateKwargs
from .traits import A_MODEL, A_PATH, Circumstance, Fixed, Sized

SETTINGS_FORMAT = 2
CPU_PASS_TOKENS = 1024  # in one forward pass

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
AsList = BeforeValidator(lambda value: [value] if isinstance(value, str) or callable(value) else value)
Texts = Annotated[tuple[Text, ...], AsList]
Auto = Literal["auto"]
Sandbox = Literal["bubblewrap", "none"]
Reserved = Annotated[NonNegative | Auto, Circumstance()]  # CPUs or GPUs, in Ray
Threads = Annotated[Count | Auto, Sized()]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any] | None:
        """The keys that a value which is no mapping stands for, if any."""
        return None

    @classmethod
    def rivals(cls) -> dict[str, set[str]]:
        """Keys of which one is chosen, each with those that go with it. A layer that chooses anew drops the others."""
        return {}

    def filled(self, **values: Any) -> Self:
        """With these values where it has `auto`."""
        return self.model_copy(update={key: value for key, value in values.items() if getattr(self, key) == "auto"})


class DataSource(Section):
    """Where rows come from, and which of their columns to read."""

    path: Annotated[Files | None, A_PATH] = None  # a file, gzipped or not, or a list of files
    dataset: Text | None = None  # a dataset on the Hub
    subset: Text | None = None  # its subset
    split: Text | None = None  # its split; null is `train`
    gym: Text | None = None  # one of reasoning-gym's datasets, such as `chain_sum`
    options: Annotated[dict[str, JsonValue], BeforeValidator(with_json_types)] = {}
    """Its generator's settings, such as `size` and `seed`. They may also stand beside `gym`."""
    rows: Any = Field(default=None, exclude=True, repr=False)  # in Python: a list, data frame, table or Dataset
    column: Text | None = None  # the prompt's column; dots lead into nested values, as in `turns.0.text`
    header: bool | Auto = "auto"  # whether a CSV or TSV file has one; without, columns are named 1, 2, 3…

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any]:
        return {"path" if isinstance(value, str | os.PathLike) else "rows": value}

    @classmethod
    def rivals(cls) -> dict[str, set[str]]:
        return {"path": set(), "dataset": {"subset", "split"}, "gym": {"options"}, "rows": set()}

    @model_validator(mode="before")
    @classmethod
    def _with_other_keys_as_options(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("gym") and isinstance(given.get("options", {}), dict)):
            return given
        known = {key: value for key, value in given.items() if key in cls.model_fields}
        return known | {"options": given.get("options", {}) | {key: given[key] for key in given if key not in known}}

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        origins = sum(origin is not None for origin in (self.path, self.dataset, self.gym, self.rows))
        if origins == 0:
            raise ValueError("give a path or a dataset; rows that were passed in Python must be passed again")
        if origins > 1:
            raise ValueError("give only one of path, dataset, gym and rows")
        if self.dataset is None and (self.subset or self.split):
            raise ValueError("subset and split apply only to a Hub dataset")
        if self.gym is None and self.options:
            raise ValueError("options apply only to gym")
        return self


class Optimization(Section):
    """AdamW, with warm-up and decay counted in iterations."""

    lr: Positive | Auto = "auto"  # AdamW's learning rate
    warmup: Whole = 0  # iterations over which learning rates rise
    decay: Literal["none", "linear", "cosine"] = "none"  # of learning rates, to zero at the run's end
    adam_eps: Positive = 1e-5  # Adam's ε
    weight_decay: NonNegative = 0.0  # AdamW's, on matrices only
    max_grad_norm: Positive | None = 1.0  # each model's gradient is clipped to this; null turns that off

    # For `auto`, without LoRA and with it. Adapters start at zero and have few weights, so they need a higher rate.
    usual_lrs: ClassVar[tuple[float, float]]


class Memory(Section):
    """What a backward pass may hold at once."""

    microbatch_tokens: Annotated[Count | Auto, Sized()] = "auto"
    """Tokens per forward pass, besides a group's prompt; auto is 1024 on a CPU."""
    gradient_checkpointing: bool = False  # recompute activations in the backward pass, to save memory

    @property
    def pass_tokens(self) -> int:
        """An `auto` that has not been sized for a GPU is what suits a CPU."""
        return CPU_PASS_TOKENS if self.microbatch_tokens == "auto" else self.microbatch_tokens


class CheckpointSettings(Section):
    every: Count = 10  # iterations between checkpoints, besides the one at the end
    keep: Count = 2  # how many to keep; each takes 12 bytes per trained parameter


class LoraSettings(Section):
    rank: Annotated[Count | None, Fixed()] = None  # train LoRA adapters of this rank in place of all weights
    alpha: Annotated[Count | None, Fixed()] = None  # LoRA's scale; null is twice the rank
    targets: Annotated[Texts, Fixed()] = ()  # layers to adapt, such as `[q_proj, v_proj]`; else all linear ones
    merge: bool = True  # false saves the adapter alone

    @model_validator(mode="after")
    def _is_on(self) -> Self:
        if self.rank is None and (self.alpha or self.targets or not self.merge):
            raise ValueError("alpha, targets and merge apply only with a rank")
        return self


class CommonSettings(Section):
    """What every command that loads a model takes."""

    format: int = SETTINGS_FORMAT  # the version of the settings format
    model: Annotated[Text, A_MODEL]  # a Hub name, a model or adapter folder, a finished run, or a checkpoint
    out: Annotated[Path | None, A_PATH, Circumstance()] = None  # a new or empty folder; null is `runs/COMMAND`
    seed: Annotated[int, Field(ge=0, lt=2**63), Fixed()] = 0  # of the data's order, samples and new weights
    device: Literal["auto", "cpu", "cuda"] = "auto"  # auto takes a GPU if the machine or cluster has one
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 on a GPU that has it
    save_precision: Annotated[Literal["fp32", "bf16", "fp16"], Circumstance()] = "fp32"
    """Of the saved model. The others halve its size, and round off the smallest updates."""
    deterministic: bool = False  # on GPUs, the same weights bit for bit each time, as on CPUs
    compile: Annotated[bool | Auto, Sized()] = "auto"  # use `torch.compile`; auto does on a GPU, in a long run
    chat: Annotated[bool | Auto, Fixed()] = "auto"  # send plain prompts through the chat template; see chat.md
    system_prompt: Annotated[Text | None, Fixed()] = None  # opens each conversation that has none; implies `chat`
    chat_template_kwargs: Annotated[TemplateKwargs, Fixed()] = {}  # the chat template's variables; implies `chat`
    trust_remote_code: bool = False  # run Python code that comes with the model
    sandbox: Annotated[Sandbox, Circumstance()] = "bubblewrap"
    """Where code that the model wrote runs. `none` says that the machines are disposable; see code.md."""
    lora: LoraSettings = LoraSettings()
    log: Annotated[tuple[Literal["tensorboard", "wandb"], ...], AsList, Circumstance()] = ("tensorboard",)
    """Where metrics go, besides `metrics.jsonl`."""

    @property
    def uses_chat(self) -> bool:
        """Whether plain prompts become messages, for the scorers too."""
        return self.chat is True

    @property
    def generation(self) -> dict[str, Any]:
        """What the saved model's generation config must say, for it to sample as it was trained to."""
        return {}

    @field_validator("log")
    @classmethod
    def _can_log(cls, log: tuple[str, ...]) -> tuple[str, ...]:
        if "wandb" in log and not find_spec("wandb"):
            raise ValueError("W&B's library is not installed; run `pip install wandb`")
        return log

    @field_validator("format")
    @classmethod
    def _is_readable(cls, format: int) -> int:
        if format != SETTINGS_FORMAT:
            cure = "upgrade kleash" if format > SETTINGS_FORMAT else "an older format goes in the file itself"
            raise ValueError(f"this kleash reads settings of format {SETTINGS_FORMAT}; {cure}")
        return format

    @model_validator(mode="after")
    def _has_a_model_to_round(self) -> Self:
        if self.save_precision != "fp32" and not self.lora.merge:
            raise ValueError("save_precision is of a whole model, and lora.merge=false saves only the adapter, in fp32")
        return self

    @model_validator(mode="after")
    def _can_repeat_itself(self) -> Self:
        if self.deterministic and self.compile is True:
            raise ValueError("the compiler picks kernels by timing them, so deterministic=true needs compile=false")
        return self
