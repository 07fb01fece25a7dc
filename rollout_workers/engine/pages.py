"""Who holds which pages of the KV pool. Sequences that open with the same tokens hold the same pages."""

from collections.abc import Sequence
from dataclasses import dataclass

PAGE_TOKENS = 32


@dataclass(eq=False)
class Page:
    content: "tuple[Page | None, tuple[int, ...]] | None" = None  # if it can be shared: the page before, and its tokens
    holders: int = 1
    place: int = -1  # in the pool's tensors, once it has one


class Pages:
    def __init__(self, size: int) -> None:
        self.size, self.held = size, 0
        self._by_content: dict[object, Page] = {}

    def count(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def share(self, tokens: Sequence[int]) -> tuple[list[Page], int]:
        """Hold a page for each full one of `tokens`. Returns them, and how many tokens were there already."""
        pages, known = [], 0
        for end in range(self.size, len(tokens) + 1, self.size):
            content = pages[-1] if pages else None, tuple(tokens[end - self.size : end])
            if page := self._by_content.get(content):
                page.holders, known = page.holders + 1, end
            else:
                page = self._by_content[content] = Page(content)
                self.held += 1
            pages.append(page)
        return pages, known

    def extend(self, pages: list[Page], tokens: int) -> None:
        """With pages that no one else holds, until they have room for `tokens`."""
        while len(pages) * self.size < tokens:
            pages.append(Page())
            self.held += 1

    def release(self, pages: list[Page]) -> None:
        while pages:
            page = pages.pop()
            page.holders -= 1
            if not page.holders:
                self.held -= 1
                self._by_content.pop(page.content, None)
