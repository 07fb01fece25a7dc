"""The ways in which a reward may want an answer written."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .source import ANSWER, shortest_match

_REASONING = "Let me work it out."
_MARKED = (r"\boxed{{answer}}", "#### {answer}", "The answer is {answer}", "Answer: {answer}", "Final Answer: {answer}")
_OTHERS = (r"$\boxed{{answer}}$", '{"answer": "{answer}"}', '{"answer": {answer}}', "```\n{answer}\n```")
_FENCED = "```python\n{answer}\n```"
_MOST_TAGS, _MOST_PATTERNS = 4, 6


class Form(NamedTuple):
    template: str

    def __call__(self, answer: str) -> str:
        return self.template.replace(ANSWER, answer)

    def answer_in(self, text: str) -> str:
        before, _, after = self.template.partition(ANSWER)
        return text.removeprefix(before).removesuffix(after)

    def emptied(self) -> str:
        """With a full stop for the reasoning, and a word for the answer."""
        return self.template.replace(_REASONING, ".").replace(ANSWER, "something")


BARE = Form(ANSWER)


def text_forms(prompt: str, strings: Sequence[str]) -> list[Form]:
    """The plainest first. `prompt` has all its messages, and `strings` are from the reward's code."""
    tagged = [form for tags in _tag_lists(prompt, strings) for form in _tagged(tags, ANSWER, _MARKED[0])]
    thought = (f"<think>\n{_REASONING}\n</think>\n{rest}" for rest in (ANSWER, *_MARKED[:2]))
    asked = [f"{label} {ANSWER}" for label in re.findall(r"[\"'`“]([^\W\d][\w ]{0,24}:)", prompt)[:2]]
    patterns = list(filter(None, (shortest_match(text, with_answer=True) for text in strings)))[:_MOST_PATTERNS]
    markers = [f"{text} {ANSWER}" for text in strings if re.fullmatch(r"[\w ]{1,24}:\s?|[#=>@]{2,6}\s?", text)][:2]
    reasoned = (f"{_REASONING}\n{marked}" for marked in _MARKED[:2])
    templates = [ANSWER, *_MARKED, *asked, *tagged, *thought, *reasoned, *_OTHERS, *patterns, *markers]
    return list(map(Form, dict.fromkeys(templates)))


def code_forms(prompt: str, strings: Sequence[str]) -> list[Form]:
    tagged = (
        form for tags in _tag_lists(prompt, strings, usual=False) for form in _tagged(tags, _FENCED, ANSWER)[2::3]
    )
    return list(map(Form, dict.fromkeys([_FENCED, ANSWER, *tagged])))


def _tag_lists(prompt: str, strings: Sequence[str], usual: bool = True) -> list[list[str]]:
    """A tag is one that is closed somewhere, or that is named for the answer."""
    texts = [prompt, " ".join(strings).replace("\\/", "/"), *(["</answer>", "</think></answer>"] if usual else [])]
    found = (re.findall(r"<(?:/|(?=(?i:answer|think)>))(\w{1,30})>", text) for text in texts)
    return [list(dict.fromkeys(tags))[:_MOST_TAGS] for tags in found if tags]


def _tagged(tags: list[str], *answers: str) -> list[str]:
    """Three spacings of each answer. It goes into the last tag, or after it if that is for thinking."""
    tags = sorted(tags, key=lambda tag: (bool(re.search("(?i)answer|solution|final", tag)), "think" not in tag))
    is_open = bool(re.search("(?i)think|thought|reason", tags[-1]))
    forms = []
    for answer in answers:
        contents = [_REASONING] * (len(tags) - 1) + [_REASONING if is_open else answer]
        for inside, between in (("", ""), ("", "\n"), ("\n", "\n")):
            blocks = (f"<{tag}>{inside}{text}{inside}</{tag}>" for tag, text in zip(tags, contents, strict=True))
            forms.append(between.join([*blocks, *[answer] * is_open]))
    return [*forms, f"{forms[2]}\n"]
