"""The KV pool: for each attention layer, one tensor of keys and one of values, each [pages, heads, tokens, width]."""

from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from ...models.attention import Cache
from ...models.compute import deterministic_algorithms, to_device
from .pages import Page


class KVPool:
    """Its tensors grow with the pages that are held."""

    def __init__(self, page_tokens: int, capacity: int = 0) -> None:
        self.page_tokens, self.capacity = page_tokens, capacity
        self._layers: dict[nn.Module, list[Tensor]] = {}
        self._placed: list[Page] = []

    def release(self, memory_too: bool) -> None:
        """No page is held any more."""
        self._placed = []
        if memory_too:
            self.capacity, self._layers = 0, {}

    def arrange(self, pages: Iterable[Page], regions: Sequence[tuple[range, list[Page]]] = ()) -> None:
        """Give all `pages` a place, and move those of each region into its range. As few as possible move."""
        self._placed = [page for page in dict.fromkeys([*self._placed, *pages]) if page.holders]
        moving: dict[Page, int] = {}
        for places, members in regions:
            taken = {page.place for page in members}
            outside = [page for page in members if page.place not in places]
            moving.update(zip(outside, (place for place in places if place not in taken), strict=False))
        claimed, others = {-1, *moving.values()}, [page for page in self._placed if page not in moving]
        taken = claimed | {page.place for page in others}
        homeless = [page for page in others if page.place in claimed]
        moving.update(zip(homeless, (place for place in count() if place not in taken), strict=False))
        self._grow(max([0, *(place + 1 for place in moving.values()), *(places.stop for places, _ in regions)]))
        self._copy([(page.place, place) for page, place in moving.items() if page.place >= 0])
        for page, place in moving.items():
            page.place = place

    def addresses(self, pages: Sequence[Page], positions: np.ndarray) -> np.ndarray:
        """Where these tokens of a sequence lie; [2, positions], of places and of offsets in them."""
        numbers, offsets = np.divmod(positions, self.page_tokens)
        return np.stack([np.array([page.place for page in pages])[numbers], offsets])

    def for_prefill(self, sources: Tensor, targets: Tensor, known: Tensor) -> Cache:
        """Copies positions of the packed row into the pool. Attention reads the row, and after it those `known`."""

        def cache(layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = self._write(layer, targets, key.index_select(0, sources), value.index_select(0, sources))
            return torch.cat([key, keys[known[0], :, known[1]]]), torch.cat([value, values[known[0], :, known[1]]])

        return cache

    def for_decoding(self, targets: Sequence[Tensor]) -> Cache:
        """Adds one token to each row. Attention reads the pool."""
        return lambda layer, key, value: self._write(layer, targets, key, value)

    def _write(
        self, layer: nn.Module, targets: Tensor | Sequence[Tensor], key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:  # zeros, since even a value that is masked out must be finite
            self._layers[layer] = [
                part.new_zeros(self.capacity, part.shape[1], self.page_tokens, part.shape[2]) for part in (key, value)
            ]
        keys, values = self._layers[layer]
        # No target that is read occurs twice, so the usual kernel is deterministic. torch's stand-in would sort them.
        with deterministic_algorithms(False):
            keys[targets[0], :, targets[1]], values[targets[0], :, targets[1]] = key, value
        return keys, values

    def _grow(self, pages: int) -> None:
        """One tensor at a time, so that little more than the new size is ever held."""
        if pages > self.capacity:
            self.capacity = pages + max(pages // 8, 16)
            for pair in self._layers.values():
                pair[:] = (nn.functional.pad(pool, (0,) * 7 + (self.capacity - len(pool),)) for pool in pair)

    def _copy(self, moves: list[tuple[int, int]]) -> None:
        pools = [pool for pair in self._layers.values() for pool in pair]
        if moves and pools:
            old, new = to_device(np.array(moves).T, pools[0].device)
            with deterministic_algorithms(False):
                for pool in pools:
                    pool.index_copy_(0, new, pool.index_select(0, old))
