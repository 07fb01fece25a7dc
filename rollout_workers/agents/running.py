"""Run a tool call, or one episode's environment, so that a hang or a dead process costs only time."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...config.errors import RunError
from ...usercode.bubblewrap import NoSandboxError
from ...usercode.faults import TRIES, Died, Fault, Raised, TimedOut, retried
from ...usercode.hosts import ForkingCodeHost
from ...usercode.processes import Fork
from .toolbox import Code, Toolbox

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5

Request = tuple[Any, ...]  # a method of `Toolbox`, and its arguments


class Failure(NamedTuple):
    """What the policy reads in place of a tool's result."""

    message: str

    @staticmethod
    def of(fault: Fault) -> "Failure":
        if isinstance(fault, Raised):
            if isinstance(fault.refusal, NoSandboxError):
                raise fault.refusal
            return Failure(fault.message)
        return Failure("The tool crashed." if isinstance(fault, Died) else f"The tool {fault}")


class NotRepeatedError(Exception):
    """An environment was started again, and answered the same actions in another way."""


class _EnvironmentFault(Exception):
    """In a method that is no tool, so that the policy can't be told."""


def host_tools(code: Code) -> ForkingCodeHost:
    return ForkingCodeHost(partial(Toolbox, code), "code of the tools or the environment")


def call_function(host: ForkingCodeHost, request: Request, seconds: float) -> str | Failure:
    try:
        return host.call_in_fork(*request, seconds=seconds)
    except Fault as fault:
        return Failure.of(fault)


class Environment:
    """One episode's instance. If its process is lost, a new instance is reset and given the same actions again."""

    def __init__(self, host: ForkingCodeHost, seconds: float, error: Callable[[str], RunError]) -> None:
        """`error` makes the one that stops the run, from its cause."""
        self._host, self._seconds, self._error = host, seconds, error
        self._fork: Fork | None = None
        self._history: list[tuple[Request, Any]] = []
        self.restarts = 0

    def ask(self, *request: Any) -> Any:
        """For a method of `Toolbox` that is no tool. With none, it only makes sure that the instance is up to date."""

        def attempt() -> Any:
            self._catch_up()
            return request and self._recorded(request)

        try:
            return retried(attempt, _EnvironmentFault, _PAUSE_SECONDS)
        except _EnvironmentFault as fault:
            raise self._error(f"failed in {TRIES} tries. Last, {fault}") from None

    def call(self, name: str, arguments: Mapping[str, Any]) -> str | Failure:
        """A call that hangs or crashes is left out of the history, so it leaves the state as it was."""

        def attempt() -> str | Failure:
            self.ask()
            return self._recorded(("call_method", name, arguments))

        try:
            return retried(attempt)
        except Fault as fault:
            return Failure.of(fault)

    def close(self) -> None:
        if not (fork := self._fork):
            return
        self._fork = None
        try:
            fork.call("close", seconds=self._seconds)
        except Fault as fault:
            log.warning("The environment's close %s", f"raised {fault.message}" if isinstance(fault, Raised) else fault)
        finally:
            fork.end()

    def _catch_up(self) -> None:
        if self._fork:
            return
        self._fork = self._host.fork()
        for request, result in self._history:
            try:
                again = self._send(request)
            except Fault:  # a tool's, and none of those may stop the run
                raise NotRepeatedError from None
            if repr(again) != repr(result):
                raise NotRepeatedError

    def _recorded(self, request: Request) -> Any:
        self._history.append((request, result := self._send(request)))
        return result

    def _send(self, request: Request) -> Any:
        assert self._fork
        is_tool = request[0] == "call_method"
        try:
            return self._fork.call(*request, seconds=self._seconds)
        except Fault as fault:
            if is_tool and isinstance(fault, Raised):  # a result like any other: it may have changed the state
                return Failure.of(fault)
            self._fork.end(with_grace=True)
            self._fork, self.restarts = None, self.restarts + 1
            if is_tool:
                raise
            advice = " If it needs longer, raise rollout.tool_timeout." if isinstance(fault, TimedOut) else ""
            raise _EnvironmentFault(f"its {request[0]} {fault}{advice}") from None
