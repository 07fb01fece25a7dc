"""The first code in a box: it takes on the limits, then runs the program. It is sent as text, and imports no kleash."""

import json
import os
import random
import signal
import sys
from contextlib import suppress
from types import ModuleType, TracebackType

STARTED = "\x02"  # opens stdout, so that a box which never started isn't taken for a program that failed
MEMORY_BYTES = 2**30
FILE_BYTES = 64 * 2**20
PROCESSES = 32  # threads count too
_OPEN_FILES = 64
_PROGRAM = "main.py"


def _limit(seconds: float, is_boxed: bool, user: int | None) -> None:
    import resource  # not at the top, so that Windows gets as far as its refusal

    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:  # noqa: PTH123
        file.write("1000")  # if the machine runs out of memory, this goes first
    if user:
        for pipe in (1, 2):
            os.fchmod(pipe, 0o666)  # for /dev/stdout
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    limits = {resource.RLIMIT_FSIZE: FILE_BYTES, resource.RLIMIT_NOFILE: _OPEN_FILES, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = MEMORY_BYTES
    if is_boxed:  # outside, all of the user's processes would count
        limits[resource.RLIMIT_NPROC] = PROCESSES
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        most = most if hard < 0 else min(most, hard)
        resource.setrlimit(kind, (most, most))
    signal.alarm(int(min(seconds, 1e6)) + 5)  # in case its watcher is killed


def _show(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    while frames and frames.tb_frame.f_code.co_filename != _PROGRAM:
        frames = frames.tb_next
    sys.__excepthook__(kind, error.with_traceback(frames), frames)


def _main() -> None:
    descriptor, seconds, is_boxed, user, path = json.loads(sys.argv.pop(1))
    _limit(seconds, is_boxed, user)
    with open(descriptor, "rb") as given, open(_PROGRAM, "wb") as file:  # noqa: PTH123
        file.write(code := given.read(FILE_BYTES))
    os.listdir(os.path.dirname(os.__file__))  # noqa: PTH120, PTH208  (fails if the box's user can't read Python)
    sys.path += ["", *path]
    sys.argv[0], sys.excepthook = _PROGRAM, _show
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = _PROGRAM
    random.seed(0)  # so that a run can be repeated
    os.write(1, STARTED.encode())
    exec(compile(code, _PROGRAM, "exec"), vars(module))


if __name__ == "__main__":
    _main()
