"""A checkable instruction: one short sentence that uses the word which the prompt names."""

import re

_ONE_SENTENCE = re.compile(r"[A-Z][A-Za-z' ,-]*[.!]")
_ABOUT_THE_TASK = {"word", "sentence", "write"}


def follows_instruction(completions: list[list[dict[str, str]]], word: list[str], **_: object) -> list[float]:
    """`word` is a column of the prompts. Each row names another, so no constant reply can succeed."""
    return [float(_is_right(reply["content"].strip(), name)) for (reply,), name in zip(completions, word, strict=True)]


def _is_right(text: str, word: str) -> bool:
    words = re.findall(r"[a-z']+", text.lower())
    is_short_sentence = _ONE_SENTENCE.fullmatch(text) is not None and 3 <= len(words) <= 10
    return is_short_sentence and (word in words or f"{word}s" in words) and not _ABOUT_THE_TASK.intersection(words)
