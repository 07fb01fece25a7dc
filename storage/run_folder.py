"""Write a run folder. One process does, and an existing run is never overwritten."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import Timeout

from ..config.errors import InputError, RunError
from .background import BackgroundWriter
from .checkpoints import Checkpoints
from .files import FileChunk, remove_folder, remove_partials, undo_half_replacements, write_file, write_json
from .run import Metrics, Run, run_lock
from .stored import AUDIT_FILE, EVAL_FILE, RUN_FORMAT, SIDE_FILES
from .trajectories import Trajectories


def choose_out(out: Path | None, default: str) -> Path:
    """`out` if it is free. With no `out`, the first free one of runs/DEFAULT, runs/DEFAULT-2, ..."""
    if out is None:
        names = (default if number == 1 else f"{default}-{number}" for number in count(1))
        out = next(path for name in names if not (path := Path("runs", name).absolute()).exists())
    check_writable(out)
    if out.is_dir() and any(path.name not in (".lock", *_side_files(out)) for path in out.iterdir()):
        can_resume = (out / "metrics.jsonl").exists() and not (out / "config.json").exists()
        hint = f", or continue it with `kleash resume {out}`" if can_resume else ""
        raise InputError(f"{out} already exists, and kleash never overwrites it. Choose another out{hint}.")
    return out


def check_writable(out: Path) -> None:
    try:
        parent = next(path for path in (out, *out.parents) if path.exists())
    except OSError as error:
        raise InputError(f"Can't write to {out}: {error.strerror}. Choose another out.") from None
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.R_OK):
        raise InputError(f"Can't write to {out}: {parent} is not a writable folder. Choose another out.")


def _side_files(folder: Path) -> tuple[str, ...]:
    """Those of an audit or an evaluation that came first."""
    has_any = any((folder / name).exists() for name in (AUDIT_FILE, EVAL_FILE))
    return (*SIDE_FILES, "report.html", *(path.name for path in folder.glob("eval-*/"))) if has_any else ()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = Run(path)
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.pinned = Checkpoints(path / "pinned")
        self.saving = BackgroundWriter()
        self.outdated_scores = path / ".outdated-scores"  # exists until a changed scorer has seen the evaluations

    @staticmethod
    @contextmanager
    def create(path: Path, config: str, summary: dict[str, Any]) -> Iterator["RunFolder"]:
        """If bad input comes to light before anything was recorded, `path` is left free for another try."""
        existed = path.exists()
        with _explained_disk_errors(path):
            path.mkdir(parents=True, exist_ok=True)
        with RunFolder.open(path) as folder:
            choose_out(path, "")  # again, now that we hold the lock
            try:
                write_file(path / "config.yaml", config)
                folder.write_summary({"status": "running", "iterations": 0, **summary})
                yield folder
            except InputError:
                if not folder.run.metrics:
                    folder._clear(keep_folder=existed)
                raise

    @staticmethod
    @contextmanager
    def open(path: Path) -> Iterator["RunFolder"]:
        try:
            held = run_lock(path).acquire(timeout=1)  # `kleash status` takes the lock for an instant
        except Timeout:
            raise InputError(f"Another process is writing the run {path}. Wait for it, or stop it.") from None
        except OSError as error:
            raise InputError(f"Can't write to {path}: {error.strerror}.") from None
        with held, _explained_disk_errors(path):
            undo_half_replacements(path)
            yield RunFolder(path)

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.path / "summary.json", {"format": RUN_FORMAT, **summary})

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Record in the summary why the block ended early."""
        try:
            yield
        except BaseException as error:
            with suppress(OSError):
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    self.update_summary(status="interrupted")
                else:
                    self.update_summary(status="failed", error=str(error) or type(error).__name__)
            raise

    def update_summary(self, **changes: Any) -> None:
        """Figures for `start` or `end` join those that it has of the same iteration: DPO measures in two ways."""
        summary = self.run.summary
        for key in changes.keys() & {"start", "end"}:
            if (old := summary.get(key)) and (new := changes[key]) and old["iteration"] == new["iteration"]:
                changes[key] = old | new
        self.write_summary(summary | changes)

    def append_metrics(self, metrics: Metrics) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def write_metrics(self, lines: Iterable[Metrics]) -> None:
        write_file(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines))

    def add_to_last_metrics(self, further: Metrics) -> Metrics:
        *earlier, last = self.run.metrics or [{}]
        self.write_metrics([*earlier, last | further] if last else [])
        return last | further

    def sound_metrics(self) -> dict[int, Metrics]:
        """The lines that can be read, by iteration."""
        file, lines = self.path / "metrics.jsonl", {}
        for text in (file.read_bytes() if file.exists() else b"").splitlines():
            with suppress(ValueError, LookupError, TypeError):
                line = json.loads(text)
                lines[int(line["iteration"])] = line
        return lines

    def has_every_line(self, iterations: int) -> bool:
        with suppress(InputError, LookupError, TypeError):
            return [line["iteration"] for line in self.run.metrics] == list(range(1, iterations + 1))
        return False

    def write_responses(self, kind: str, iteration: int, responses: Trajectories) -> None:
        """`kind` is the subfolder: trajectories or evaluations."""
        first = self.response_file(kind, 0 if kind == "evaluations" else 1)
        write_file(self.response_file(kind, iteration), responses.to_parquet(like=first))

    def response_file(self, kind: str, iteration: int) -> Path:
        return self.path / kind / f"{iteration:06d}.parquet"

    def evaluated_iterations(self) -> list[int]:
        """Whether their files are there or not."""
        lines = self.sound_metrics().items()
        logged = (iteration for iteration, line in lines if any(tag.startswith("eval/") for tag in line))
        return sorted({0, *logged, *self.pinned.iterations(), *self.response_files("evaluations")})

    def response_files(self, kind: str) -> dict[int, Path]:
        files = (file for file in (self.path / kind).glob("*.parquet") if file.stem.isdecimal())
        return dict(sorted((int(file.stem), file) for file in files))

    def save_checkpoint(self, iteration: int, chunks: Iterable[FileChunk], keep: int, buffer: float = 0) -> None:
        """With a `buffer`, up to that many bytes may still be unwritten when this returns. `saving` has them."""

        def save(arriving: Iterable[FileChunk]) -> None:
            """Older checkpoints go only once the new one is in place."""
            self.checkpoints.save(iteration, arriving)
            self.checkpoints.keep_only(self.checkpoints.iterations()[-keep:])
            self._drop_outdone_pins()

        self.saving.wait()
        if buffer:
            self.saving.start(save, chunks, buffer)
        else:
            save(chunks)

    def pin(self, iteration: int, chunks: Iterable[FileChunk]) -> None:
        """Keep this state as the best so far."""
        self.saving.wait()  # which pins are outdone depends on which checkpoints there are
        self.pinned.save(iteration, chunks)
        self._drop_outdone_pins()

    def _drop_outdone_pins(self) -> None:
        """A run that goes back to a checkpoint needs what was best then."""
        pins = self.pinned.iterations()
        moments = [*self.checkpoints.iterations(), *pins[-1:]]
        self.pinned.keep_only({max((pin for pin in pins if pin <= moment), default=-1) for moment in moments})

    def rewind(self, iteration: int) -> None:
        """Forget what was recorded after `iteration`, which is about to be run again."""
        remove_partials(self.path)
        for saved in (self.checkpoints, self.pinned):
            saved.keep_only(range(iteration + 1))
        self.write_metrics(line for number, line in self.sound_metrics().items() if number <= iteration)
        for kind in ("trajectories", "evaluations"):
            for number, file in self.response_files(kind).items():
                if number > iteration:
                    file.unlink()

    def forget_evaluation(self, iteration: int) -> None:
        """The latest one, if there is one, which is about to be run again."""
        self.pinned.keep_only(range(iteration))
        self.response_file("evaluations", iteration).unlink(missing_ok=True)

    def _clear(self, keep_folder: bool) -> None:
        if not keep_folder:
            remove_folder(self.path)
            return
        for path in self.path.iterdir():
            if path.name not in _side_files(self.path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def _explained_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        saved = Checkpoints(path / "checkpoints").iterations()
        advice = (
            f"The checkpoint of iteration {saved[-1]} is whole: free some space, then `kleash resume {path}`."
            if saved
            else "Free some space, or choose an out on another disk."
        )
        raise RunError(f"The disk is full: can't write to {path} ({error.strerror}). {advice}") from None
