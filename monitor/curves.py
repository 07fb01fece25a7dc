"""TensorBoard event files. Each write reaches the disk at once, so the curves follow the run."""

import io
import logging
import math
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ..storage.run import Metrics
from ..storage.run_folder import RunFolder
from ..storage.trajectory import Trajectory
from .texts import readable

log = logging.getLogger(__name__)

_SAMPLES_SHOWN = 8

Event: Any = event_pb2.Event  # pyright: ignore[reportAttributeAccessIssue]
Summary: Any = summary_pb2.Summary  # pyright: ignore[reportAttributeAccessIssue]


class Curves:
    def __init__(self, folder: Path, keep_through: int = -1, but_for: tuple[str, ...] = ()) -> None:
        """Start a new file, which takes over what the earlier ones hold up to step `keep_through`.

        At that last step, it leaves out the tags that start with one of `but_for`.
        """
        folder.mkdir(exist_ok=True)
        earlier = _files(folder)
        kept = (
            event
            for event in _events(earlier)
            if event.step < keep_through + (not _starts(event.summary.value[0].tag, but_for))
        )
        self._file = folder / f"events.out.tfevents.{time.time_ns()}.kleash"
        self._append([Event(wall_time=time.time(), file_version="brain.Event:2"), *kept])
        for file in earlier:
            file.unlink()

    @staticmethod
    def resumed(run: Path, done: int, evaluated: int) -> "Curves":
        """After iteration `done`, with the evaluations up to `evaluated`, which is `done` or one less."""
        return Curves(run / "tensorboard", done or -1, ("eval/", "guard/") * (evaluated < done))

    def scalars(self, step: int, metrics: Metrics) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items() if "/" in tag]
        self._append([Event(wall_time=time.time(), step=step, summary=Summary(value=values))])

    def text(self, step: int, tag: str, text: str) -> None:
        # TensorBoard renders Markdown. In an indented block, whatever a model wrote stays text.
        block = "\n".join(f"    {line}" for line in re.split(r"\r\n|[\r\n]", text))
        self._append([Event(wall_time=time.time(), step=step, summary=text_pb(tag, block))])

    def samples(self, step: int, tag: str, responses: Sequence[Trajectory]) -> None:
        texts = (
            f"prompt:     {readable(each.prompt_text, each.opening)}\ncompletion: {each.completion_text}\n"
            f"reward:     {'none' if each.reward is None or math.isnan(each.reward) else format(each.reward, '.4g')}"
            for each in responses[:_SAMPLES_SHOWN]
        )
        self.text(step, tag, "\n\n".join(texts))

    def _append(self, events: Iterable[Any]) -> None:
        records = io.BytesIO()
        writer = RecordWriter(records)
        for event in events:
            writer.write(event.SerializeToString())
        with self._file.open("ab") as file:
            file.write(records.getbuffer())


def repair_metrics(folder: RunFolder, done: int, uses_tensorboard: bool) -> None:
    """metrics.jsonl and the curves hold the same numbers, so each is rebuilt from the other, up to `done`."""
    lines, curves = folder.sound_metrics(), _stored_scalars(folder.path / "tensorboard")
    iterations = range(1, done + 1)
    missing = curves.keys() - lines.keys()
    rebuilt = {step: {"iteration": step, **curves[step]} for step in iterations if step in missing}
    folder.write_metrics(line for step in iterations if (line := lines.get(step) or rebuilt.get(step)))
    if rebuilt:
        log.warning("metrics.jsonl had lost %d iterations, which are now rebuilt from tensorboard/.", len(rebuilt))
    if lost := [step for step in iterations if step not in lines and step not in rebuilt]:
        log.warning(
            "metrics.jsonl has lost %d iterations, the first being %d, and tensorboard/ lacks them too. The run goes "
            "on without those lines; put the file back from a copy to have them.",
            len(lost),
            lost[0],
        )
    if uses_tensorboard and (undrawn := [step for step in iterations if step in lines and step not in curves]):
        log.warning("tensorboard/ had lost %d iterations, which are now rebuilt from metrics.jsonl.", len(undrawn))
        redrawn = Curves(folder.path / "tensorboard", keep_through=done)
        for step in undrawn:
            redrawn.scalars(step, {tag: value for tag, value in lines[step].items() if _starts(tag, ("eval/",))})
            redrawn.scalars(step, {tag: value for tag, value in lines[step].items() if not _starts(tag, ("eval/",))})


def _starts(tag: str, prefixes: tuple[str, ...]) -> bool:
    return re.sub("^tasks/[^/]+/", "", tag).startswith(prefixes)


def _stored_scalars(folder: Path) -> dict[int, Metrics]:
    """By step. TensorBoard keeps them in single precision."""
    steps: dict[int, Metrics] = {}
    for event in _events(_files(folder)):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                steps.setdefault(event.step, {})[value.tag] = value.simple_value
    return steps


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("events.out.tfevents.*"))


def _events(files: list[Path]) -> Iterator[Any]:
    seen = set()  # a crash between writing the new file and removing the old leaves two copies
    for file in files:
        for record in RawEventFileLoader(str(file)).Load():
            event = Event.FromString(record)
            key = (event.step, *(value.tag for value in event.summary.value))
            if event.summary.value and key not in seen:
                seen.add(key)
                yield event
