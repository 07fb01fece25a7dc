"""One episode's requests. One that continues an earlier one appends to its ids, and any other starts afresh."""

import asyncio
import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from ...config.errors import InputError
from ...data.conversations import Conversation, variables_of
from ...data.messages import Message, message_text
from ...data.thoughts import after_thought
from ...models.text import PolicyTokenizer, shared_length
from ...storage.trajectory import Ending
from ..agents.calls import CallReader, checked_reader
from ..agents.observations import ObservationWriter
from ..episodes import Turn
from ..turns import Seat
from .chat_api import ApiError, ChatRequest, Reply


class Chat:
    """Between messages and the policy's ids."""

    def __init__(self, tokenizer: PolicyTokenizer, today: date) -> None:
        self.tokenizer, self.today, self.writer = tokenizer, today, ObservationWriter(tokenizer, 0)
        self._reader: CallReader | None = None

    def reader(self, messages: Conversation) -> CallReader | None:
        """Raises InputError if they have tools, and the template can't show those."""
        if not (tools := messages.variables.get("tools")):
            return None
        self._reader = self._reader or checked_reader(self.tokenizer, messages)
        return self._reader.with_tools(tools)


@dataclass(eq=False)
class Exchange:
    asked: ChatRequest
    messages: Conversation
    turn: Turn
    answered: "asyncio.Future[None]"
    chat: Chat
    is_asked: bool = True  # by the agent's present process
    malformed_calls: int = 0

    @cached_property
    def reply(self) -> Reply:
        """The calls of a turn that was cut off stay text: the last may be incomplete."""
        prefix, completion = self.turn.request.prefix, self.turn.completion
        message: Message = {"role": "assistant", "content": self.chat.tokenizer.completion(prefix, completion.ids)}
        if completion.stopped and (reader := self.chat.reader(self.messages)):
            message, calls = reader.read(prefix, completion.ids)
            self.malformed_calls = sum(call.fault is not None for call in calls)
        for stop in filter(None, self.asked.stop):
            message["content"] = message["content"].partition(stop)[0]
        if "tool_calls" in message and not self.asked.parallel_tool_calls:
            message["tool_calls"] = message["tool_calls"][:1]
        name = hashlib.sha256(repr(self.turn.key).encode()).hexdigest()[:24]
        return Reply(name, message, not completion.stopped, len(prefix), len(completion.ids))

    @property
    def unfinished_thought(self) -> str:
        """The tag with which the template opened a thought that the reply never closed; or nothing."""
        tokenizer, prefix = self.chat.tokenizer, self.turn.request.prefix
        tag = tokenizer.opened_thought(prefix)
        return "" if after_thought(tag + tokenizer.written(prefix, self.turn.completion.ids)) else tag

    @property
    def said(self) -> list[Message]:
        return [*self.messages, self.reply.message]

    def is_continued_by(self, messages: Conversation) -> bool:
        """With its calls' results, a user's turn or both; which is all that can be appended."""
        if not self.answered.done() or self.messages.variables != messages.variables:
            return False
        said = self.said
        roles = [message["role"] for message in messages[len(said) :]]
        results = roles.count("tool")
        fits = roles and set(roles[results:]) <= {"user"} and bool(results) == ("tool_calls" in said[-1])
        return bool(fits) and _gist(messages[: len(said)]) == _gist(said)


class Dialogue:
    def __init__(self, seat: Seat, chat: Chat) -> None:
        self._seat, self._episode, self._chat = seat, seat.episode, chat
        self.exchanges: list[Exchange] = []
        self.limit: Ending | None = None  # that the latest request met
        self._past_the_last_turn = 0

    async def reply(self, asked: ChatRequest, is_retry: bool) -> Reply:
        variables = {**variables_of(self._episode.request.prompt), **asked.chat_template_kwargs}
        messages = Conversation(asked.messages, variables | {"tools": asked.shown_tools or None}, self._chat.today)
        alike = [exchange for exchange in self.exchanges if exchange.asked == asked]
        known = [exchange for exchange in alike if exchange.is_asked][-1:] * is_retry
        known += [exchange for exchange in alike if not exchange.is_asked]
        exchange = known[0] if known else self._begin(asked, messages)
        exchange.is_asked, self.limit = True, None
        await asyncio.shield(exchange.answered)
        return exchange.reply

    def start_again(self) -> None:
        """For a new process, which gets the same replies to the same requests."""
        self._past_the_last_turn = 0
        for exchange in self.exchanges:
            exchange.is_asked = False

    @property
    def messages(self) -> list[Message]:
        """The last conversation, without what the first opened with."""
        if not self.exchanges:
            return []
        first, last = _gist(self.exchanges[0].messages), self.exchanges[-1].said
        return last[shared_length(first, _gist(last[:-1])) :]

    @property
    def transcript(self) -> str:
        """Every request's new messages, and its reply."""
        lines, by_turn = [], {exchange.turn: exchange for exchange in self.exchanges}
        for before, exchange in zip([None, *self.exchanges], self.exchanges, strict=False):
            turn = exchange.turn
            lines += ["[another conversation]"] * bool(before and turn.parent is not before.turn)
            for message in exchange.messages[len(by_turn[turn.parent].said) if turn.parent else 0 :]:
                name = f" {message['name']}" if message["role"] == "tool" else ""
                lines.append(f"{message['role']}{name}: {message_text(message)}")
            lines.append(f"assistant: {self._chat.tokenizer.written(turn.request.prefix, turn.completion.ids)}")
        return "\n".join(lines)

    @property
    def calls(self) -> dict[str, int]:
        """Of each tool that the policy was shown."""
        made = (call for exchange in self.exchanges for call in exchange.reply.message.get("tool_calls", ()))
        counts = Counter(call["function"]["name"] for call in made)
        names = {str(tool["function"]["name"]) for each in self.exchanges for tool in each.asked.shown_tools}
        return {name: counts[name] for name in sorted(names)}

    def _begin(self, asked: ChatRequest, messages: Conversation) -> Exchange:
        episode = self._episode
        try:
            self._chat.reader(messages)
            parent, prefix = self._continued(messages) or (None, self._chat.writer.whole(messages))
        except InputError as error:
            raise ApiError(str(error), param="messages") from None
        self.limit = episode.limit_met_by(prefix)
        if self.limit is Ending.CONTEXT:  # frameworks look for the code, or for these words
            raise ApiError(
                f"This model's maximum context length is {episode.limits.episode_tokens} tokens. However, your "
                f"messages resulted in {len(prefix)} tokens. Please reduce the length of the messages.",
                "context_length_exceeded",
                "messages",
            )
        if self.limit:
            self._past_the_last_turn += 1
            if self._past_the_last_turn > episode.limits.turns:
                self._seat.stop(self.limit)
            raise ApiError(f"This episode has had its rollout.max_turns={episode.limits.turns} replies.", "max_turns")
        most = asked.max_completion_tokens or asked.max_tokens
        turn = episode.begin_turn(prefix, parent, most, list(filter(None, asked.stop)))
        self.exchanges.append(exchange := Exchange(asked, messages, turn, self._seat.take(turn), self._chat))
        return exchange

    def _continued(self, messages: Conversation) -> tuple[Turn, list[int]] | None:
        """Of equal conversations, one that nothing continues yet."""
        taken = {exchange.turn.parent for exchange in self.exchanges}
        found = [exchange for exchange in self.exchanges if exchange.is_continued_by(messages)]
        if exchange := min(found, key=lambda each: (each.turn in taken, each.turn.key), default=None):
            turn, added = exchange.turn, messages[len(exchange.said) :]
            with suppress(InputError):  # the template may still be able to write the whole
                return turn, turn.ids + self._chat.writer.context(messages, turn.completion.ids, added)
        return None


def _gist(messages: list[Message]) -> list[Any]:
    """What stays the same when a client sends a reply back: not its thought, its spaces or its calls' ids."""
    return [
        (
            role := message["role"],
            after_thought(message["content"], True).strip() if role == "assistant" else message["content"],
            [call["function"] for call in message.get("tool_calls", ())],
        )
        for message in messages
    ]
