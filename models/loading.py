"""Read a transformers model's weights, with dropout off. `prepare` makes it ready to run."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ..config.errors import InputError
from .source import ModelSource


def load_model(
    source: ModelSource,
    dtype: torch.dtype = torch.float32,
    loader: Any = AutoModelForCausalLM,
    new_head_seed: int | None = None,
    **options: Any,
) -> PreTrainedModel:
    """On the CPU. Weights that the files lack would be random, so only a new head may be missing.

    It is drawn in fp32 from its seed, so it is the same on every rank, and again when the model is saved.
    """
    if source.changes:
        return _load_changed(source, dtype, loader, new_head_seed, **options)
    has_new_head = new_head_seed is not None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(new_head_seed or 0)
        held_in = torch.float32 if has_new_head else dtype
        model, info = source.load(loader, "weights", dtype=held_in, output_loading_info=True, **options)
    for parameter in model.parameters() if held_in != dtype else ():
        parameter.data = parameter.data.to(dtype)
    if has_new_head:
        _settle_pad_token(model.config, source)
    missing = sorted(key for key in info["missing_keys"] if not has_new_head or key.startswith(model.base_model_prefix))
    if missing:
        raise InputError(f"{source.name} has no trained weights for {', '.join(missing[:3])}.")
    # Models stay in eval mode for good: it switches off every kind of dropout, and nothing else.
    return model.eval()


def _load_changed(
    source: ModelSource, dtype: torch.dtype, loader: Any, new_head_seed: int | None, **options: Any
) -> PreTrainedModel:
    from .derived import apply_changes  # which builds on this module

    assert source.changes
    if source.changes.makes_a_classifier:  # the head is among the changes
        new_head_seed, options = new_head_seed or 0, options | {"num_labels": source.config().num_labels}
    model = load_model(source.changes.base, torch.float32, loader, new_head_seed, **options)
    apply_changes(model, source)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model.eval()


def pad_token_id(config: PreTrainedConfig) -> int | None:
    return getattr(config.get_text_config(), "pad_token_id", None)


def _settle_pad_token(config: PreTrainedConfig, source: ModelSource) -> None:
    """transformers needs one to score a batch, and it decides which token is scored. No token is added."""
    pad = source.tokenizer().pad_token_id if pad_token_id(config) is None else pad_token_id(config)
    config.pad_token_id = config.get_text_config().pad_token_id = pad


def configs_of(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """A config and, if it is composite, those of its parts."""
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return [config, *(own for part in parts if isinstance(part, PreTrainedConfig) for own in configs_of(part))]


def trunk_of(model: PreTrainedModel) -> Any:
    """The model without its head. Some models' `base_model` is the model itself."""
    if model.base_model is not model:
        return model.base_model
    return next((part for part in model.children() if isinstance(part, PreTrainedModel)), model)


def text_layers_of(model: PreTrainedModel) -> list[nn.Module]:
    """Without those of an image or audio encoder, which never run."""
    is_composite = model.config.get_text_config() is not model.config
    return layers_of(model.get_decoder() if is_composite else model)


def layers_of(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def is_classifier(model: PreTrainedModel) -> bool:
    return type(model).__name__.endswith("SequenceClassification")
