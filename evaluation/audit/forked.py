"""A reward function in a fork of this process: whatever probes do to it, the run's own copy never knows."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Pipe
from pathlib import Path

from ...rewards.protocol import Scorer, ScorerError, Scores, ScoringBatch
from ...usercode.child import serve_as_fork
from ...usercode.faults import Fault, Raised
from ...usercode.processes import Fork


class _Loaded:
    def __init__(self, build: Callable[[], Scorer]) -> None:
        self._build = build

    @cached_property
    def _scorer(self) -> Scorer:
        return self._build()

    def score(self, batch: ScoringBatch) -> Scores:
        return self._scorer.score(batch)

    def close(self) -> None:
        pass


class ForkedScorer:
    """A fork takes milliseconds, where a new process would load torch again; and it can hold any callable."""

    def __init__(self, name: str, build: Callable[[], Scorer], seconds: float) -> None:
        self._name, self._loaded, self._seconds = name, _Loaded(build), seconds
        self._fork: Fork | None = None

    def score(self, batch: ScoringBatch) -> Scores:
        self._fork = self._fork or self._forked()
        try:
            return self._fork.call("score", batch, seconds=self._seconds)
        except Fault as fault:
            if not isinstance(fault, Raised):
                self.close()
            elif fault.refusal:
                raise fault.refusal from None
            raise ScorerError.on(batch, self._name, str(fault)) from None

    def close(self) -> None:
        if self._fork:
            self._fork.end()
            self._fork = None

    def _forked(self) -> Fork:
        (ours, theirs), parent = Pipe(), os.getpid()
        with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (pid := os.fork()):
                try:
                    ours.close()
                    _leave_the_parent_alone()
                    serve_as_fork(theirs, self._loaded, parent)
                finally:
                    os._exit(1)
        with suppress(OSError):  # on both sides, since either may be first
            os.setpgid(pid, pid)

        def reap() -> None:
            os.waitpid(pid, 0)

        return Fork(ours, pid, reap)


def _leave_the_parent_alone() -> None:
    gc.freeze()  # its objects' finalisers are its own to run
    silence = Path(os.devnull).open("r+")  # noqa: SIM115
    for descriptor in range(3):
        os.dup2(silence.fileno(), descriptor)
    sys.stdin = sys.stdout = sys.stderr = silence
    if torch := sys.modules.get("torch"):  # its pool of threads stayed behind
        torch.set_num_threads(1)
