"""Run a causal model on sequences of different lengths without padding them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .attention import PACKED_SDPA, sequences_of

Ids = Sequence[int] | np.ndarray


@dataclass(frozen=True)
class Batch:
    """A model's inputs, and a mask of the positions whose outputs are wanted, in the sequences' order."""

    inputs: dict[str, Any]
    wanted: Tensor
    packed_lengths: np.ndarray | None

    def run(self, model: Callable[..., Any], **options: Any) -> Any:
        with sequences_of(self.packed_lengths):
            return model(**self.inputs, **options)


class Packer:
    """Lays sequences end to end in one row. transformers keeps them apart where the positions restart.

    A model that would let them mix gets one right-padded row each, which causal attention makes exact.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._trunk = model.base_model
        self._device = model.device
        config: Any = self._trunk.config
        if config._attn_implementation == "sdpa" and getattr(self._trunk, "_supports_attention_backend", False):
            config._attn_implementation = PACKED_SDPA
        self.packs = self._keeps_sequences_apart()

    def batch(self, sequences: Sequence[Ids], tails: Sequence[int]) -> Batch:
        """The outputs wanted are the last `tails[i]` of sequence i."""
        return self._batch(sequences, tails, self.packs)

    def before_each_token(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> Batch:
        """The outputs wanted are those from which each response token is predicted."""
        sequences = [np.concatenate(pair)[:-1] for pair in zip(prompts, responses, strict=True)]
        return self.batch(sequences, [len(response) for response in responses])

    def hidden_states(self, batch: Batch) -> Tensor:
        """The trunk's output, [wanted positions, width]."""
        return batch.run(self._trunk).last_hidden_state[batch.wanted]

    def _batch(self, sequences: Sequence[Ids], tails: Sequence[int], packed: bool) -> Batch:
        lengths = np.array([len(sequence) for sequence in sequences])
        positions = np.arange(lengths.max())
        real = positions < lengths[:, None]
        wanted = real & (positions >= (lengths - tails)[:, None])
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate(sequences)
        if packed:
            arrays = {"input_ids": ids[real][None], "position_ids": real.nonzero()[1][None]}
            wanted = wanted[real][None]
        else:
            arrays = {"input_ids": ids, "attention_mask": real.astype(np.int64)}
        inputs = {name: torch.tensor(array, device=self._device) for name, array in arrays.items()}
        return Batch(
            {**inputs, "use_cache": False}, torch.tensor(wanted, device=self._device), lengths if packed else None
        )

    @torch.no_grad()
    def _keeps_sequences_apart(self) -> bool:
        def last_sequence(sequences: list[list[int]], packed: bool) -> Tensor:
            return self.hidden_states(self._batch(sequences, [0] * (len(sequences) - 1) + [3], packed))

        alone = last_sequence([[0, 1, 1]], packed=False)
        try:
            after_one, after_another = (last_sequence([first, [0, 1, 1]], True) for first in ([1, 0], [0, 1]))
        except (AttributeError, TypeError, ValueError, RuntimeError):
            return False
        scale = float(alone.abs().max())
        mixing, drift = (float((after_one - other).abs().max()) / scale for other in (after_another, alone))
        return mixing < 1e-6 and drift < 1e-4


def microbatches(lengths: Sequence[int] | np.ndarray, budget: int) -> Iterator[slice]:
    """Cut consecutive sequences into runs of at most `budget` tokens. A longer one runs alone."""
    start = tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > budget:
            yield slice(start, index)
            start, tokens = index, 0
        tokens += length
    if tokens:
        yield slice(start, len(lengths))
