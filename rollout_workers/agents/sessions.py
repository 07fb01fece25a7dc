"""Talk to a server of tools so that a hang or a lost connection costs only time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

from ...config.errors import RunError, printable
from ...usercode.faults import TRIES, Died, Fault
from .running import Failure, NotRepeatedError, Request

START_SECONDS = 120.0  # for a server to start, and to list its tools
_PAUSE_SECONDS = 0.5


class Reply(NamedTuple):
    result: str | Failure
    reward: float = 0.0
    done: bool = False


class Connection(Protocol):
    async def send(self, *request: Any) -> Reply:
        """After a `Fault`, it must be closed."""
        ...

    async def aclose(self) -> None: ...


Connect = Callable[[], Awaitable[Connection]]  # its `Fault` names the server
Opened = TypeVar("Opened")


class Session:
    """A connection of one's own. If it is lost, a new one is given the same requests again."""

    def __init__(self, connect: Connect, seconds: float, alone: asyncio.Lock | None = None) -> None:
        """With `alone`, tries that follow a crash take turns, so that the one to blame can't spoil the others'."""
        self._connect, self._seconds, self._alone = connect, seconds, alone
        self._connection: Connection | None = None
        self._history: list[tuple[Request, Reply]] = []

    async def ask(self, *request: Any, fault: Fault | None = None) -> Reply | Fault:
        """`fault` is of a try that was made elsewhere. A request that ends in one leaves the state as it was."""
        for _ in range(bool(fault), TRIES):
            async with self._alone if self._alone and isinstance(fault, Died) else nullcontext():
                try:
                    reply = await (await self._caught_up()).send(*request)
                    self._history.append((request, reply))
                    return reply
                except Fault as error:
                    fault = error
                    await self.aclose()
            if not isinstance(fault, Died):
                break
        assert fault
        return fault

    async def aclose(self) -> None:
        if self._connection:
            await self._connection.aclose()
        self._connection = None

    async def _caught_up(self) -> Connection:
        if not self._connection:
            self._connection = await reached(self._connect, self._seconds)
            for request, reply in self._history:
                if repr(await self._connection.send(*request)) != repr(reply):
                    raise NotRepeatedError
        return self._connection


async def reached(connect: Callable[[], Awaitable[Opened]], seconds: float) -> Opened:
    """A server that is down may be starting again."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while True:
        try:
            return await connect()
        except Fault as fault:
            if clock() > deadline:
                advice = f"It was tried for {seconds:g} s, which is rollout.tool_timeout."
                raise RunError(printable(f"{fault}\n{advice}")) from None
        await asyncio.sleep(_PAUSE_SECONDS)
