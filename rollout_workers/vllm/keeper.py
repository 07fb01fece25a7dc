"""The program that ends a worker's server and removes its folder, once that worker has ended, however it did.

It reads the server's process group from its input, a line at each change, until the input closes with the worker.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_GRACE_SECONDS = 5


def end_group(group: int, reap: Callable[[], object] = lambda: None) -> None:
    """Python's resource tracker is spared for a moment, in which it removes the others' shared memory and ends."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) == group and "multiprocessing.resource_tracker" not in str(process.cmdline()):
                process.kill()
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            time.sleep(0.02)
            reap()
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)


def _keep(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork():  # Ray kills an actor's children with it, so this must not be one
        return
    if group := int([0, *sys.stdin][-1]):
        end_group(group)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _keep(sys.argv[1])
