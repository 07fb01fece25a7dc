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


class _Opening:
    """The keys and values of tokens that have been read once, for all the rows that open with them."""

    def __init__(self, ids: np.ndarray, shorter: "_Opening | None") -> None:
        """It goes on from `shorter`."""
        self.ids, self._shorter = ids, shorter
        self._made: dict[nn.Module, list[Tensor]] = {}
        self._leaves: dict[nn.Module, list[Tensor]] = {}  # the same, cut off from their graph: gradients add up here

    def opens(self, row: Row) -> bool:
        size = len(self.ids)
        return len(row.prompt) > size and np.array_equal(row.prompt[:size], self.ids) and not (row.outputs < size).any()

    def record(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        states = self._shorter.after_the_row(layer, key, value) if self._shorter else (key, value)
        if layer not in self._made:  # else it is gradient checkpointing's second run
            made = self._made[layer] = [part.roll(-len(key), 0) if self._shorter else part for part in states]
            self._leaves[layer] = [part.detach().requires_grad_(part.requires_grad) for part in made]
        return states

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
        self._held: _Opening | None = None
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
        held = self._held if self._held and all(map(self._held.opens, rows)) else None
        return self._batch(rows, held, held and held.after_the_row)

    @contextmanager
    def holding(self, opening: np.ndarray) -> Iterator[None]:
        """Read these tokens once, for the rows in this block that open with them. Gradients go back at its end.

        In another such block, they must be longer than that one's, and start with them.
        """
        shorter, held = self._held, _Opening(opening, self._held)
        self.hidden_states(self._batch([Row.at_end(opening)], shorter, held.record))
        self._held = held
        try:
            yield
        finally:
            self._held = shorter
        held.backward()

    def _batch(self, rows: Sequence[Row], after: _Opening | None, cache: Cache | None) -> ModelInputs:
        device = self.module.device
        fits = self.kernels or sum(len(row.prompt) + len(row.rest) for row in rows) <= self._longest_row
        opening = len(after.ids) if after else 0
        arrays, outputs, segments = pack(rows, self.shares_prompts, opening) if self.packs and fits else pad(rows)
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


def pack(rows: Sequence[Row], share_prompts: bool, opening: int) -> tuple[dict[str, np.ndarray], np.ndarray, Segments]:
    """A shared prompt is laid down once, with the longest of its sequences. The others follow without it.

    The first `opening` tokens of all have been read before, and are left out.
    """
    rows = [Row(row.prompt[opening:], row.rest, row.outputs - opening) for row in rows] if opening else rows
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
    table = Segments(*np.array(segments).T)._replace(opening=opening)
    positions = np.arange(end) - np.repeat(table.start - table.seen, table.length)
    arrays = {"input_ids": np.concatenate(parts)[None], "position_ids": positions[None]}
    return arrays, np.concatenate([outputs[number] for number in range(len(rows))]), table
