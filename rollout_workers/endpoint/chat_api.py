"""OpenAI's chat completions: what a request may ask, and the forms of a reply and of an error."""

import json
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ...data.messages import Message, as_messages, reasoning
from ...data.rows import checked_row

log = logging.getLogger(__name__)

MODEL = "policy"
# Each with the values that leave the distribution as it is.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("none",),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
}
_SAMPLING = ("temperature", "top_p", "top_k", "seed")
_HARMLESS = ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")


@dataclass
class ApiError(Exception):
    message: str
    code: str | None = None
    param: str | None = None
    status: int = 400

    def body(self) -> dict[str, Any]:
        return {"error": {"type": "invalid_request_error", **{k: v for k, v in vars(self).items() if k != "status"}}}


def _as_turns(given: Any) -> list[Message]:
    """A tool's result gets the name of its call, which templates read."""
    if not (given and isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        raise ValueError("it must be a list of one or more messages")
    messages = as_messages([each | {"content": each.get("content") or ""} for each in given])
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool":
            message["name"] = names.get(str(message.get("tool_call_id")), message.get("name", "unknown"))
        message["role"] = "system" if message["role"] == "developer" else message["role"]
    return messages


def _is_a_function(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict) or not function.get("name"):
        raise ValueError('a tool must be {"type": "function", "function": {"name": ...}}')
    return tool


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[Message], BeforeValidator(_as_turns)]
    tools: list[Annotated[dict[str, Any], BeforeValidator(_is_a_function)]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    chat_template_kwargs: dict[str, Any] = {}  # as in vLLM
    stream: bool = False
    stream_options: dict[str, Any] = {}

    @staticmethod
    def read(body: bytes) -> "ChatRequest":
        try:
            given = {key: value for key, value in dict(json.loads(body)).items() if value is not None}
            checked_row(given)
        except (ValueError, TypeError, RecursionError) as error:
            raise ApiError(f"The request must be a JSON object: {error}") from None
        for key in (key for key, harmless in _REFUSED.items() if given.get(key, harmless[0]) not in harmless):
            raise ApiError(
                f"{key}={json.dumps(given[key])[:80]} would change what is sampled, and training needs the policy's "
                "own distribution. Leave it out.",
                "unsupported_value",
                key,
            )
        try:
            request = ChatRequest.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise ApiError(
                f"Bad {'.'.join(map(str, first['loc']))}: {first['msg']}.", param=str(first["loc"][0])
            ) from None
        for key in sorted((request.model_extra or {}).keys() - {*_REFUSED, *_HARMLESS}):
            if key in _SAMPLING:
                log.warning("The agent sets %s. The run's own is used in its place.", key)
            elif given[key]:
                log.warning("The agent sets %s, which the endpoint doesn't read.", key[:80])
        return request

    @property
    def shown_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []


class Reply(NamedTuple):
    id: str  # the same whenever its episode is played
    message: Message
    is_cut_off: bool
    prompt_tokens: int
    completion_tokens: int

    def body(self) -> dict[str, Any]:
        choice = {"index": 0, "message": self._message(), "logprobs": None, "finish_reason": self._finish_reason()}
        return self._head("chat.completion") | {"choices": [choice], "usage": self._usage()}

    def events(self, with_usage: bool) -> Iterator[str]:
        """The finished reply, as a stream."""
        head, delta = self._head("chat.completion.chunk"), self._message()
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": self._finish_reason()}]},
            *[{"choices": [], "usage": self._usage()}] * with_usage,
        ]
        yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
        yield "data: [DONE]\n\n"

    def _head(self, kind: str) -> dict[str, Any]:
        return {"id": f"chatcmpl-{self.id}", "object": kind, "created": int(time.time()), "model": MODEL}

    def _message(self) -> dict[str, Any]:
        calls = [
            {
                "id": f"{self.id[:7]}{number:02d}",  # Mistral's template wants nine characters
                "type": "function",
                "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
            }
            for number, call in enumerate(self.message.get("tool_calls", ()))
        ]
        further = {"tool_calls": calls, "reasoning_content": reasoning(self.message)}
        content = self.message["content"] or (None if calls else "")
        return {"role": "assistant", "content": content, **{key: value for key, value in further.items() if value}}

    def _finish_reason(self) -> str:
        return "length" if self.is_cut_off else "tool_calls" if self.message.get("tool_calls") else "stop"

    def _usage(self) -> dict[str, int]:
        read, written = self.prompt_tokens, self.completion_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
