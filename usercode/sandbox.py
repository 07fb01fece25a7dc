"""Run Python that nobody has read, such as a policy's, within limits. bubblewrap.py says what it can see."""

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from time import monotonic
from typing import IO, TypeVar

import psutil

from ..config.errors import InputError
from ..config.sections import Sandbox
from . import bubblewrap
from .child import signal_group
from .launcher import MEMORY_BYTES, PROCESSES, STARTED

VARIABLE = "KLEASH_SANDBOX"  # how a run's setting reaches `run_code`
OUTPUT_BYTES = 1_000_000  # of stdout and stderr together
_TICK_SECONDS = 0.2
_LAUNCHER = Path(__file__).with_name("launcher.py").read_text()
_VARIABLES = {
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MALLOC_ARENA_MAX"], "1"),
    "PATH": f"{bubblewrap.PYTHON.parent}:/usr/bin:/bin",
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
}
_TIME = "time"
_MOST_BOXES = 8  # at once, for one scorer: a node may have many workers

Job = TypeVar("Job", bound=Hashable)
Result = TypeVar("Result")


@dataclass(frozen=True)
class CodeResult:
    """If a limit stopped the program, `exit_code` is not 0, and the last line of `stderr` names the limit."""

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool


def run_code(code: str, stdin: str = "", timeout: float = 10) -> CodeResult:
    """Run a Python program in the sandbox, for at most `timeout` seconds. Any number of threads may call this.

    In a reward function or a tool it follows the run's `sandbox` setting, and elsewhere the variable KLEASH_SANDBOX.
    """
    if not (isinstance(code, str) and isinstance(stdin, str) and isinstance(timeout, int | float) and timeout > 0):
        raise InputError("run_code takes code and stdin as text, and a timeout in seconds above 0.")
    return Box("none" if os.environ.get(VARIABLE) == "none" else "bubblewrap").run(code, stdin, timeout)


@contextmanager
def chosen(sandbox: Sandbox) -> Iterator[None]:
    """For `run_code`, in any thread or child process. One run's `none` must not outlast it."""
    before, os.environ[VARIABLE] = os.environ.get(VARIABLE), sandbox
    try:
        yield
    finally:
        os.environ.pop(VARIABLE, None)
        os.environ.update({} if before is None else {VARIABLE: before})


@cache
def checked_box(sandbox: Sandbox, sees_all_packages: bool = False) -> "Box":
    """Refuses a machine on which it can't be had."""
    box = Box(sandbox, sees_all_packages)
    box.run("", "", 60)
    return box


def side_by_side(run: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """A box for each core. Equal jobs, which a group of responses often has, run once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, _MOST_BOXES)) as threads:
        results = dict(zip(distinct := dict.fromkeys(jobs), threads.map(run, distinct), strict=True))
    return [results[job] for job in jobs]


@dataclass(frozen=True)
class Box:
    sandbox: Sandbox
    sees_all_packages: bool = False

    def run(self, code: str, stdin: str, seconds: float, channel: socket.socket | None = None) -> CodeResult:
        """Each call has a new box. A `channel` is handed over and closed here; its number is the program's argument."""
        with ExitStack() as stack:
            with channel or ExitStack(), _file_of(code) as program, _file_of(stdin) as given:
                popen = stack.enter_context(self._start(stack, program, given, seconds, channel))
                stack.callback(signal_group, popen.pid, signal.SIGKILL)
            stdout, stderr, limit = _watch(popen, monotonic() + seconds)
        if not stdout.startswith(STARTED) and limit != _TIME:
            raise bubblewrap.refusal(stderr.strip().rpartition("\n")[2] or f"its status was {popen.returncode}")
        if limit:
            stderr += "\n" * (stderr[-1:] not in ("", "\n")) + f"Stopped at the limit on {limit}.\n"
        status = popen.returncode if popen.returncode >= 0 else 128 - popen.returncode  # as bubblewrap reports signals
        return CodeResult(stdout[len(STARTED) :], stderr, 128 + signal.SIGKILL if limit else status, limit == _TIME)

    def _start(
        self, stack: ExitStack, program: IO[bytes], stdin: IO[bytes], seconds: float, channel: socket.socket | None
    ) -> "subprocess.Popen[bytes]":
        is_boxed, packages = self.sandbox != "none", bubblewrap.packages(self.sees_all_packages)
        folder = None if is_boxed else stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        path = packages if self.sees_all_packages else dict.fromkeys(package.parent for package in packages)
        orders = [program.fileno(), seconds, is_boxed, is_boxed and bubblewrap.stranger(), list(map(str, path))]
        channels = [channel.fileno()] if channel else []
        command = [str(bubblewrap.PYTHON), "-sBP", "-c", _LAUNCHER, json.dumps(orders), *map(str, channels)]
        libraries = {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"} if "LD_LIBRARY_PATH" in os.environ else {}
        # In its own session it has no terminal to type into, and one signal ends all of it.
        return subprocess.Popen(
            [*bubblewrap.command(packages), *command] if is_boxed else command,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[program.fileno(), *channels],
            cwd=folder,
            env={**_VARIABLES, **libraries, **dict.fromkeys(["HOME", "TMPDIR"], folder or bubblewrap.FOLDER)},
            start_new_session=True,
        )


@contextmanager
def _file_of(text: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        file.write(text.encode(errors="replace"))
        file.seek(0)
        os.fchmod(file.fileno(), 0o444)  # it has no name, and the box's user may open it again as /dev/stdin
        yield file


def _watch(popen: "subprocess.Popen[bytes]", deadline: float) -> tuple[str, str, str | None]:
    """Its stdout and stderr, until it ends or reaches a limit, which is then named."""
    assert popen.stdout and popen.stderr
    outputs = {popen.stdout.fileno(): bytearray(), popen.stderr.fileno(): bytearray()}
    room, limit, tick = OUTPUT_BYTES + len(STARTED), None, monotonic() + _TICK_SECONDS
    with selectors.DefaultSelector() as selector:
        for pipe in outputs:
            selector.register(pipe, selectors.EVENT_READ)
        while not limit:
            has_ended = popen.poll() is not None
            wait = 0 if has_ended else _TICK_SECONDS if selector.get_map() else 0.001
            if not (ready := selector.select(min(wait, deadline - monotonic()))) and has_ended:
                break
            for key, _ in ready:
                if not (chunk := os.read(key.fd, 2**16)):
                    selector.unregister(key.fd)
                outputs[key.fd] += chunk[: max(room, 0)]
                room -= len(chunk)
            if room < 0:
                limit = "output"
            elif monotonic() > deadline and not has_ended:
                limit = _TIME
            elif monotonic() > tick and not has_ended:
                limit, tick = _excess(popen.pid), monotonic() + _TICK_SECONDS
    stdout, stderr = (output.decode(errors="replace") for output in outputs.values())
    return stdout, stderr, limit


def _excess(pid: int) -> str | None:
    """The kernel limits each process's memory, and not their sum."""
    sizes = []
    with suppress(psutil.Error):
        for process in [leader := psutil.Process(pid), *leader.children(recursive=True)]:
            with suppress(psutil.Error):
                sizes.append(process.memory_info().rss)
    return "memory" if sum(sizes) > MEMORY_BYTES else "processes" if len(sizes) >= PROCESSES else None
