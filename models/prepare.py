"""Every change that kleash makes to a loaded model, in one order. Each fast path is tried before it is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedModel
from transformers.activations import NewGELUActivation

from ..config.errors import InputError
from ..config.sections import LoraSettings
from .attention import BY_LAYOUT, AttentionKernels, AttentionShape, attend_by_layout, survey
from .checks import FastPaths, UnsuitedError, require_close
from .compute import Compute
from .cpu.attention import COPYLESS
from .cpu.gated import keep_less
from .cpu.last_layer import SkipUnwantedOutputs
from .cpu.lean_layers import can_be_lean
from .cpu.matmul import amd_vectors, has_bf16
from .cpu.norms import fuse_rms_norms
from .cuda.kernels import FLASH
from .experts import multiply_experts_in_bf16
from .lora import Adapters, add_adapters
from .parts import is_classifier, layers_of, text_layers_of
from .products import BF16, CPU_BF16, FP32, ROUNDED_FP32, Products, check_product, sum_in_fp32, use_fastest_products
from .sdpa import SDPA, check_against_sdpa
from .source import is_causal
from .trial import Trial, check_scores_one_token
from .trunk import Trunk
from .weights import trainable

_TOKENS_TO_COMPILE_FOR = 1000


@dataclass(frozen=True)
class Use:
    """What a model is loaded for. By default it is frozen."""

    lora: LoraSettings | None = None
    seed: int = 0  # for new adapters
    is_trained: bool = False
    is_sharded: bool = False
    gradient_checkpointing: bool = False
    reads_token_types: bool = False  # a classifier then runs its own forward pass

    def dtype(self, compute: Compute) -> torch.dtype:
        """What to load it in."""
        has_adapters = self.lora is not None and self.lora.rank is not None
        return torch.float32 if self.is_trained and not has_adapters else compute.dtype


@dataclass(frozen=True)
class Prepared:
    model: PreTrainedModel
    compute: Compute
    is_mixed: bool  # it runs under autocast
    trunk: Trunk | None  # an encoder has none
    adapters: Adapters | None
    head_products: Products
    fast_paths: FastPaths


def prepare(model: PreTrainedModel, compute: Compute, use: Use = Use()) -> Prepared:
    paths, is_mixed = FastPaths(), use.is_trained and compute.uses_bf16

    _fuse_gelu(model)
    if is_mixed:
        multiply_experts_in_bf16(model)
    is_eager_fp32 = compute.device == "cpu" and not (compute.uses_bf16 or compute.compiles)
    if is_eager_fp32:
        fuse_rms_norms(model)
    if is_eager_fp32 and amd_vectors() and paths.attempt("onednn", partial(check_product, FP32, model.device)):
        use_fastest_products(model)
    head_products = FP32 if is_classifier(model) else _head_products(model, compute, paths)

    adapters = add_adapters(model, use.lora, use.seed) if use.lora else None
    for parameter in trainable(model).values() if adapters else ():
        parameter.data = parameter.data.to(torch.float32 if use.is_trained else compute.dtype)
    layers: list[Any] = text_layers_of(model)
    if is_eager_fp32 and use.is_trained and not adapters and layers and all(map(can_be_lean, layers)):
        paths.attempt("lean_backward", partial(keep_less, [layer.mlp for layer in layers]))
    if not use.is_sharded:  # FSDP moves a layer at a time, since the whole may not fit
        model.to(compute.device)  # pyright: ignore[reportArgumentType]

    trunk = None
    if not is_classifier(model) or (not use.reads_token_types and _scores_one_token(model, is_mixed, paths)):
        trunk = Trunk(model, is_mixed)
        trial = Trial(trunk, compute.uses_bf16)
        _choose_attention(trunk, trial, compute, paths)
        if compute.compiles:
            _compile_layers(trunk, trial, use, paths)
        elif trunk.kernels and not compute.is_gpu:
            _shorten_last_layer(trunk, trial, paths)
    if use.gradient_checkpointing:
        _recompute_activations(model)
    return Prepared(model, compute, is_mixed, trunk, adapters, head_products, paths)


def _scores_one_token(model: PreTrainedModel, is_mixed: bool, paths: FastPaths) -> bool:
    """Any other classifier runs its own forward pass, on a padded batch."""
    has_causal_head = is_causal(model.config) and isinstance(getattr(model, "score", None), nn.Module)
    return has_causal_head and paths.attempt("packing", partial(check_scores_one_token, model, is_mixed))


def _fuse_gelu(model: nn.Module) -> None:
    """GPT-2's activation is written out as eight operations; torch has the same function as one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, nn.GELU("tanh"))


def _head_products(model: PreTrainedModel, compute: Compute, paths: FastPaths) -> Products:
    if not compute.uses_bf16:
        return FP32
    products = BF16 if compute.is_gpu else CPU_BF16
    check = partial(check_product, products, torch.device(compute.device))
    if not ((compute.is_gpu or has_bf16()) and paths.attempt("bf16_head", check)):
        products = ROUNDED_FP32
    if isinstance(head := model.get_output_embeddings(), nn.Linear):
        sum_in_fp32(head, products)
    return products


def _choose_attention(trunk: Trunk, trial: Trial, compute: Compute, paths: FastPaths) -> None:
    """By choice a layout, which also shares prompts; else packed rows under transformers' own mask; else padding."""
    config, usual = trunk.module.config, trunk.module.config._attn_implementation
    shapes: set[AttentionShape] = set()

    def try_layout() -> None:
        with torch.no_grad(), trunk.autocast():
            shapes.update(survey(trunk.module, trial.input_ids))
        trunk.kernels, config._attn_implementation = SDPA, BY_LAYOUT
        trial.check()

    def try_kernels(kernels: AttentionKernels) -> None:
        if not trunk.kernels:
            raise UnsuitedError("it needs shared_prompts")
        if kernels is FLASH and not compute.uses_bf16:
            raise UnsuitedError("it needs precision=bf16, on an Ampere GPU or a newer one")
        for shape in shapes:
            check_against_sdpa(kernels, shape, torch.device(compute.device), compute.dtype)

    trunk.packs = True
    if not paths.attempt("shared_prompts", try_layout):
        trunk.kernels, config._attn_implementation = None, usual
    trunk.packs = paths.attempt("packing", lambda: trunk.kernels or trial.check())
    trunk.holds_prompts = bool(trunk.kernels) and paths.attempt("held_prompts", trial.check_held_prompt)
    name, kernels = ("flash_attention", FLASH) if compute.is_gpu else ("copyless_attention", COPYLESS)
    if (compute.is_gpu or trunk.kernels) and paths.attempt(name, partial(try_kernels, kernels)):
        trunk.kernels = kernels


def _shorten_last_layer(trunk: Trunk, trial: Trial, paths: FastPaths) -> None:
    if (layers := text_layers_of(trunk.module)) and isinstance(getattr(layers[-1], "mlp", None), nn.Module):
        skipping = SkipUnwantedOutputs(layers[-1])
        if not paths.attempt("short_last_layer", trial.check):
            skipping.undo()


def _compile_layers(trunk: Trunk, trial: Trial, use: Use, paths: FastPaths) -> None:
    """The layers are alike, so one is compiled for all. Attention stays outside: its layout changes at each call."""
    layers = text_layers_of(trunk.module)
    plain: list[Callable[..., Any]] = [layer.forward for layer in layers]

    def try_compiled() -> None:
        if use.is_sharded or not trunk.kernels or not layers:
            raise UnsuitedError("it is not used with learner.fsdp" if use.is_sharded else "it needs shared_prompts")
        expected = trial.gradient(layers[0]) if use.is_trained else None
        AttentionInterface.register(BY_LAYOUT, torch.compiler.disable(attend_by_layout))
        for layer in layers:
            layer.forward = torch.compile(layer.forward, dynamic=True)
        with torch._dynamo.config.patch(suppress_errors=False):
            trial.run_large(_TOKENS_TO_COMPILE_FOR, layers[0] if use.is_trained else None)
            trial.check()
            if expected is not None:
                require_close(trial.gradient(layers[0]), expected, 3 * trial.tolerance, "its gradients")

    if not paths.attempt("compile", try_compiled):
        for layer, forward in zip(layers, plain, strict=True):
            layer.forward = forward


def _recompute_activations(model: nn.Module) -> None:
    """Gradient checkpointing. transformers' own works only in train mode, which would bring dropout back."""
    if not (layers := layers_of(model)):
        raise InputError(f"{type(model).__name__} does not support gradient_checkpointing.")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
