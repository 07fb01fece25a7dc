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

_GRACE_SECONDS = 5


def end_group(group: int, reap: Callable[[], object] = lambda: None) -> None:
    """It is asked first, since a killed vLLM would leave its shared memory behind."""
    deadline = time.monotonic() + _GRACE_SECONDS
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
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
