"""What stands in for the policy in an audit that has none."""

import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace

from ...data.conversations import Prompt, plain_text
from ...data.thoughts import opened_thought


class NoPolicy:
    """Scorers are given token ids, which some count and some decode. These are of pieces about a token long."""

    bundles = ()
    stop_ids = ()

    def __init__(self) -> None:
        self._ids: dict[str, int] = {}

    def tokenizer(self) -> SimpleNamespace:
        return SimpleNamespace(chat_template=None)

    def decoder(self) -> Callable[[Sequence[int]], str]:
        return self._text

    def continuation(self, opening: str, text: str) -> list[int]:
        return [self._ids.setdefault(piece, len(self._ids)) for piece in re.findall(r"(?s) ?[^\W\d]{1,6}|.", text)]

    def prompt_ids(self, prompt: Prompt) -> tuple[list[int], bool]:
        return self.continuation("", plain_text(prompt)), False

    def opened_thought(self, prompt_ids: list[int]) -> str:
        return opened_thought(self._text(prompt_ids))

    def _text(self, ids: Sequence[int]) -> str:
        pieces = list(self._ids)
        return "".join(pieces[number] for number in ids)
