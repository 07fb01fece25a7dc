"""Find prompts, demonstrations and preference pairs in rows, whichever layout they follow."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from ..config.errors import InputError
from ..config.sections import DataSource
from ..config.supervised import DemonstrationSource, PairSource
from .chat_columns import KTO_COLUMNS, WEIGHT_COLUMNS, Chat, ChatColumns
from .columns import (
    CHOSEN_COLUMNS,
    COMPLETION_COLUMNS,
    CONVERSATION_COLUMNS,
    KNOWN_COLUMNS,
    PROMPT_COLUMNS,
    PROMPT_OR_TEXT,
    holds_prompts,
    prompt_column,
    prompt_reader,
)
from .conversations import Prompt, as_chat, as_prompt, is_begun, is_blank, with_reply, with_reply_begun, without_reply
from .marks import is_learned, unlearned_spans
from .messages import REASONING_FIELDS, Message, as_messages, check_arguments, message_text, reasoning
from .pairs import Pair, PairReader, repeats_the_prompt
from .readers import read_rows
from .rows import Row, Rows, value_at

log = logging.getLogger(__name__)

Example = TypeVar("Example")


class Demonstration(NamedTuple):
    prompt: Prompt
    completion: str | Message  # a whole turn, if there is more to it than its content

    @property
    def completion_text(self) -> str:
        return self.completion if isinstance(self.completion, str) else message_text(self.completion)


def load_rows(source: DataSource, *named: str | None) -> Rows:
    """`named` are the columns that the settings name, if any."""
    rows = read_rows(source, [name for name in named if name] or KNOWN_COLUMNS)
    return Rows.joined([_with_instances(file) for _, file in rows.files])


def _with_instances(rows: Rows) -> Rows:
    """Self-Instruct nests Alpaca's input and output under `instances`; each instance becomes a row."""
    if not (rows.find(["instruction"]) and (column := rows.find(["instances"]))):
        return rows
    cells = (value_at(row, column) for row in rows.rows)
    nested = [
        (index, {**row, **instance} if isinstance(instance, dict) else row)
        for index, (row, cell) in enumerate(zip(rows.rows, cells, strict=True))
        for instance in (cell if isinstance(cell, list) and cell else [None])
    ]
    lines = rows.lines and [rows.lines[index] for index, _ in nested]
    return Rows(rows.name, [row for _, row in nested], lines)


def read_prompts(
    rows: Rows, column: str | None, setting: str, chat: Chat, may_be_blank: bool = False
) -> list[tuple[int, Prompt]]:
    """Each prompt with the index of its row. A closing assistant turn begins a prompt's reply, and is a conversation's.

    They may be blank, and their column missing, if an environment will add to them.
    """
    return _by_file(rows, lambda file: _prompts(file, column, setting, chat, may_be_blank))


def _prompts(rows: Rows, column: str | None, setting: str, chat: Chat, may_be_blank: bool) -> list[tuple[int, Prompt]]:
    path = read = None
    if may_be_blank and not column and not rows.find(PROMPT_OR_TEXT):
        if rows.columns:
            log.info(
                "%s has no prompt column, so reset must give the text. It gets: %s.", rows.name, ", ".join(rows.columns)
            )
    elif not column and _has_prompts_only_in_pairs(rows):
        read = PairReader(rows, PairSource(rows=()), setting)
    else:
        read = prompt_reader(rows, path := prompt_column(rows, column, setting))
    columns, is_prompt = ChatColumns(rows, chat, path), bool(path and holds_prompts(path))
    is_usual = not path or str(path[-1]).casefold() in CONVERSATION_COLUMNS

    def prompt_in(index: int, row: Row) -> Prompt | None:
        found = read(row) if read else ""
        prompt = found.prompt if isinstance(found, Pair) else found
        if isinstance(given := prompt, list):
            prompt = without_reply(as_chat(with_reply_begun(given)) if is_prompt else given)
            if not is_usual and not is_blank(given[len(prompt) :]):
                cure = "only text can be continued" if is_prompt else 'to continue it, give it "prefix": true'
                columns.warn(index, f"the closing assistant turn is left out, as the reply to sample; {cure}")
        return None if is_blank(prompt) and not may_be_blank else columns.attach(index, prompt or "")

    return _collect(rows, prompt_in, "no prompt")


def say_prompt_column(rows: Rows, column: str | None, setting: str) -> None:
    """Name the column that `read_prompts` takes, if it had a choice and the name leaves any doubt."""
    for file in {tuple(file.columns): file for _, file in rows.files}.values():
        is_chosen = not column and len(file.columns) > 1 and not _has_prompts_only_in_pairs(file)
        if is_chosen and (path := file.find(PROMPT_OR_TEXT)) and path[0] != "prompt":
            where = f"the column {path[0]} of {file.name}"
            notice = {"notice": ("prompts", where)}
            log.info("The prompts come from %s. To use another, set %s.column.", where, setting, extra=notice)


def _has_prompts_only_in_pairs(rows: Rows) -> bool:
    return not rows.find(PROMPT_COLUMNS) and bool(rows.find(CHOSEN_COLUMNS))


def read_demonstrations(
    rows: Rows, source: DemonstrationSource, setting: str, chat: Chat, skipped: Counter[str] | None = None
) -> list[list[Demonstration]]:
    """For each row, what to learn from it: a conversation gives one demonstration per assistant turn.

    The rows and the turns that are marked as not to be learned are counted in `skipped`.
    """
    counts = Counter[str]() if skipped is None else skipped
    return [found for _, found in _by_file(rows, lambda file: _demonstrations(file, source, setting, chat, counts))]


def _demonstrations(
    rows: Rows, source: DemonstrationSource, setting: str, chat: Chat, skipped: Counter[str]
) -> list[tuple[int, list[Demonstration]]]:
    reply = None
    if source.completion or rows.find(COMPLETION_COLUMNS):
        reply = rows.require("completion", f"{setting}.completion", source.completion, COMPLETION_COLUMNS)
    whole = None if reply or source.column else rows.find([*CONVERSATION_COLUMNS, "text"])
    column = whole or prompt_column(rows, source.column, setting)
    read, columns = prompt_reader(rows, column), ChatColumns(rows, chat, column, reply)
    if not reply and not whole:
        if not source.column:
            rows.require("completion", f"{setting}.completion", None, COMPLETION_COLUMNS, PROMPT_COLUMNS)
        log.warning(
            "With no completion column, all of %s is learned. To name one: %s.completion", source.column, setting
        )
    marked = columns.marked_rows([*WEIGHT_COLUMNS, *KTO_COLUMNS])
    skipped["rows"] += len(marked)
    columns.warn_if_present(REASONING_FIELDS[1:], "to learn it, name it reasoning_content")
    may_be_begun = bool(reply) and holds_prompts(column)

    def demonstrations_in(index: int, row: Row) -> list[Demonstration] | None:
        if index in marked:
            return None
        prompt, completion = read(row), as_prompt(value_at(row, reply)) if reply else None
        if isinstance(prompt, str) and completion is None:
            columns.warn_of_no_turns(index)
            return None if is_blank(prompt) else [Demonstration("", prompt)]
        prompt, turn = with_reply_begun(prompt) if may_be_begun else prompt, None
        if beside := columns.reply_fields(index):
            if isinstance(completion, str) and (chat.is_on or chat.is_auto or isinstance(prompt, list)):
                [turn] = completion = as_messages([{"role": "assistant", "content": completion, **beside}])
            else:
                columns.warn(index, f"the {next(iter(beside))} column needs chat=true, and a completion that is text")
        for turns in (prompt, completion):
            columns.check_marks(index, turns if isinstance(turns, list) else [])
        # With `chat=auto`, a plain prompt stays text until the model is known.
        found = [
            Demonstration(columns.attach(index, prompt if turn else each.prompt), each.completion)
            for each in _replies(prompt, completion, skipped)
        ]
        return [each for each in found if each.prompt and each.completion_text.strip()] or None

    return _collect(rows, demonstrations_in, "nothing to learn")


def _replies(prompt: Prompt, reply: Prompt | None, skipped: Counter[str]) -> Iterator[Demonstration]:
    if isinstance(reply, list) and repeats_the_prompt(reply):
        prompt, reply = reply, None
    if is_blank(prompt):
        return
    opening = as_chat(prompt)
    if isinstance(reply, str) and without_reply(opening) == opening:
        yield Demonstration(prompt, reply)
        return
    added = reply if isinstance(reply, list) else []
    messages = [*opening, *added]
    for at in range(len(opening) if added else 0, len(messages)):
        if (turn := messages[at])["role"] != "assistant" or is_begun(turn):
            continue
        if not is_learned(turn):
            skipped["turns"] += 1
            continue
        check_arguments(turn)
        has_more = reasoning(turn) or turn.get("tool_calls") or unlearned_spans(turn)
        yield Demonstration(messages[:at], turn if has_more else turn["content"])


def read_pairs(rows: Rows, source: PairSource, setting: str, chat: Chat) -> list[tuple[int, Pair]]:
    """Each pair with the index of its row."""
    return _by_file(rows, lambda file: _pairs(file, source, setting, chat))


def _pairs(rows: Rows, source: PairSource, setting: str, chat: Chat) -> list[tuple[int, Pair]]:
    read = PairReader(rows, source, setting)
    columns = ChatColumns(rows, chat, read.prompt_column)
    marked = columns.marked_rows(WEIGHT_COLUMNS)

    def pair_in(index: int, row: Row) -> Pair | None:
        prompt, *sides = read(row)
        chosen, rejected = (side[len(prompt) :] for side in sides)
        if index in marked or chosen == rejected or is_blank(chosen) or is_blank(rejected):
            return None
        opening = columns.attach(index, prompt)
        return Pair(opening, with_reply(opening, chosen), with_reply(opening, rejected))

    return _collect(rows, pair_in, "no prompt, an empty side or two equal sides" + (", or no weight" if marked else ""))


def _by_file(rows: Rows, read: Callable[[Rows], list[tuple[int, Example]]]) -> list[tuple[int, Example]]:
    return [(start + index, example) for start, file in rows.files for index, example in read(file)]


def _collect(rows: Rows, read: Callable[[int, Row], Example | None], skipped_for: str) -> list[tuple[int, Example]]:
    examples: list[tuple[int, Example]] = []
    skipped: list[int] = []
    for index, row in enumerate(rows.rows):
        try:
            found = read(index, row)
        except ValueError as error:
            raise rows.error(index, str(error)) from None
        if found is None:
            skipped.append(index)
        else:
            examples.append((index, found))
    if not examples:
        raise InputError(f"{rows.name} is empty: every row has {skipped_for}.")
    if skipped:
        first = rows.error(skipped[0], skipped_for)
        log.warning("Skipped %d of %d rows. The first is %s", len(skipped), len(rows.rows), first)
    return examples
