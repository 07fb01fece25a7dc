"""The program of a child process. It builds one object, calls its methods, and forks, as its parent asks.

It imports little, since it starts often, and a fork costs more the larger a process is.
"""

import atexit
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NoReturn

from ..config.errors import KleashError
from .faults import Raised

GRACE_SECONDS = 5.0  # for the object's close(), when a fork is told to end

_parent: Connection | None = None  # only in a child process


class _Told(BaseException):
    """To end. It passes through the user's `except Exception`."""


def main() -> None:
    descriptor, parent, grace = sys.argv[1:]
    atexit.register(os.killpg, 0, signal.SIGKILL)  # whatever the user's code started
    _end_with(int(parent), float(grace))
    server = _Server(Connection(int(descriptor)))
    server.serve()
    _end_all(server.forks)


def foretell(error: KleashError) -> None:
    """If the present call now hangs or ends its process, the parent raises this. Outside a child it does nothing."""
    if _parent:
        _parent.send(error)


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


class _Server:
    """A request is the name of one of the methods below `serve`, and its arguments."""

    def __init__(self, connection: Connection, target: Any = None) -> None:
        self._connection, self._target = connection, target
        self.forks: set[int] = set()

    def serve(self) -> None:
        """Until the parent hangs up."""
        global _parent
        _parent = self._connection
        os.set_inheritable(_parent.fileno(), False)  # else a program that the user's code starts would hide our end
        with suppress(EOFError, OSError):
            while True:
                if reply := self._reply(_parent.recv_bytes()):
                    _flush()
                    _parent.send_bytes(reply)

    def _reply(self, request: bytes) -> bytes | None:
        try:
            name, *arguments = pickle.loads(request)
            result = getattr(self, name)(*arguments)
            return None if name == "reap" else pickle.dumps(result)
        except _Told:
            raise
        except Raised as raised:
            return pickle.dumps(raised)
        except KleashError as error:
            return pickle.dumps(Raised(str(error), "", (), error))
        except BaseException as error:
            return pickle.dumps(Raised.of(error))

    def build(self, path: list[str], builder: bytes) -> None:
        sys.path[:] = path
        build: Callable[[], Any] = pickle.loads(builder)
        self._target = build()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._target, method)(*arguments)

    def fork(self) -> int:
        """The fork serves the socket that follows this request."""
        host = os.getpid()
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)  # our own watcher
        with Connection(recv_handle(self._connection)) as connection:
            _flush()
            if not (fork := os.fork()):
                self._connection.close()
                serve_as_fork(connection, self._target, host)
        with suppress(OSError):  # on both sides, since either may be first
            os.setpgid(fork, fork)
        self.forks.add(fork)
        return fork

    def reap(self, fork: int) -> None:
        """It gets no reply, so that the parent needn't wait."""
        self.forks.remove(fork)
        _kill(fork)


def serve_as_fork(connection: Connection, target: Any, host: int) -> NoReturn:
    def interrupt(*_: Any) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Told

    try:
        os.setpgid(0, 0)  # so that whatever the fork starts ends with it
        _end_with(host)
        with suppress(_Told):
            signal.signal(signal.SIGTERM, interrupt)
            _Server(connection, target).serve()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        target.close()
        _flush()
    finally:
        os._exit(0)


def _end_with(parent: int, grace: float = 0) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        time.sleep(grace)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def _end_all(forks: set[int]) -> None:
    for fork in forks:
        signal_group(fork, signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    while forks and time.monotonic() < deadline:
        time.sleep(0.01)
        for fork in [fork for fork in forks if os.waitpid(fork, os.WNOHANG)[0]]:
            signal_group(fork, signal.SIGKILL)
            forks.remove(fork)
    for fork in forks:
        _kill(fork)


def _kill(fork: int) -> None:
    signal_group(fork, signal.SIGKILL)
    os.waitpid(fork, 0)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
