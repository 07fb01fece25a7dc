"""The tools of an MCP server: a program that kleash starts, or one at an address."""

import asyncio
import hashlib
import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import anyio

from ...config.errors import InputError, first_line, printable
from ...config.hidden import scrubbed, shown_address, shown_setting
from ...usercode.commands import Command
from ...usercode.faults import Died, Fault, TimedOut
from .running import Failure
from .sessions import START_SECONDS, Reply, Session, reached
from .values import Arguments, as_text, content_text, tool_schema

if TYPE_CHECKING:
    from mcp import Client

_ERROR_END = 2000  # bytes of a server's stderr
_STARTS_AT_ONCE = 4


@dataclass(frozen=True, repr=False)
class McpServer:
    place: Command | str
    is_shared: bool  # by a worker's episodes
    timeout: float
    schemas: tuple[dict[str, Any], ...] = ()

    def __str__(self) -> str:
        if isinstance(self.place, str):
            return f"MCP server at {shown_address(self.place)}"
        return f"MCP server `{shlex.join(shown_setting('mcp', list(self.place.words)))}`"

    @property
    def fingerprint(self) -> str:
        if isinstance(self.place, str):
            return f"sha256:{hashlib.sha256(shown_address(self.place).encode()).hexdigest()}"
        return self.place.fingerprint

    async def described(self) -> Self:
        try:
            from mcp import Client  # noqa: F401
        except ImportError:
            raise InputError("An MCP server needs the mcp package: pip install 'mcp>=2.4,<3'") from None
        try:
            async with aclosing(await _Connection(self).opened()) as connection:
                tools = connection.tools
        except Fault as fault:
            raise InputError(printable(str(fault))) from None
        if not tools:
            raise InputError(f"The {self} has no tools.")
        return replace(self, schemas=tuple(tool_schema(t.name, t.description, t.input_schema) for t in tools))


class McpTools:
    """One worker's use of a server."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self._shared: _Connection | None = None
        self._opening, self._starts = asyncio.Lock(), asyncio.Semaphore(_STARTS_AT_ONCE)
        self._alone = asyncio.Lock() if isinstance(server.place, str) else None

    def session(self) -> Session:
        return Session(self._connect, self.server.timeout, self._alone)

    async def ask(self, name: str, arguments: Arguments) -> Reply | Fault:
        """A fault of the shared server may be any call's doing, so each call that meets it is tried again apart."""
        async with self._opening:
            if not (self._shared and self._shared.is_open):
                await self.aclose()
                self._shared = await reached(self._connect, self.server.timeout)
            connection = self._shared
        try:
            return await connection.send(name, arguments)
        except Fault as fault:
            await connection.aclose()
            async with aclosing(self.session()) as session:
                return await session.ask(name, arguments, fault=fault)

    async def aclose(self) -> None:
        if self._shared:
            await self._shared.aclose()

    async def _connect(self) -> "_Connection":
        async with self._starts:
            return await _Connection(self.server).opened()


class _Connection:
    """A task of its own holds the client, which would cancel whichever task had entered it when the network fails."""

    def __init__(self, server: McpServer) -> None:
        self._server, self._scope, self._cause = server, anyio.CancelScope(), f"no answer in {START_SECONDS:g} s"
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self.tools: list[Any] = []
        self._task = asyncio.ensure_future(self._hold())

    @property
    def is_open(self) -> bool:
        return not (self._scope.cancel_called or self._task.done())

    async def opened(self) -> Self:
        try:
            await asyncio.wait([self._client, self._task], timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if not self._client.done():
            await self.aclose()
            cure = "Is it running?" if isinstance(self._server.place, str) else "Try that command by itself."
            raise Died(f"The {self._server} did not list its tools. {cure} The cause: {self._cause}")
        return self

    async def send(self, *request: Any) -> Reply:
        from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
        from mcp.types import INTERNAL_ERROR

        call = asyncio.ensure_future(self._client.result().call_tool(request[0], dict(request[1])))
        try:
            await asyncio.wait([call, self._task], timeout=self._server.timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_late = call.cancel()
        if is_late and self.is_open:
            raise TimedOut(f"was stopped after {self._server.timeout:g} s.")
        if not (is_late or call.exception()):
            result = call.result()
            text = content_text(result.model_dump(mode="json"))
            return Reply(Failure(text) if result.is_error else text)
        if not self.is_open or isinstance(error := call.exception(), ConnectionClosedError | SessionNotFoundError):
            raise Died
        if isinstance(self._server.place, str) and getattr(error, "code", None) == INTERNAL_ERROR:
            raise Died  # so the client reports a gateway's reply, for a server that is down
        return Reply(Failure(self._scrubbed(as_text(str(error)))))

    async def aclose(self) -> None:
        self._scope.cancel()
        await asyncio.wait([self._task])

    async def _hold(self) -> None:
        from mcp import Client

        place = self._server.place
        with self._scope, tempfile.TemporaryFile("a+") as errors:
            try:
                async with Client(place if isinstance(place, str) else _started(place.arguments(), errors)) as client:
                    self.tools += (page := await client.list_tools()).tools
                    while page.next_cursor:
                        self.tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
                    self._client.set_result(client)
                    await anyio.sleep_forever()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                end = os.pread(errors.fileno(), _ERROR_END, max(os.fstat(errors.fileno()).st_size - _ERROR_END, 0))
                self._cause = self._scrubbed(f"{first_line(error)}\n{end.decode(errors='replace')}".strip())

    def _scrubbed(self, text: str) -> str:
        place = self._server.place
        for address in [place] if isinstance(place, str) else place.words:
            text = scrubbed(text, address) if address.lower().startswith(("http://", "https://")) else text
        return text


def _started(words: Sequence[str], errors: Any) -> Any:
    from mcp import StdioServerParameters, stdio_client

    tethered = ["-I", "-S", str(Path(__file__).with_name("tether.py")), *words]
    variables = {**os.environ, "PYTHONHASHSEED": "0"}
    return stdio_client(StdioServerParameters(command=sys.executable, args=tethered, env=variables), errors)
