"""Prompts as text or as chat messages, from the spellings that datasets use."""

import ast
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Prompt = str | list[Message]

_MESSAGES = re.compile(r"""\[\s*\{(?=.*["'](role|from)["']\s*:)\s*["'](role|content|from|value)["']""", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ASSISTANT_TURN = re.compile(r"\n\n?(Assistant|ASSISTANT):|<\|im_start\|>assistant\n|<\|assistant\|>\n?|\[/INST\]")


def as_prompt(value: Any) -> Prompt:
    """Text, or a list of `{role, content}`. Missing is empty; anything else raises ValueError."""
    if isinstance(value, str):
        return _spelled_out_messages(value) if value.startswith("[") and _MESSAGES.match(value) else value
    if value is None or value != value:  # NaN is how data frames write a missing value
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list):
        return [_as_message(item) for item in value]
    if isinstance(value, Mapping) and value.keys() & {"role", "from"}:
        return [_as_message(value)]
    raise ValueError(f"expected text or a list of chat messages, but found {str(value)[:60]}")


def _spelled_out_messages(text: str) -> list[Message]:
    """In a table's cell, messages are written as JSON; or by pandas, as Python."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return [_as_message(item) for item in parse(text)]
    raise ValueError("this looks like a list of chat messages, but it is not valid JSON")


def from_history(history: Any) -> list[Message]:
    """Alpaca's earlier turns: [[question, answer], ...]."""
    if not isinstance(history, list) or not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        raise ValueError("history must be a list of [question, answer] pairs")
    turns = (turn for exchange in history for turn in zip(("user", "assistant"), exchange, strict=True))
    return [_as_message({"role": role, "content": content}) for role, content in turns]


def _as_message(item: Any) -> Message:
    if not isinstance(item, Mapping):
        raise ValueError(f"a chat message needs a role and content, but found {str(item)[:60]!r}")
    fields = {str(key).casefold(): value for key, value in item.items() if value is not None}
    role, content = (
        fields.pop("role", fields.pop("from", None)),
        fields.pop("content", fields.pop("value", None)),
    )
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("text") for part in content):
        content = "".join(part["text"] for part in content)
    if content is None and "tool_calls" in fields:
        content = ""
    if not isinstance(role, str) or not isinstance(content, str):
        raise ValueError(f"a chat message needs a role and text content, but found {str(item)[:60]}")
    return {"role": _ROLES.get(role.casefold(), role.casefold()), "content": content, **fields}


def is_blank(prompt: Prompt) -> bool:
    return not prompt or (prompt.isspace() if isinstance(prompt, str) else not plain_text(prompt).strip())


def as_chat(prompt: Prompt, system: str | None = None) -> list[Message]:
    """A text becomes one user turn. `system` opens the conversation, unless it has a system turn."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system and not (messages and messages[0]["role"] == "system"):
        return [{"role": "system", "content": system}, *messages]
    return messages


def with_reply(prompt: Prompt, completion: str) -> Prompt:
    if isinstance(prompt, str):
        return prompt + completion
    return [*prompt, {"role": "assistant", "content": completion}]


def plain_text(prompt: Prompt) -> str:
    """For readers that have no chat template: the turns, a blank line apart."""
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)


def without_reply(messages: list[Message]) -> list[Message]:
    while messages and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return messages


def shared_prompt(chosen: Prompt, rejected: Prompt) -> Prompt:
    """The prompt inside both sides of a pair: everything up to the last assistant turn that they share."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        if turns := list(_ASSISTANT_TURN.finditer(common)):
            return common[: turns[-1].end()]
        return common[: max(common.rfind(" "), common.rfind("\n"), 0)]
    if isinstance(chosen, str) or isinstance(rejected, str):
        raise ValueError("one side of the pair is text and the other is chat messages")
    turns = range(min(len(chosen), len(rejected)))
    replies = [at for at in turns if chosen[at]["role"] == "assistant" and chosen[:at] == rejected[:at]]
    if not replies:
        raise ValueError("the two conversations don't share a prompt that an assistant turn follows")
    return chosen[: replies[-1]]
