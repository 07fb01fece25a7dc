"""Find prompts, demonstrations and preference pairs in rows, whichever layout they follow."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from ..config.errors import InputError
from ..config.supervised import DemonstrationSource, PairSource
from .conversations import Prompt, as_chat, as_prompt, from_history, is_blank, shared_prompt, with_reply, without_reply
from .rows import ColumnPath, Row, Rows, folded, value_at

log = logging.getLogger(__name__)

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (
    *("prompt", "prompts", *CONVERSATION_COLUMNS),
    *("instruction", "question", "query", "problem", "input"),
)
COMPLETION_COLUMNS = ("completion", "response", "output", "answer", "solution", "target")
CHOSEN_COLUMNS = ("chosen", "chosen_response", "preferred")
REJECTED_COLUMNS = ("rejected", "rejected_response", "dispreferred")
ANSWER_COLUMNS = ("answer", "ground_truth", "reward_model.ground_truth", "solution", "label", "target")
KNOWN_COLUMNS = (*PROMPT_COLUMNS, *COMPLETION_COLUMNS, *CHOSEN_COLUMNS, *REJECTED_COLUMNS, "text")

Example = TypeVar("Example")


class Demonstration(NamedTuple):
    prompt: Prompt
    completion: str


class Pair(NamedTuple):
    """Two whole texts or conversations that start with `prompt`."""

    prompt: Prompt
    chosen: Prompt
    rejected: Prompt


class Chat(NamedTuple):
    """Whether plain prompts become user turns, and the system turn that opens each conversation."""

    enabled: bool = False
    system: str | None = None

    def apply(self, prompt: Prompt) -> Prompt:
        return as_chat(prompt, self.system) if self.enabled or self.system else prompt


def flattened(rows: Rows) -> Rows:
    """Self-Instruct nests Alpaca's input and output under `instances`; each instance becomes a row."""
    if not {"instruction", "instances"} <= set(rows.columns):
        return rows
    nested = [
        (index, {**row, **instance} if isinstance(instance, dict) else row)
        for index, row in enumerate(rows.rows)
        for instance in (row.get("instances") if isinstance(row.get("instances"), list) else None) or [None]
    ]
    lines = rows.lines and [rows.lines[index] for index, _ in nested]
    return Rows(rows.name, [row for _, row in nested], lines)


def read_prompts(rows: Rows, column: str | None, setting: str, chat: Chat) -> list[tuple[int, Prompt]]:
    """Each prompt with the index of its row. A conversation's closing assistant turn is not part of it."""
    if not column and not rows.find(PROMPT_COLUMNS) and rows.find(CHOSEN_COLUMNS):
        read = _pair_reader(rows, PairSource(rows=()), setting, chat)
    else:
        read = _prompt_reader(
            rows, rows.require("prompt", f"{setting}.column", column, [*PROMPT_COLUMNS, "text"]), chat
        )

    def prompts(index: int, row: Row) -> list[tuple[int, Prompt]]:
        prompt = found.prompt if isinstance(found := read(row), Pair) else found
        prompt = prompt if isinstance(prompt, str) else without_reply(prompt)
        return [] if is_blank(prompt) else [(index, chat.apply(prompt))]

    return _collect(rows, prompts, "no prompt")


def read_demonstrations(rows: Rows, source: DemonstrationSource, setting: str, chat: Chat) -> list[list[Demonstration]]:
    """For each row, what to learn from it: a conversation gives one demonstration per assistant turn."""
    reply = None
    if source.completion or rows.find(COMPLETION_COLUMNS):
        reply = rows.require("completion", f"{setting}.completion", source.completion, COMPLETION_COLUMNS)
    whole = None if reply or source.column else rows.find([*CONVERSATION_COLUMNS, "text"])
    column = whole or rows.require("prompt", f"{setting}.column", source.column, [*PROMPT_COLUMNS, "text"])
    read = _prompt_reader(rows, column, chat)
    if not reply and not whole:
        if not source.column:
            rows.require("completion", f"{setting}.completion", None, COMPLETION_COLUMNS)
        log.warning(
            "With no completion column, all of %s is learned. To name one: %s.completion", source.column, setting
        )

    def demonstrations(_: int, row: Row) -> list[list[Demonstration]]:
        found = _demonstrations(read(row), as_prompt(value_at(row, reply)) if reply else None, chat)
        kept = [demonstration for demonstration in found if demonstration.completion.strip()]
        return [kept] if kept else []

    return _collect(rows, demonstrations, "nothing to learn")


def _demonstrations(prompt: Prompt, reply: Prompt | None, chat: Chat) -> Iterator[Demonstration]:
    if isinstance(reply, str) and not (isinstance(prompt, list) and without_reply(prompt) != prompt):
        if not is_blank(prompt):
            yield Demonstration(chat.apply(prompt), reply)
    elif reply is None and isinstance(prompt, str):
        yield Demonstration("", prompt)
    elif isinstance(reply, list) and reply and reply[0]["role"] != "assistant":  # it repeats the prompt
        yield from _demonstrations(reply, None, chat)
    else:
        opening = as_chat(prompt, chat.system)
        added = reply if isinstance(reply, list) else []
        messages = [*opening, *added]
        for turn in range(len(opening) if added else 1, len(messages)):
            if messages[turn]["role"] == "assistant":
                yield Demonstration(messages[:turn], messages[turn]["content"])


def read_pairs(rows: Rows, source: PairSource, setting: str, chat: Chat) -> list[Pair]:
    read = _pair_reader(rows, source, setting, chat)

    def pairs(_: int, row: Row) -> list[Pair]:
        prompt, *sides = read(row)
        if sides[0] == sides[1] or any(is_blank(side[len(prompt) :]) for side in sides):
            return []
        opening = chat.apply(prompt)
        return [Pair(opening, *(_continued(opening, side[len(prompt) :]) for side in sides))]

    return _collect(rows, pairs, "an empty side or two equal sides")


def _pair_reader(rows: Rows, source: PairSource, setting: str, chat: Chat) -> Callable[[Row], Pair]:
    columns = (
        rows.require("chosen", f"{setting}.chosen", source.chosen, CHOSEN_COLUMNS),
        rows.require("rejected", f"{setting}.rejected", source.rejected, REJECTED_COLUMNS),
    )
    read_prompt = None
    if source.column or rows.find(PROMPT_COLUMNS):
        read_prompt = _prompt_reader(
            rows, rows.require("prompt", f"{setting}.column", source.column, PROMPT_COLUMNS), chat
        )

    def read(row: Row) -> Pair:
        chosen, rejected = (as_prompt(value_at(row, column)) for column in columns)
        if not chosen or not rejected:
            return Pair("", "", "")
        prompt = read_prompt(row) if read_prompt else ""
        if not prompt or (isinstance(chosen, list) and chosen[0]["role"] != "assistant"):
            return Pair(shared_prompt(chosen, rejected), chosen, rejected)
        if isinstance(prompt, str) and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
            return Pair(prompt, chosen, rejected)
        if isinstance(chosen, list) or isinstance(rejected, list):
            prompt = as_chat(prompt)
        return Pair(prompt, _continued(prompt, chosen), _continued(prompt, rejected))

    return read


def _continued(prompt: Prompt, reply: Prompt) -> Prompt:
    return with_reply(prompt, reply) if isinstance(reply, str) else [*as_chat(prompt), *reply]


def _prompt_reader(rows: Rows, column: ColumnPath, chat: Chat) -> Callable[[Row], Prompt]:
    # Alpaca splits a prompt into an instruction and its input. Dolly calls that input "context".
    is_alpaca = folded(str(column[0])) == "instruction"
    extra = rows.find(["input", "context"]) if is_alpaca else None
    system, history = rows.find(["system"]), rows.find(["history"]) if is_alpaca else None
    is_chat = chat.enabled or bool(chat.system)
    if (system or history) and not is_chat and isinstance(value_at(rows.rows[0], column), str):
        log.warning("%s has a system or history column, which plain-text prompts leave out. Set chat=true.", rows.name)

    def read(row: Row) -> Prompt:
        prompt = as_prompt(value_at(row, column))
        if extra and isinstance(prompt, str) and not is_blank(more := as_prompt(value_at(row, extra))):
            prompt = f"{prompt}\n\n{more}"
        if not (system or history) or is_blank(prompt) or not (is_chat or isinstance(prompt, list)):
            return prompt
        earlier = from_history(value_at(row, history) or []) if history else []
        opening = value_at(row, system) if system else None
        return as_chat([*earlier, *as_chat(prompt)], opening if isinstance(opening, str) else None)

    return read


def _collect(rows: Rows, read: Callable[[int, Row], Iterable[Example]], skipped_for: str) -> list[Example]:
    examples: list[Any] = []
    skipped: list[int] = []
    for index, row in enumerate(rows.rows):
        try:
            found = read(index, row)
        except ValueError as error:
            raise rows.error(index, str(error)) from None
        if found:
            examples.extend(found)
        else:
            skipped.append(index)
    if not examples:
        raise InputError(f"{rows.name} is empty: every row has {skipped_for}.")
    if skipped:
        first = rows.error(skipped[0], skipped_for)
        log.warning("Skipped %d of %d rows. The first is %s", len(skipped), len(rows.rows), first)
    return examples
