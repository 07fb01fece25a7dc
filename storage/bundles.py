"""Files on the driver that other nodes need: a model folder, or reward code."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from ..config.errors import InputError, RunError
from .files import FileChunk, file_hash, read_chunks, write_chunks

_KEPT_IN_MEMORY_BYTES = 2**18


@dataclass(frozen=True)
class BundledFile:
    name: str
    size: int
    modified_ns: int
    sha256: str
    # Small files are copied at the start, so that editing reward code can't disturb a run.
    content: bytes | None = field(repr=False)


@dataclass(frozen=True)
class Bundle:
    root: Path
    files: tuple[BundledFile, ...]

    @staticmethod
    def of(root: Path, paths: Iterable[Path]) -> "Bundle":
        try:
            return Bundle(root, tuple(_describe(root, path) for path in sorted(set(paths))))
        except OSError as error:
            raise InputError(f"Can't read {error.filename}: {error.strerror}.") from None

    @cached_property
    def digest(self) -> str:
        listing = "".join(f"{file.sha256} {file.name}\n" for file in self.files)
        return hashlib.sha256(listing.encode()).hexdigest()

    def find(self) -> Path | None:
        """Where this process can read the files: in their own place if unchanged, or in the node's cache."""
        if all(_is_unchanged(self.root / file.name, file) for file in self.files):
            return self.root
        return cached if (cached := self._cache()).is_dir() else None

    def folder(self) -> Path:
        """Small files that have been edited since are written to the cache as they were."""
        if not self.find() and all(file.content is not None for file in self.files):
            write_chunks(inbox := self.inbox(), self.chunks())
            self.install(inbox)
        if (found := self.find()) is None:
            raise RunError(f"The files in {self.root} changed or went away while the run was using them.")
        return found

    def chunks(self) -> Iterator[FileChunk]:
        for file in self.files:
            if file.content is not None:
                yield FileChunk(file.name, file.content)
            elif _is_unchanged(self.root / file.name, file):
                yield from read_chunks(self.root, [file.name])
            else:
                raise RunError(f"{self.root / file.name} changed or went away while the run was using it.")

    def inbox(self) -> Path:
        """A new folder on this node, in which to gather `chunks` for `install`."""
        self._cache().parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=".incoming-", dir=self._cache().parent))

    def install(self, inbox: Path) -> None:
        try:
            if damaged := [file.name for file in self.files if file_hash(inbox / file.name) != file.sha256]:
                raise RunError(f"{self.root / damaged[0]} changed while the run was sending it to another node.")
            with FileLock(self._cache().parent / ".lock", timeout=60):
                if not self._cache().exists():  # another actor on this node may have been quicker
                    inbox.rename(self._cache())
        finally:
            shutil.rmtree(inbox, ignore_errors=True)

    def _cache(self) -> Path:
        return cache_folder() / self.digest


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kleash"


def _describe(root: Path, path: Path) -> BundledFile:
    stat = path.stat()
    content = path.read_bytes() if stat.st_size <= _KEPT_IN_MEMORY_BYTES else None
    digest = file_hash(path) if content is None else hashlib.sha256(content).hexdigest()
    return BundledFile(path.relative_to(root).as_posix(), stat.st_size, stat.st_mtime_ns, digest, content)


def _is_unchanged(path: Path, file: BundledFile) -> bool:
    try:
        stat = path.stat()
    except OSError:
        return False
    return (stat.st_size, stat.st_mtime_ns) == (file.size, file.modified_ns) and os.access(path, os.R_OK)
