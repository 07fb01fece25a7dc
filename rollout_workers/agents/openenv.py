"""An environment behind an OpenEnv server, which gives each WebSocket an instance of its own."""

import asyncio
import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from http.client import HTTPException
from importlib.util import find_spec
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import urlopen

from ...config.errors import InputError, RunError, first_line, printable
from ...config.hidden import scrubbed, shown_address
from ...usercode.faults import Died, Fault, Raised, TimedOut
from .running import Failure
from .sessions import Reply, Session
from .values import Arguments, as_text, content_text, tool_schema

_POLL_SECONDS = 0.025
_CLOSE_SECONDS = 2.0


class _Down(Died):
    """Its text names the server."""


class _Full(Exception):
    pass


@dataclass(frozen=True, repr=False)
class OpenEnv:
    url: str
    is_dialogue: bool
    invalid_reward: float
    timeout: float
    turns: int
    action: dict[str, Any] | None = None  # the schema of a typed action; without one, it has tools
    schemas: tuple[dict[str, Any], ...] = ()

    def __str__(self) -> str:
        return f"OpenEnv server at {shown_address(self.url)}"

    @property
    def fingerprint(self) -> str:
        return f"sha256:{hashlib.sha256(repr((shown_address(self.url), self.invalid_reward)).encode()).hexdigest()}"

    def address(self, path: str) -> str:
        parts = urlsplit(self.url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{path}", fragment="").geturl()

    def down(self, cause: str) -> Died:
        return _Down(f"The {self} does not answer as one. Is it running? The cause: {scrubbed(cause, self.url)}")

    async def described(self) -> Self:
        if not find_spec("websockets"):
            raise InputError("An OpenEnv server needs the websockets package: pip install 'websockets>=15'")
        try:
            with urlopen(self.address("schema"), timeout=self.timeout) as reply:
                action = json.load(reply)["action"]
            fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
            async with aclosing(await OpenEnvClient(self).connect(lambda why: None)) as socket:
                listed = await socket.exchange("step", {"type": "list_tools"})
        except (Fault, OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            cause = error if isinstance(error, _Down) else self.down(first_line(error))
            raise InputError(printable(str(cause))) from None
        if tools := listed.get("observation", {}).get("tools"):
            if self.is_dialogue:
                raise InputError(f"The {self} has tools, so it needs environment.mode=tools.")
            schemas = (tool_schema(tool["name"], tool["description"], tool["input_schema"]) for tool in tools)
            return replace(self, schemas=tuple(schemas))
        action = {key: value for key, value in action.items() if key != "title"} | {"properties": fields}
        step = tool_schema("step", str(action.pop("description", "Act in the environment.")), action)
        return replace(self, action=action, schemas=() if self.is_dialogue else (step,))


class OpenEnvClient:
    """One worker's sessions. When the server is full, its episodes queue, and only the first of them keeps asking."""

    def __init__(self, server: OpenEnv) -> None:
        self.server, self.sockets = server, set[_Socket]()
        self.alone, self._queue = asyncio.Lock(), asyncio.Lock()

    async def connect(self, on_full: Callable[[str], None]) -> "_Socket":
        with suppress(_Full):
            return await _Socket(self).opened()
        on_full(f"The {self.server} has no session free, and an episode must wait for another")
        clock, patience = asyncio.get_running_loop().time, (self.server.turns + 2) * self.server.timeout
        async with self._queue:
            deadline = clock() + patience
            while clock() < deadline:
                deadline = clock() + patience if self.sockets else deadline
                await asyncio.sleep(_POLL_SECONDS * (4 if self.sockets else 1))  # other workers come first
                with suppress(_Full):
                    return await _Socket(self).opened()
        raise RunError(
            f"The {self.server} has had no session free for {patience:g} s. Another client holds them, or a step "
            "never ended. Restart it with a higher max_concurrent_envs; or to wait longer, raise rollout.tool_timeout."
        )


class OpenEnvEpisode:
    def __init__(self, client: OpenEnvClient, on_full: Callable[[str], None]) -> None:
        self._server, self.reward, self.is_done = client.server, 0.0, False
        self._session = Session(lambda: client.connect(on_full), client.server.timeout, client.alone)
        self.aclose = self._session.aclose

    async def reset(self, row: Mapping[str, Any], seed: int, error: Callable[[str], RunError]) -> str:
        reply = await self._session.ask("reset", {"seed": seed, **row})
        if isinstance(result := Failure.of(reply) if isinstance(reply, Fault) else reply.result, Failure):
            cause = result.message.replace("The tool ", "It ", isinstance(reply, Fault))
            raise error(f"could not be reset by the {self._server}. {scrubbed(cause, self._server.url)}")
        return result

    async def call(self, name: str, arguments: Arguments) -> str | Failure:
        if self.is_done:
            return Failure("The episode is over.")
        as_tool = {"type": "call_tool", "tool_name": name, "arguments": arguments}
        reply = await self._session.ask("step", arguments if self._server.action else as_tool)
        if isinstance(reply, Fault):
            reply = Reply(Failure.of(reply), self._server.invalid_reward)
        self.reward, self.is_done = self.reward + reply.reward, reply.done
        return reply.result

    async def say(self, text: str) -> str | Failure:
        """A turn of a dialogue is the action as JSON; or its value, if it needs only one."""
        schema = self._server.action or {}
        try:
            action = json.loads(text)
        except (ValueError, RecursionError):
            action = None
        if isinstance(action, dict):
            return await self.call("step", action)
        if len(needed := schema.get("required") or [*schema["properties"]]) == 1:
            return await self.call("step", {needed[0]: text.strip()})
        self.reward += self._server.invalid_reward
        return Failure(f"Write JSON with this schema: {as_text(schema)}")


class _Socket:
    def __init__(self, client: OpenEnvClient) -> None:
        self._server, self._open = client.server, client.sockets

    async def opened(self) -> Self:
        from websockets.asyncio.client import connect
        from websockets.exceptions import WebSocketException

        url, seconds = "ws" + self._server.address("ws")[len("http") :], self._server.timeout
        try:  # no pings, which a server whose step blocks it would miss
            self._socket = await connect(url, open_timeout=seconds, ping_interval=None, max_size=None, close_timeout=1)
        except (OSError, WebSocketException) as error:
            raise self._server.down(first_line(error)) from None
        try:
            reply = await self.exchange("state")  # a server says that it is full only after it has accepted
            if reply.get("code") == "CAPACITY_REACHED":
                raise _Full
            if reply.get("code") == "FACTORY_ERROR":
                raise Died(reply["message"])
        except BaseException as error:
            await self._socket.close()
            raise self._server.down(f"its new session {error}") if isinstance(error, Fault) else error from None
        self._open.add(self)
        return self

    async def exchange(self, kind: str, data: Any = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        try:
            message = json.dumps({"type": kind} | ({} if data is None else {"data": data}), default=as_text)
        except RecursionError:
            return {"message": "The action is nested too deeply."}
        try:
            async with asyncio.timeout(self._server.timeout):
                with suppress(ConnectionClosed):  # its last words may still be waiting
                    await self._socket.send(message)
                return json.loads(await self._socket.recv())["data"]
        except ConnectionClosed:
            raise Died("was closed.") from None
        except TimeoutError:
            raise TimedOut(f"was stopped after {self._server.timeout:g} s.") from None

    async def send(self, *request: Any) -> Reply:
        reply = await self.exchange(*request)
        if reply.get("code") == "SESSION_ERROR":  # as when a validator's own error can't be written as JSON
            raise Raised("The action was refused.", "", ())
        if "observation" not in reply:
            causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}." for each in reply.get("errors", ()))
            return Reply(Failure(as_text(" ".join(causes) or reply["message"])), self._server.invalid_reward)
        return Reply(_shown(reply["observation"]), float(reply.get("reward") or 0), bool(reply.get("done")))

    async def aclose(self) -> None:
        """The server hangs up once the session is free, so the next episode can count on it."""
        self._open.discard(self)
        try:
            with suppress(Fault, TimeoutError):
                await asyncio.wait_for(self.exchange("close"), min(_CLOSE_SECONDS, self._server.timeout))
        finally:
            await self._socket.close()


def _shown(observation: dict[str, Any]) -> str | Failure:
    """Its metadata may hold the answer, so that is shown only if there is nothing else."""
    fields = {key: value for key, value in observation.items() if key != "metadata"} or observation.get("metadata", {})
    if {"tool_name", "result", "error"} <= fields.keys():
        error, result = fields["error"], fields["result"]
        text = content_text(result) if isinstance(result, dict) and "content" in result else as_text(result)
        return Failure(as_text(error["message"])) if error else text
    return as_text(next(iter(fields.values())) if len(fields) == 1 else fields or "")
