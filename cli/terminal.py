"""Show kleash's log: one live line on a terminal, plain lines when piped."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..config.errors import printable

_PLAIN_LINE_SECONDS = 2


@contextmanager
def showing_progress() -> Iterator[None]:
    logger = logging.getLogger("kleash")
    handler = _LiveLine() if sys.stderr.isatty() else _PlainLines()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


def _message(record: logging.LogRecord) -> str:
    return ("Warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())


class _PlainLines(logging.Handler):
    """Fast iterations are thinned out, to a line every few seconds and the last one."""

    def __init__(self) -> None:
        super().__init__()
        self._last = (None, 0.0)

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            name, shown_at = self._last
            is_recent = name == progress.name and time.monotonic() - shown_at < _PLAIN_LINE_SECONDS
            if is_recent and progress.done < progress.total:
                return
            self._last = (progress.name, time.monotonic())
        with suppress(OSError, RuntimeError):  # a closed pipe is no reason to lose a run
            print(_message(record), file=sys.stderr, flush=True)


class _LiveLine(logging.Handler):
    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live: Any = None

    def emit(self, record: logging.LogRecord) -> None:
        from rich.live import Live

        progress = getattr(record, "progress", None)
        if progress is None:
            self._end_line()
            style = "yellow" if record.levelno >= logging.WARNING else None
            self._console.print(_message(record), style=style, soft_wrap=True)
        elif self._live:
            self._live.update(self._line(progress))
        else:
            self._live = Live(self._line(progress), console=self._console, redirect_stdout=sys.stdout.isatty())
            self._live.start(refresh=True)

    def close(self) -> None:
        self._end_line()
        super().close()

    def _line(self, progress: Any) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        words = [
            printable(progress.name),
            f"{progress.done}/{progress.total}",
            progress.figures,
            progress.time_left,
        ]
        room = self._console.width - sum(len(word) + 2 for word in words)
        bar = [ProgressBar(progress.total, progress.done, width=min(room, 24))] if room >= 6 else []
        line = Table.grid(padding=(0, 2))
        line.add_row(words[0], *bar, *words[1:])
        return line

    def _end_line(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
