"""metrics.jsonl and the TensorBoard curves hold the same numbers, so each can be rebuilt from the other."""

import logging

from ..storage.run_folder import RunFolder
from .curves import Curves, stored_scalars

log = logging.getLogger(__name__)


def repair_metrics(folder: RunFolder, done: int, uses_tensorboard: bool) -> None:
    """Leave one sound line for each iteration up to `done`, where either record still has it."""
    lines, curves = folder.sound_metrics(), stored_scalars(folder.path / "tensorboard")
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
            redrawn.scalars(step, {tag: value for tag, value in lines[step].items() if tag.startswith("eval/")})
            redrawn.scalars(step, {tag: value for tag, value in lines[step].items() if not tag.startswith("eval/")})
