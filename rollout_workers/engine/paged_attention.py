"""Attention for one new token in each row. A page is read where it lies, once for all the rows that hold it.

Pages with about as many readers form a *shelf*: neighbours in the pool, which one batched product reads. Each row
then gathers its scores from all its pages for an ordinary softmax. No shape depends on a tensor's values, so a CUDA
graph can replay it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .kv_pool import KVPool
from .pages import Page


class Reads(NamedTuple):
    """One decode step's map of the pool. A *read* is one row's use of one page; they are counted shelf by shelf."""

    places: np.ndarray  # [rows, most pages]: of each row's pages
    numbers: np.ndarray  # [rows, most pages]: of the read of each
    shelves: list[np.ndarray]  # each [pages, most readers]: where each of its reads stands in those two, flattened

    @staticmethod
    def arranged(pool: KVPool, rows: Sequence[Sequence[Page]], rounded: Callable[[int], int] = int) -> "Reads":
        """Moves the pages onto their shelves. Each size but the number of rows is padded to what `rounded` gives."""
        width, readers, tiers = rounded(max(map(len, rows))), defaultdict(list), defaultdict(list)
        for row, pages in enumerate(rows):
            for entry, page in enumerate(pages, row * width):
                readers[page].append(entry)
        for page, entries in readers.items():
            tiers[((len(entries) - 1).bit_length() + 2) // 3].append(page)  # for 1 reader, up to 8, up to 64…
        regions, end = [], 0
        for _, pages in sorted(tiers.items(), reverse=True):  # the shelf that grows comes last
            regions.append((range(end, end := end + rounded(len(pages))), pages))
        pool.arrange(readers, regions)

        (places, numbers), shelves, reads = np.zeros((2, len(rows) * width), np.int64), [], 0
        for span, pages in regions:
            counts = np.array([len(readers[page]) for page in pages])
            shelf = np.zeros((len(span), rounded(int(counts.max()))), np.int64)
            entries = np.array([entry for page in pages for entry in readers[page]])
            places[entries] = np.repeat([page.place for page in pages], counts)
            ranks = np.arange(len(entries)) - np.repeat(counts.cumsum() - counts, counts)
            on_shelf = (places[entries] - span.start) * shelf.shape[1] + ranks
            shelf.flat[on_shelf], numbers[entries] = entries, reads + on_shelf
            shelves.append(shelf)
            reads += shelf.size
        return Reads(places.reshape(-1, width), numbers.reshape(-1, width), shelves)


class PagedAttention:
    def __init__(
        self, positions: Tensor, numbers: Tensor, shelves: Sequence[Tensor], scores: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """`numbers` and `shelves` are those of `Reads`. What all layers share is worked out once."""
        self._positions, self._numbers, self._shelves, self._scores = positions, numbers, shelves, scores
        self._sizes = [len(shelf) for shelf in shelves]
        self._indices, self._masks = cache(self._indices_for), cache(self._masks_for)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
        """`keys` and `values` are the pool's tensors."""
        (rows, heads, width), (_, key_heads, page_tokens, _) = query.shape, keys.shape
        askers, entries, reads = self._indices(heads, key_heads)
        mask, is_read = self._masks(page_tokens, window, values.dtype)
        shelves = [pool[: sum(self._sizes)].split(self._sizes) for pool in (keys, values)]

        scores = self._on_each(query.reshape(-1, width), askers, [part.mT for part in shelves[0]], self._scores)
        scores = scores.index_select(0, reads).view(rows, heads, -1)
        weights = mask.add(scores, alpha=scale or width**-0.5).softmax(-1).to(values.dtype)
        parts = self._on_each(weights.view(-1, page_tokens), entries, shelves[1], torch.bmm)
        return (parts.index_select(0, reads).view(rows, heads, -1, parts.shape[-1]) * is_read).sum(2)

    @staticmethod
    def _on_each(
        states: Tensor, picks: list[Tensor], shelves: Sequence[Tensor], multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Multiply each page by the states of its readers' heads; [reads × heads, outputs]."""
        products = []
        for picked, shelf in zip(picks, shelves, strict=True):
            pages = shelf.flatten(0, 1)
            left = states.index_select(0, picked).view(len(pages), -1, states.shape[1])
            products.append(multiply(left, pages).flatten(0, 1))
        return torch.cat(products) if len(products) > 1 else products[0]

    def _indices_for(self, heads: int, key_heads: int) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Between a shelf's order, [pages, key heads, readers, heads of each], and the rows', [rows, heads, pages].

        Gives each shelf's places in [rows, heads], its places in the rows' order, and the way back.
        """
        width, device = self._numbers.shape[1], self._numbers.device
        head = torch.arange(heads, device=device).view(key_heads, 1, -1)
        askers, entries, back, end = [], [], [], 0
        for shelf in self._shelves:
            asking = (shelf // width * heads)[:, None, :, None] + head
            askers.append(asking.flatten())
            entries.append((asking * width + (shelf % width)[:, None, :, None]).flatten())
            order = torch.arange(end, end := end + asking.numel(), device=device)
            back.append(order.view_as(asking).transpose(1, 2).reshape(-1, heads))
        return askers, entries, torch.cat(back)[self._numbers].mT.flatten()

    def _masks_for(self, page_tokens: int, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """What is added to each score, [rows, 1, tokens]; and whether a page is read, [rows, 1, pages, 1]."""
        places = torch.arange(self._numbers.shape[1] * page_tokens, device=self._numbers.device)
        distance = self._positions[:, None, None] - places
        is_seen = (distance >= 0) & (distance < window) if window else distance >= 0
        return is_seen.float().log(), (distance[..., ::page_tokens, None] >= 0).to(dtype)
