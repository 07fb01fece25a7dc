"""An object that lives in a child process, which can be killed whatever it is doing, and ends when its parent does."""

import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Pipe
from typing import Any

from ..config.errors import InputError, RunError, printable
from .child import GRACE_SECONDS
from .faults import TRIES, Died, Fault, Raised, TimedOut, retried
from .processes import Child, Fork

LOAD_SECONDS = 1800  # a user's module may download and load a model
_FORK_SECONDS = 60
_MOST_FILES = 8192
# Many forks run at once, and a pool of threads would not survive the fork. The order of a set of strings must be the
# same in a replay.
_FORK_VARIABLES = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
}


class CodeHost:
    """The object keeps its state from call to call. If its process is lost, the next call builds another."""

    def __init__(
        self, build: Callable[[], Any], title: str, variables: Mapping[str, str] | None = None, grace: float = 0
    ) -> None:
        """`build` must be picklable. `title` names the code in messages, as in "scorer length"."""
        self._build, self._title, self._grace = pickle.dumps(build), title, grace
        self._new_child = partial(Child, variables or {}, grace)
        self.is_closed = False
        try:
            retried(self._start)
        except Died:
            raise InputError(f"The {title} ended its process while loading (status {self._status}).") from None

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        """Raises a `Fault`. One thread may call at a time."""

        def attempt() -> Any:
            with self._running() as child:
                return child.call(method, *arguments, seconds=seconds)

        try:
            return retried(attempt)
        except Died:
            raise Died(f"ended its process {TRIES} times in a row (status {self._status}).") from None

    def close(self) -> None:
        self.is_closed = True
        self._child.end(self._grace)

    @property
    def _status(self) -> int | None:
        return self._child.popen.returncode

    @contextmanager
    def _running(self) -> Iterator[Child]:
        if self.is_closed:
            raise RunError(f"The process of the {self._title} has been closed.")
        if self._status is not None:
            self._start()
        try:
            yield self._child
        except BaseException as error:
            if not isinstance(error, Raised):  # its reply may still come, and be taken for the next call's
                self._child.end()
            raise

    def _start(self) -> None:
        self._child = self._new_child()
        try:
            self._child.ask(("build", sys.path, self._build), LOAD_SECONDS)
        except BaseException as error:
            self._child.end()
            if isinstance(error, TimedOut):
                raise InputError(f"The {self._title} did not finish loading in {LOAD_SECONDS} s.") from None
            if isinstance(error, Raised):
                raise error.refusal or InputError(printable(f"Loading the {self._title} {error}")) from None
            raise


class ForkingCodeHost(CodeHost):
    """Any thread may take a fork, which has the object as it was built. The object must have a `close` method."""

    def __init__(self, build: Callable[[], Any], title: str, variables: Mapping[str, str] | None = None) -> None:
        import resource  # not at the top, so that Windows gets as far as its refusal

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each fork takes a socket
        if 0 < soft < _MOST_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _MOST_FILES) if hard > 0 else _MOST_FILES, hard))
        self._lock = threading.Lock()
        super().__init__(build, title, {**_FORK_VARIABLES, **(variables or {})}, 2 * GRACE_SECONDS)

    def call(self, method: str, *arguments: Any, seconds: float) -> Any:
        """It changes the object for later forks."""
        with self._lock:
            return super().call(method, *arguments, seconds=seconds)

    def fork(self) -> Fork:
        """The caller must end it."""
        try:
            with self._lock:
                return retried(self._fork, after=Fault)
        except Fault:
            cause = f"No process could be started for the {self._title}, in {TRIES} tries."
            raise RunError(f"{cause} The machine may lack memory.") from None

    def call_in_fork(self, method: str, *arguments: Any, seconds: float) -> Any:
        """As `call`, but each try has a process of its own, so that no call can depend on another."""

        def attempt() -> Any:
            fork = self.fork()
            try:
                return fork.call(method, *arguments, seconds=seconds)
            finally:
                fork.end()

        return retried(attempt)

    def close(self) -> None:
        """Every fork is interrupted, and closes its object."""
        with self._lock:
            super().close()

    def _fork(self) -> Fork:
        ours, theirs = Pipe()
        with theirs, self._running() as child:
            pid = child.ask(("fork",), _FORK_SECONDS, theirs)

        def reap() -> None:
            with self._lock, suppress(OSError):
                child.connection.send(("reap", pid))

        return Fork(ours, pid, reap)
