"""The token ids that follow a turn of the policy's: tools' results or a user's turn, and the next generation prompt.

The conversation so far is never rendered again, since a template may rewrite old turns. A short stand-in is
rendered instead, and only what follows its assistant turn is taken.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ...config.errors import InputError
from ...data.conversations import Prompt, with_turns
from ...data.messages import Message
from ...models.chat_template import render_chat
from ...models.text import PolicyTokenizer, encode

_TURN, _OBSERVATION, _SPLIT = "kleash0turn", "kleash0observation", "kleash0split"


class ObservationWriter:
    def __init__(self, tokenizer: PolicyTokenizer, limit: int) -> None:
        """`limit` is for the tokens of each observation."""
        self._policy, self._tokenizer, self._limit = tokenizer, tokenizer.tokenizer, limit
        added, template = self._tokenizer.added_tokens_decoder.values(), str(self._tokenizer.chat_template)
        markup = [
            token.content
            for token in added
            if len(token.content.strip()) > 1 and token.special | (token.content in template)
        ]
        stops = [str(self._tokenizer.convert_ids_to_tokens(token)) for token in tokenizer.stop_ids]
        self._stop, self._markup = _any_of(stops), _any_of([*markup, _TURN, _OBSERVATION, _SPLIT])

    def shortened(self, prompt: Prompt, text: str) -> str:
        """Its start, if it is too long."""
        ids = self._ids(text if isinstance(self._policy.as_read(prompt), str) else self._as_text(text))
        return text if len(ids) <= self._limit else self._policy.written([], ids[: self._limit])

    def context(self, prompt: Prompt, turn: list[int], observations: Sequence[Message]) -> list[int]:
        """If the policy did not close its `turn` with a stop token, the template's closing comes first."""
        if isinstance(prompt := self._policy.as_read(prompt), str):
            return self._policy.vocabulary.checked(self._ids("".join(message["content"] for message in observations)))
        closing, skipped, calls = self._closing(prompt, observations)
        as_text = [message | {"content": self._as_text(message["content"])} for message in observations]
        first, *rest = (closing + _after_turn(self._policy, prompt, as_text, calls)[skipped:]).split(_SPLIT)
        for stop in () if closing else self._policy.stop_strings:  # a template may close a turn in words
            first = first.removeprefix(stop) if stop in self._policy.written([], turn) else first
        ids = self._tokenizer.encode(first, add_special_tokens=False, verbose=False) if closing else self._ids(first)
        ids += [token for piece in rest for token in self._ids(piece)]
        if closing and turn[-1] in self._policy.stop_ids:
            del ids[: ids.index(self._tokenizer.convert_tokens_to_ids(closing)) + 1]  # pyright: ignore[reportArgumentType]
        return self._policy.vocabulary.checked(ids)

    def whole(self, messages: list[Message]) -> list[int]:
        """A conversation that continues no other. Users' turns and tools' results may quote anything, so stay text."""
        turns = [
            turn if turn["role"] in ("system", "assistant") else turn | {"content": self._as_text(turn["content"])}
            for turn in messages
        ]
        opening, *rest = render_chat(self._tokenizer, with_turns(messages, turns), True).split(_SPLIT)
        ids = encode(self._tokenizer, opening, None, add_special_tokens=False)[0]
        return self._policy.vocabulary.checked(ids + [token for piece in rest for token in self._ids(piece)])

    def check(self, prompt: list[Message], observation: Message) -> None:
        """Raises InputError if the template can't show it."""
        self._closing(prompt, [observation])

    def _closing(self, prompt: list[Message], observations: Sequence[Message]) -> tuple[str, int, int]:
        """The token that ends the stand-in's turn, if any; where that turn ends; and how many calls it can have."""
        marked = [message | {"content": _OBSERVATION} for message in observations]
        calls, text = sum(message["role"] == "tool" for message in observations), ""
        if calls > 1:
            with suppress(InputError):  # some templates take one call in a turn
                text = _after_turn(self._policy, prompt, marked, calls)
        if not text:
            text = _after_turn(self._policy, prompt, marked, calls := min(calls, 1))
        if _OBSERVATION not in text:
            what = "tools' calls and results" if calls else "a user's turn after the assistant's"
            raise InputError(f"The chat template of {self._tokenizer.name_or_path} can't show {what}.")
        between = text.partition(_OBSERVATION)[0]
        if found := self._stop.search(between) or (not calls and self._markup.match(between)):
            return found[0], found.end(), calls
        alone = _after_turn(self._policy, prompt, marked, calls, is_answered=False) if calls else ""
        return "", len(os.path.commonprefix([between, alone])), calls  # noqa: RUF071

    def _as_text(self, text: str) -> str:
        """A tool's output must not end a turn, or pose as the system, so the model's own tokens in it are split."""
        return self._markup.sub(lambda token: token[0][0] + _SPLIT + token[0][1:], text)

    def _ids(self, text: str) -> list[int]:
        return [token for piece in text.split(_SPLIT) for token in self._policy.continuation("\n", piece)]


def _after_turn(
    policy: PolicyTokenizer,
    prompt: list[Message],
    observations: Sequence[Message],
    calls: int,
    is_answered: bool = True,
) -> str:
    """What the template writes after the stand-in's last word. Empty if it doesn't write that."""
    ids = [f"call{number:05d}" for number in range(len(observations))]  # Mistral's template wants nine characters
    turn: Message = {"role": "assistant", "content": "" if calls else _TURN}
    if calls:
        turn["tool_calls"] = [
            {"id": id, "type": "function", "function": {"name": result["name"], "arguments": {"text": _TURN}}}
            for id, result in zip(ids[:calls], observations, strict=False)
        ]
        observations = [result | {"tool_call_id": id} for id, result in zip(ids, observations, strict=True)]
    turns = [{"role": "user", "content": "?"}, turn, *(observations if is_answered else ())]
    _, found, rest = render_chat(policy.tokenizer, with_turns(prompt, turns), is_answered).rpartition(_TURN)
    return rest if found else ""


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
