"""Write files from a thread, so that whoever makes them can go on."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Condition

from .files import FileChunk


class BackgroundWriter:
    """One write at a time. Its error is raised once, by whichever method comes next."""

    def __init__(self) -> None:
        self._writing: Future[None] | None = None
        self._queue: SimpleQueue[FileChunk | None] = SimpleQueue()
        self._changed, self._held, self._is_abandoned = Condition(), 0, False

    def start(self, write: Callable[[Iterable[FileChunk]], None], chunks: Iterable[FileChunk], buffer: float) -> None:
        """Returns when it has taken all the chunks. It holds at most `buffer` bytes of them, or else just one."""
        self.wait()
        self._queue, self._held, self._is_abandoned = SimpleQueue(), 0, False
        with self._abandoning_on_error():
            thread = ThreadPoolExecutor(1, "kleash-writer")
            writing = self._writing = thread.submit(write, self._arriving())
            thread.shutdown(wait=False)
            writing.add_done_callback(lambda _: self._add(0))
            for name, content in chunks:
                with self._changed:
                    while self._held and self._held + len(content) > buffer and not writing.done():
                        self._changed.wait()
                self.check()
                self._add(len(content))
                self._queue.put(FileChunk(name, bytes(content)))  # a view would keep its place in Ray's store
            self._queue.put(None)

    def check(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            with self._abandoning_on_error():
                self._writing.result()
            self._writing = None

    def _arriving(self) -> Iterator[FileChunk]:
        while (chunk := self._queue.get()) and not self._is_abandoned:
            yield chunk
            self._add(-len(chunk.content))
        if self._is_abandoned:
            raise CancelledError

    def _add(self, size: int) -> None:
        with self._changed:
            self._held += size
            self._changed.notify()

    @contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        """Ctrl-C is one. The write then fails at its next chunk, and clears up before the error goes on."""
        try:
            yield
        except BaseException:
            if writing := self._writing:
                self._writing, self._is_abandoned = None, True
                self._queue.put(None)
                wait([writing])
                self._queue = SimpleQueue()  # lets go of what was left in it
            raise
