"""Models that are stored as changes to another: a PEFT adapter, or a run's checkpoint."""

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers import PreTrainedModel

from ..config.errors import InputError, RunError, first_line
from ..config.sections import LoraSettings
from .lora import Adapters, add_adapters, merge
from .source import ModelSource
from .weights import trainable


def apply_changes(model: PreTrainedModel, source: ModelSource) -> None:
    """`model` is the source's base, in fp32. It becomes an ordinary model with the source's weights."""
    assert source.changes
    if source.changes.lora is None:
        merge(model, _with_adapter(model, source))
    elif adapters := put_trained(model, source.changes.lora, _files(source)):
        adapters.merge()
    model.requires_grad_(True)


def put_trained(model: PreTrainedModel, lora: LoraSettings, files: Iterable[Path]) -> Adapters | None:
    """Give it the weights in a checkpoint's files. They are mapped, not read."""
    adapters = add_adapters(model, lora, seed=0)
    parameters = trainable(model)
    for file in files:
        for name, tensor in load_file(file).items():
            if name in parameters:  # the others are the optimiser's
                parameters.pop(name).data = tensor
    if parameters:
        raise RunError(f"The checkpoint has no weights for {next(iter(parameters))}.")
    return adapters


def _files(source: ModelSource) -> list[Path]:
    return [Path(source.location, file.name) for file in source.bundle.files] if source.bundle else []


def _with_adapter(model: PreTrainedModel, source: ModelSource) -> Any:
    import peft

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "(?s).*missing adapter keys")  # they would be left as zeros
            adapted = peft.PeftModel.from_pretrained(
                model, source.location, revision=source.revision, torch_device="cpu"
            )
    except Exception as error:
        raise InputError(f"The adapter {source.name} doesn't fit its base model: {first_line(error)[:300]}") from None
    if not hasattr(adapted.base_model, "merge_and_unload"):
        raise InputError(f"{source.name} is a kind of adapter that can't be merged into its model. Use LoRA.")
    return adapted
