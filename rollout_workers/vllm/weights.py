"""A version of the weights, as a model folder that vLLM reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ...config.errors import RunError
from ...models.compute import Compute
from ...models.export import save_whole
from ...models.loading import load_model
from ...models.lora import add_adapters
from ...models.parts import configs_of
from ...models.weight_sync import Weights
from ..sampler import SamplerSpec


@contextmanager
def written(folder: Path, spec: SamplerSpec, compute: Compute, version: Sequence[Weights] | None) -> Iterator[None]:
    """The weights are there for the length of the block. With no `version`, they are all zero."""
    try:
        _write(folder, spec, compute, version)
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"Can't write vLLM's weights to {folder}: {cause}. Set TMPDIR to a folder with room.") from None
    yield
    for file in folder.glob("*.safetensors*"):
        file.unlink()


def _write(folder: Path, spec: SamplerSpec, compute: Compute, version: Sequence[Weights] | None) -> None:
    """As a run's final model is saved, so its names, ties and merged adapters are what any reader expects."""
    model = load_model(spec.model, compute.dtype)
    adapters = add_adapters(model, spec.lora, spec.seed)
    for name, view in (item for part in version or () for item in part.views().items()):
        if name.startswith("model."):  # the others are a shared critic's
            parameter = model.get_parameter(name.removeprefix("model."))
            parameter.data = view.to(parameter.dtype)
    if adapters:
        adapters.merge()
    if not compute.is_gpu:
        _untie_head(model)
    if version is None:
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
    save_whole(folder, model, spec.model, "bf16" if compute.uses_bf16 else "fp32")


def _untie_head(model: PreTrainedModel) -> None:
    """On a CPU, vLLM multiplies by a packed copy of the head, which it renews only if the files have a head."""
    head = model.get_output_embeddings()
    if head and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        for config in configs_of(model.config):
            config.tie_word_embeddings = False
