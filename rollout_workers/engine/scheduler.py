"""Which requests run, and which pages of the KV pool they hold. It needs no model, no device and no clock."""

import math
from collections import deque

from .generation import Generation, Past
from .pages import PAGE_TOKENS, Pages

MAX_ROWS = 512  # their logits are all held at once


class Scheduler:
    """A row takes pages as it grows. One row always runs, whatever the pool's size."""

    def __init__(self, pool_tokens: int | None, page_tokens: int | None) -> None:
        """A runner with no pages pads its rows to the longest, and takes no new ones until all have ended."""
        self.pages, self._is_paged = Pages(page_tokens or PAGE_TOKENS), page_tokens is not None
        self._most_pages = pool_tokens // self.pages.size if pool_tokens else math.inf
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self._pasts: set[Past] = set()
        self._refills_at = MAX_ROWS

    def admit(self) -> list[Generation]:
        """Start waiting requests in their order, while each row has room for half of what it may still write."""
        if not self.waiting or len(self.running) > self._refills_at:
            return []
        first, growth = len(self.running), sum(map(self._growth, self.running))
        while self.waiting and len(self.running) < MAX_ROWS:
            generation = self.waiting[0]
            self._hold(generation)
            growth += self._growth(generation)
            if self.running and (self.pages.held + growth if self._is_paged else self._padded()) > self._most_pages:
                self._let_go(generation)
                break
            self._pasts.discard(generation.past)
            self.running.append(self.waiting.popleft())
        self._hold_back(bool(self.waiting))
        return self.running[first:]

    def steps(self, most: int) -> int:
        """How many tokens every running row may write before the next look at them, in pages that it now holds.

        If there are too few, the youngest rows go back to waiting, and will be read again.
        """
        steps = min(most, *(generation.tokens_left for generation in self.running))
        for generation in self.running:
            self.pages.extend(generation.pages, generation.cached_tokens + steps)
        while self.pages.held > self._most_pages and len(self.running) > 1:
            self.waiting.appendleft(self.running.pop())
            self._let_go(self.waiting[0])
            self._hold_back(True)
        return steps

    def retire(self) -> list[Generation]:
        """Those that have ended. Half of the pool may keep the pages of sequences that will go on."""
        ended = [generation for generation in self.running if not generation.tokens_left]
        self.running = [generation for generation in self.running if generation.tokens_left]
        for generation in ended:
            generation.past, pages = None, generation.pages
            if generation.may_go_on and self._is_paged:
                count = self.pages.count(generation.cached_tokens)
                if count + sum(len(past.pages) for past in self._pasts) <= self._most_pages / 2:
                    generation.past, generation.pages = Past(generation.cached_tokens, pages[:count]), pages[count:]
                    self._pasts.add(generation.past)
            self.pages.release(generation.pages)
        self._refills_at = self._refills_at if self.running else MAX_ROWS
        return ended

    def forget(self, past: Past) -> None:
        if past in self._pasts:
            self._pasts.remove(past)
            self.pages.release(past.pages)

    def _hold(self, generation: Generation) -> None:
        """The last token is always read, for its logits, so its page is the row's alone."""
        tokens, past = generation.tokens, generation.past
        if past and past in self._pasts:
            generation.pages, generation.known = list(past.pages), past.tokens
        else:
            generation.past, (generation.pages, generation.known) = None, self.pages.share(tokens[:-1])
        self.pages.extend(generation.pages, len(tokens))

    def _let_go(self, generation: Generation) -> None:
        past = generation.past
        self.pages.release(generation.pages[len(past.pages) if past and past in self._pasts else 0 :])
        generation.pages = []

    def _hold_back(self, is_full: bool) -> None:
        """A prefill holds up all the running rows, so in a full pool it waits until an eighth of them have ended."""
        self._refills_at = 0 if not self._is_paged else len(self.running) * 7 // 8 if is_full else MAX_ROWS

    def _growth(self, generation: Generation) -> float:
        return generation.tokens_left / 2 / self.pages.size

    def _padded(self) -> int:
        """The pages' worth that the running rows and the next would take."""
        rows = [*self.running, self.waiting[0]]
        return len(rows) * self.pages.count(max(len(row.prefix) + len(row.draws) for row in rows))
