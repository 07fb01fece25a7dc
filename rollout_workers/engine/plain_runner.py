"""The plain way to decode, for a model that can't use the KV pool: a left-padded batch and transformers' own cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...config.train import Sampling
from ...models.compute import to_device
from ...models.policy import Policy
from .generation import Generation
from .sampling import draw


class PlainRunner:
    """Rows leave the batch as they end, but none can join it."""

    page_tokens = None
    most_steps = 1

    def __init__(self, policy: Policy, sampling: Sampling) -> None:
        self._policy, self._sampling, self._device = policy, sampling, policy.model.device
        self._cache: Any = None
        self._mask = torch.empty(0)
        self._rows: dict[Generation, int] = {}  # of the cache

    def prefill(self, generations: Sequence[Generation]) -> np.ndarray:
        self._cache, prefixes = None, [tuple(generation.tokens) for generation in generations]
        distinct = {prefix: row for row, prefix in enumerate(dict.fromkeys(prefixes))}
        rows = [torch.tensor(prefix) for prefix in distinct]
        ids, self._mask = (
            pad_sequence(parts, batch_first=True, padding_side="left").to(self._device)
            for parts in (rows, [torch.ones_like(row) for row in rows])
        )
        logits, hidden = self._forward(ids)
        self._keep(generations, sources := [distinct[prefix] for prefix in prefixes])
        return self._draw(generations, logits[sources], hidden[sources])

    def decode(self, generations: Sequence[Generation], steps: int) -> np.ndarray:
        self._keep(generations, [self._rows[generation] for generation in generations])
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        ids = to_device(np.array([generation.ids[-1:] for generation in generations]), self._device)
        return self._draw(generations, *self._forward(ids))

    def rest(self) -> None:
        self._cache, self._rows = None, {}

    def _keep(self, generations: Sequence[Generation], sources: list[int]) -> None:
        self._rows = {generation: row for row, generation in enumerate(generations)}
        if sources != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(sources, device=self._device))
            self._mask = self._mask[sources]

    def _forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        positions = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with self._policy.trunk.own_attention():
            output, hidden = self._policy.run(
                input_ids=ids,
                attention_mask=self._mask,
                position_ids=positions,
                cache=self._cache,
                use_cache=True,
                logits_to_keep=1,
            )
        self._cache = output.cache
        return output.logits[:, -1], hidden[:, -1]

    def _draw(self, generations: Sequence[Generation], logits: Tensor, hidden: Tensor) -> np.ndarray:
        uniform = to_device(np.concatenate([generation.next_draws(1) for generation in generations]), self._device)
        return draw(self._policy, logits, hidden, uniform, self._sampling).cpu().numpy()[None]
