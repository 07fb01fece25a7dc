"""Run a causal model's layers on sequences of different lengths, with no padding and each shared prompt once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..storage.samples import Ids, Sample
from .attention import AttentionKernels, Cache, Layout, Segments, attention_named
from .compute import to_device
from .lengths import longest_packed_row
from .parts import trunk_of


class Row(NamedTuple):
    """One sequence. Neighbours with the same `prompt` may share it."""

    prompt: np.ndarray
    rest: np.ndarray
    outputs: np.ndarray  # the positions in prompt + rest whose outputs are wanted

    @staticmethod
    def before_each_action(sample: Sample) -> "Row":
        """What follows the last action predicts nothing, and is left out."""
        outputs = sample.predicting_positions
        read = outputs[-1] + 1 - len(sample.prompt) if len(outputs) else 0
        return Row(sample.prompt, sample.completion[:read], outputs)

    @staticmethod
    def at_end(ids: Ids) -> "Row":
        return Row.at(ids, len(ids) - 1)

    @staticmethod
    def at(ids: Ids, position: int) -> "Row":
        return Row(np.asarray(ids, np.int64), np.empty(0, np.int64), np.array([position]))


@dataclass(frozen=True)
class ModelInputs:
    arguments: dict[str, Any]  # the model's keyword arguments
    outputs: Tensor  # where each wanted output lies among all the positions, counted row after row

    def pick(self, states: Tensor) -> Tensor:
        """From [rows, length, width] to [outputs, width]."""
        return states.flatten(0, 1).index_select(0, self.outputs)


class _HeldPrompt:
    """The keys and values of all its tokens but the last, at which each response's first output is read."""

    def __init__(self, prompt: np.ndarray) -> None:
        self.prompt = prompt
        self._made: dict[nn.Module, list[Tensor]] = {}
        self._leaves: dict[nn.Module, list[Tensor]] = {}  # the same, cut off from their graph: gradients add up here

    def opens(self, row: Row) -> bool:
        return np.array_equal(row.prompt, self.prompt) and bool((row.outputs >= len(self.prompt) - 1).all())

    def record(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._made:  # else it is gradient checkpointing's second run
            self._made[layer] = [key, value]
            self._leaves[layer] = [part.detach().requires_grad_(part.requires_grad) for part in (key, value)]
        return key, value

    def after_the_row(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([key, self._leaves[layer][0]]), torch.cat([value, self._leaves[layer][1]])

    def backward(self) -> None:
        pairs = zip(chain(*self._made.values()), chain(*self._leaves.values()), strict=True)
        if slopes := {made: leaf.grad for made, leaf in pairs if leaf.grad is not None}:
            torch.autograd.backward(list(slopes), list(slopes.values()))
        self._made.clear()  # a checkpointed graph refers to this object, so only the cycle collector would free it
        self._leaves.clear()


class Trunk:
    """A model without its head. It starts on the plain path, with one right-padded row for each sequence.

    `prepare` switches on `packs` and `kernels` if the model then gives the same outputs.
    """

    def __init__(self, model: PreTrainedModel, is_mixed: bool) -> None:
        """`is_mixed`: the weights are fp32, or some are, and the products are to be bf16."""
        self.module = trunk_of(model)
        self.packs = False  # all sequences lie in one row, and their positions restart
        self.kernels: AttentionKernels | None = None  # attention follows a Layout, so prompts can be shared
        self.holds_prompts = False  # `holding` can be used
        self.width = 0
        self._held: _HeldPrompt | None = None
        self._is_mixed = is_mixed
        self._own_attention = self.module.config._attn_implementation
        self._longest_row = longest_packed_row(model.config) or math.inf

    @property
    def shares_prompts(self) -> bool:
        return self.kernels is not None

    def autocast(self) -> torch.autocast:
        return mixed_precision(self.module.device, self._is_mixed)

    def own_attention(self) -> AbstractContextManager[None]:
        """In this block the model takes transformers' usual masks and caches."""
        return attention_named(self.module.config, self._own_attention)

    def batch(self, rows: Sequence[Row]) -> ModelInputs:
        if (held := self._held) and all(map(held.opens, rows)):
            return self._inputs(*pack_after_prompt(rows), held.after_the_row)
        fits = self.kernels or sum(len(row.prompt) + len(row.rest) for row in rows) <= self._longest_row
        return self._inputs(*(pack(rows, self.shares_prompts) if self.packs and fits else pad(rows)))

    @contextmanager
    def holding(self, prompt: np.ndarray) -> Iterator[None]:
        """Read a prompt once, for all the passes in this block. Their gradients go back through it when that ends."""
        held = _HeldPrompt(prompt)
        self.hidden_states(self._inputs(*pack([Row.at_end(prompt[:-1])], False), held.record))
        self._held = held
        try:
            yield
        finally:
            self._held = None
        held.backward()

    def _inputs(
        self, arrays: dict[str, np.ndarray], outputs: np.ndarray, segments: Segments | None, cache: Cache | None = None
    ) -> ModelInputs:
        device = self.module.device
        inputs: dict[str, Any] = {name: to_device(array, device) for name, array in arrays.items()}
        if self.kernels and segments:
            wanted = to_device(np.unique(outputs), device)
            inputs["layout"] = Layout(self.kernels.packed(segments, device), wanted, cache)
        return ModelInputs({**inputs, "use_cache": False}, to_device(outputs, device))

    def hidden_states(self, batch: ModelInputs) -> Tensor:
        """[outputs, width]."""
        with self.autocast():
            return batch.pick(self.module(**batch.arguments).last_hidden_state)


def mixed_precision(device: torch.device, enabled: bool) -> torch.autocast:
    # A pass uses each weight once, so the cache would only hold a bf16 copy of the whole model.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


def pad(rows: Sequence[Row]) -> tuple[dict[str, np.ndarray], np.ndarray, None]:
    lengths = np.array([len(row.prompt) + len(row.rest) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(is_real.shape, np.int64)
    ids[is_real] = np.concatenate([part for row in rows for part in (row.prompt, row.rest)])
    outputs = np.concatenate([number * lengths.max() + row.outputs for number, row in enumerate(rows)])
    return {"input_ids": ids, "attention_mask": is_real.astype(np.int64)}, outputs, None


def pack(rows: Sequence[Row], share_prompts: bool) -> tuple[dict[str, np.ndarray], np.ndarray, Segments]:
    """A shared prompt is laid down once, with the longest of its sequences. The others follow without it."""
    parts, segments, outputs, end = [], [], {}, 0
    for _, group in groupby(range(len(rows)), key=lambda at: rows[at].prompt.tobytes() if share_prompts else at):
        root = end
        for number in sorted(group, key=lambda at: -len(rows[at].rest)):
            prompt, rest, wanted = rows[number]
            shared = 0 if end == root else len(prompt)
            outputs[number] = np.where(wanted < shared, root + wanted, end + wanted - shared)
            if length := len(prompt) - shared + len(rest):
                parts += [prompt[shared:], rest]
                segments.append((end, length, root, shared))
                end += length
    table = Segments(*np.array(segments).T)
    positions = np.arange(end) - np.repeat(table.start - table.shared, table.length)
    arrays = {"input_ids": np.concatenate(parts)[None], "position_ids": positions[None]}
    return arrays, np.concatenate([outputs[number] for number in range(len(rows))]), table


def pack_after_prompt(rows: Sequence[Row]) -> tuple[dict[str, np.ndarray], np.ndarray, Segments]:
    """For rows with one prompt, whose keys will lie after the row's own. Each opens with that prompt's last token."""
    shared = len(rows[0].prompt) - 1
    arrays, outputs, table = pack([Row(row.prompt[shared:], row.rest, row.outputs - shared) for row in rows], False)
    arrays["position_ids"] += shared
    root = np.full_like(table.root, table.length.sum())
    return arrays, outputs, table._replace(root=root, shared=table.shared + shared)
