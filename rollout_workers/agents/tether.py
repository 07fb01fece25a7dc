"""Becomes the program in its arguments, which ends with all that it started once no one can write to its input.

It must lead a process group. The watcher is no child of the worker's, since Ray may kill those with it.
"""

import os
import select
import signal
import sys
import time

_GRACE_SECONDS = 1.0

if __name__ == "__main__":
    if not os.fork():
        os.close(1)  # else the program's end would go unseen
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        watched = select.poll()
        watched.register(0, select.POLLHUP)
        watched.poll()
        time.sleep(_GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
