"""Read a turn of the policy's: what it says, and which tools it calls."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.utils.chat_parsing.response_templates import load_response_template

from ...config.errors import InputError, first_line
from ...data.conversations import Conversation, variables_of
from ...data.messages import Message
from ...models.chat_template import render_chat, reply_text
from ...models.text import PolicyTokenizer
from .call_forms import CALLS, FORMS, PLAIN, THOUGHT
from .turn_parser import TurnParser

UNKNOWN = "unknown"  # the name of a call that has none
_DEEPEST = 64  # brackets in a call; pickling and printing recurse
_HEADER_TOKENS = 32  # at most, of what a template writes before the policy's first word
_TRIAL = {"name": "look_up", "arguments": {"text": "two words", "count": 3}}
_TRIAL_SCHEMA = {"name": "look_up", "parameters": {"properties": {"count": {"type": "integer"}}}}

Schemas = Sequence[dict[str, Any]]


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    fault: str | None = None  # why it can't be run


class Reading(NamedTuple):
    message: Message  # as a scorer gets it
    calls: list[Call]


class CallReader:
    def __init__(self, tokenizer: PolicyTokenizer, schemas: Schemas) -> None:
        """It reads each form in which the chat template's own call is read back. With none, it raises InputError."""
        self._tokenizer, self._schemas, name = tokenizer, list(schemas), tokenizer.tokenizer.name_or_path
        self._stops = {token: str(tokenizer.tokenizer.decode([token])) for token in tokenizer.stop_ids}
        given = getattr(tokenizer.tokenizer, "response_template", None)
        try:
            self._anchor = given and load_response_template(given).start_anchor_re
            fields = given["fields"] if given else PLAIN
            forms = [*(fields | form for form in FORMS), *[fields] * (CALLS in fields)]
            parsers = [TurnParser(form, [*self._stops.values()]) for form in forms]
        except ValueError as error:
            raise InputError(f"The response_template of {name} is not valid: {first_line(error)}") from None
        written, trial = self._trial_text(), [{"function": _TRIAL_SCHEMA}]
        turns = {parser: self._turn(parser, written, trial) for parser in parsers}
        unread = {
            parser: len(message["content"].strip())
            for parser, (message, calls) in turns.items()
            if calls == [Call(**_TRIAL)]
        }
        # The form with bare JSON also finds it inside other forms' tags, but leaves those unread.
        self._parsers = [parser for parser, length in unread.items() if length == min(unread.values())]
        if not self._parsers:
            cause = "its response_template doesn't read that back" if given else "it has no response_template"
            raise InputError(
                f"The chat template of {name} writes a tool call as {written[:200]!r}, and {cause}, so no call would "
                "be run. Save the tokenizer with a response_template for that form: TRL's add_response_schema has many."
            )

    def with_tools(self, schemas: Schemas) -> "CallReader":
        reader = copy.copy(self)
        reader._schemas = list(schemas)
        return reader

    def read(self, prefix: list[int], ids: list[int]) -> Reading:
        """In the form that finds the most calls."""
        header = self._header(prefix)
        text = header + self._tokenizer.written(prefix, ids) + self._stops.get(ids[-1], "")
        turns = (self._turn(parser, text, self._schemas) for parser in self._parsers)
        message, calls = max(turns, key=lambda turn: (sum(not call.fault for call in turn.calls), len(turn.calls)))
        content = message["content"].removeprefix(header)
        for stop in () if calls else self._tokenizer.stop_strings:
            content = content.partition(stop)[0]
        message["content"] = content.strip()
        if formed := [{"name": call.name, "arguments": call.arguments} for call in calls if not call.fault]:
            message["tool_calls"] = [{"type": "function", "function": function} for function in formed]
        return Reading(message, list(map(self._known, calls)))

    def _trial_text(self) -> str:
        prompt = Conversation([{"role": "user", "content": "?"}], {"tools": self._schemas})
        call = {"id": "call00000", "type": "function", "function": _TRIAL}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        opening, text = reply_text(self._tokenizer.tokenizer, prompt, turn)
        return self._header(self._tokenizer.tokenizer.encode(opening, add_special_tokens=False)) + text

    def _header(self, prefix: list[int]) -> str:
        """What the prompt has written of this turn, such as the tag that opens a thought."""
        end = self._tokenizer.tokenizer.decode(prefix[-_HEADER_TOKENS:])
        anchors = list(self._anchor.finditer(end)) if self._anchor else []
        return str(end[anchors[-1].end() :]) if anchors else self._tokenizer.opened_thought(prefix)

    def _turn(self, parser: TurnParser, text: str, schemas: Schemas) -> Reading:
        """A call inside a thought is only thought about. One that is malformed stays in the content."""
        message: Message = {"role": "assistant", "content": ""}
        calls: list[Call] = []
        try:
            parts = list(parser.parts(text))
        except Exception as error:  # a response_template may ask more of a turn, such as a number in some field
            return Reading(message | {"content": self._without_stop(text)}, [_malformed(first_line(error))])
        for field, value in parts:
            found = list(_calls(parser, value, schemas)) if field == CALLS else []
            calls += found
            if field in ("content", THOUGHT) or any(call.fault for call in found):
                message["content"] += self._without_stop(value)
            elif field != CALLS and value:
                message[field] = self._without_stop(value) if isinstance(value, str) else value
        return Reading(message, calls)

    def _without_stop(self, text: str) -> str:
        return next((text.removesuffix(stop) for stop in self._stops.values() if text.endswith(stop)), text)

    def _known(self, call: Call) -> Call:
        names = [str(schema["function"]["name"]) for schema in self._schemas]
        if call.fault or call.name in names:
            return call
        return Call(UNKNOWN, {}, f"There is no tool {call.name[:80]!r}. The tools are: {', '.join(names)}.")


def checked_reader(tokenizer: PolicyTokenizer, prompt: list[Message]) -> CallReader:
    """For a prompt with tools. Raises InputError if the chat template would hide them."""
    variables = variables_of(prompt)
    without = Conversation(prompt, {**variables, "tools": None})
    if render_chat(tokenizer.tokenizer, prompt, True) == render_chat(tokenizer.tokenizer, without, True):
        raise InputError(
            f"The chat template of {tokenizer.tokenizer.name_or_path} can't show tools, so the policy would not know "
            "of them. Use a model whose template does, or describe them in the prompt of a dialogue or an agent."
        )
    return CallReader(tokenizer, variables["tools"])


def _calls(parser: TurnParser, text: str, schemas: Schemas) -> Iterator[Call]:
    try:
        yield from map(_call, parser.calls(text, schemas))
    except KeyError:  # of a name that a pattern did not find
        yield _malformed("it needs a name and arguments")
    except Exception as error:  # the parser has no error of its own for what a policy may write
        cause = error.__cause__ or error
        is_json = isinstance(cause, json.JSONDecodeError | UnicodeError | RecursionError)
        yield _malformed("its JSON is not valid: " * is_json + first_line(cause))


def _call(function: Any) -> Call:
    """Raises ValueError for a text that is not JSON; and for a lone surrogate, which is no text."""
    while isinstance(function, dict) and "name" not in function and function.keys() <= {"type", "id", "function"}:
        function = _loaded(function.get("function"))
    name = function.get("name", function.get("function")) if isinstance(function, dict) else None
    if not isinstance(name, str):
        return _malformed("it needs a name and arguments")
    arguments = _loaded(function.get("arguments", function.get("parameters")) or {})
    if not isinstance(arguments, dict) or _is_deeper(arguments, _DEEPEST):
        return _malformed("its arguments must be an object, and not nested too deeply")
    json.dumps([name, arguments], ensure_ascii=False).encode()
    return Call(name, arguments)


def _loaded(value: Any) -> Any:
    """Unlike transformers, it takes a line break inside a string."""
    return json.loads(value, strict=False) if isinstance(value, str) else value


def _is_deeper(value: Any, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels < 0 or any(_is_deeper(item, levels - 1) for item in items)


def _malformed(cause: str) -> Call:
    cause = cause[:200].rstrip(".").encode(errors="backslashreplace").decode()
    return Call(UNKNOWN, {}, f"The tool call is malformed: {cause}.")
