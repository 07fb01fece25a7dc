"""The training loop of every kind of run: iterate, checkpoint, stop when asked, and outlive a lost learner."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import NamedTuple

from ..cluster.members import LearnerLostError
from ..config.errors import KleashError, RunError
from ..config.supervised import SupervisedSettings
from ..config.train import TrainSettings
from ..learner.engine import Learner
from ..models.checks import ON, FastPaths
from ..monitor.callbacks import Callback, asks_to_stop
from ..monitor.curves import Curves
from ..monitor.repair import repair_metrics
from ..monitor.weights_and_biases import logging_to_wandb
from ..monitor.writers import Writers
from ..storage.checkpoints import Checkpoint
from ..storage.files import FileChunk
from ..storage.run import Metrics
from ..storage.run_folder import RunFolder
from .interrupts import Interrupts
from .protocols import LearnerHandle

log = logging.getLogger(__name__)

_UNCONCLUDED = "unconcluded"  # an empty file in a checkpoint


class Outcome(NamedTuple):
    must_checkpoint: bool = False
    stops: bool = False


class Loop(ABC):
    _evaluates_when_interrupted = False
    _interrupts: Interrupts

    def __init__(
        self, settings: TrainSettings | SupervisedSettings, iterations: int, folder: RunFolder, learner: LearnerHandle
    ) -> None:
        self._checkpoints, self._retries, self._iterations = settings.checkpoint, settings.cluster.retries, iterations
        self._job, self._folder = settings, folder
        self._learner = learner
        self._done = self._saved = 0
        self._is_stopping = False
        self._is_concluded = True  # iteration `_done` has had its evaluation, and the guard's decision on it
        self._is_between_iterations = True  # the learner's state is that of iteration `_done`, and can be saved

    @abstractmethod
    def _restore(self, checkpoint: Checkpoint | None) -> None:
        """Take up the run after iteration `_done`. The learner still has the starting weights."""

    @abstractmethod
    def _iterate(self, iteration: int) -> Metrics:
        """Train, set `_done`, clear `_is_concluded`, evaluate if that is due, and record the iteration."""

    @abstractmethod
    def _is_evaluation_due(self) -> bool: ...

    @abstractmethod
    def _evaluate(self) -> Metrics:
        """Evaluate the present weights, unless that has been done."""

    @abstractmethod
    def _own_files(self) -> Iterator[FileChunk]:
        """What a checkpoint needs besides the learner's state."""

    def _decide(self, metrics: Metrics) -> Outcome:
        """Act on iteration `_done`, now that it has had its evaluation."""
        return Outcome()

    def _drop_work(self) -> None:  # noqa: B027
        """Cancel what was started for later iterations."""

    def _fast_paths(self) -> dict[str, FastPaths]:
        return self._learner.call(Learner.fast_paths)

    def run(self, checkpoint: Checkpoint | None, callbacks: Sequence[Callback], interrupts: Interrupts) -> str:
        """Train from `checkpoint` on, and return the run's status. A lost learner costs only time."""
        self._interrupts = interrupts
        with logging_to_wandb(self._job, self._folder) as self._wandb, interrupts.deferred():
            return self._run_until_done(checkpoint, callbacks)

    def _run_until_done(self, checkpoint: Checkpoint | None, callbacks: Sequence[Callback]) -> str:
        losses, furthest = 0, 0
        while True:
            try:
                if losses:
                    self._learner.replace()
                    checkpoint = self._folder.checkpoints.newest()
                with self._saving_on_failure():
                    self._start(checkpoint)
                    status = self._train(callbacks)
                    self._drop_work()
                    if status != "interrupted" or self._evaluates_when_interrupted:
                        self._evaluate()
                    self._checkpoint()
                    return status
            except LearnerLostError as error:
                self._drop_work()
                losses, furthest = 1 if self._done > furthest else losses + 1, max(furthest, self._done)
                if losses > self._retries:
                    raise RunError(f"The learner was lost {losses} times with no progress. Last, {error}") from None
                log.warning("The learner is lost: %s Restarting from iteration %d.", error, self._saved)

    def _train(self, callbacks: Sequence[Callback]) -> str:
        if self._done == 0:
            self._evaluate()
        if not self._is_concluded:  # a fault had it saved before its end
            evaluated = self._evaluate() if self._is_evaluation_due() else {}
            self._conclude(self._folder.add_to_last_metrics(evaluated), callbacks, must_checkpoint=True)
        while self._done < self._iterations:
            if self._is_stopping:
                return "stopped"
            if self._interrupts.requested:
                return "interrupted"
            self._conclude(self._iterate(self._done + 1), callbacks)
        return "finished"

    def _conclude(self, metrics: Metrics, callbacks: Sequence[Callback], must_checkpoint: bool = False) -> None:
        outcome = self._decide(metrics)
        self._is_concluded, must_checkpoint = True, must_checkpoint or outcome.must_checkpoint
        if outcome.stops:
            self._stop()
        if must_checkpoint or self._done % self._checkpoints.every == 0:
            self._checkpoint(even_if_saved=must_checkpoint)
        if asks_to_stop(callbacks, metrics):
            self._stop()

    def _stop(self) -> None:
        """Written down at once, so that a run which is killed on its way out still stops when it is resumed."""
        if self._done < self._iterations:
            self._is_stopping = True
            self._folder.update_summary(stopped_at=self._done)

    def _start(self, checkpoint: Checkpoint | None) -> None:
        self._done = self._saved = checkpoint.iteration if checkpoint else 0
        self._is_between_iterations = True
        self._is_concluded = checkpoint is None or _UNCONCLUDED not in checkpoint.files
        summary = self._folder.run.summary
        self._is_stopping = summary.get("stopped_at") == self._done and summary["status"] != "stopped"
        self._folder.update_summary(stopped_at=self._done if self._is_stopping else None)
        if checkpoint:
            repair_metrics(self._folder, self._done, "tensorboard" in self._job.log)
        self._restore(checkpoint)
        self._folder.update_summary(fast_paths=(paths := self._fast_paths()))
        _say_which_are_off(paths)

    def _new_writers(self, evaluated: int) -> Writers:
        """To go on after iteration `_done`, with the evaluations up to `evaluated`."""
        curves = Curves.resumed(self._folder.path, self._done, evaluated) if "tensorboard" in self._job.log else None
        return Writers(curves, self._wandb)

    def _last_whole_evaluation(self) -> int:
        """What a restored run may keep: `_done`, or one less if the fault may have come in the middle of evaluating.

        A run that a callback stops is evaluated once more, on its way out.
        """
        return self._done - (not self._is_concluded or (self._is_stopping and not self._is_evaluation_due()))

    def _restore_learner(self, checkpoint: Checkpoint | None) -> None:
        for chunk in checkpoint.chunks("learner/") if checkpoint else ():
            self._learner.call(Learner.restore, chunk)

    def _checkpoint(self, even_if_saved: bool = False) -> None:
        if self._done > self._saved or even_if_saved:
            marks = [] if self._is_concluded else [FileChunk(_UNCONCLUDED, b"")]
            chunks = chain(self._learner.stream(Learner.checkpoint), marks, self._own_files())
            self._folder.save_checkpoint(self._done, chunks, self._checkpoints.keep)
            self._saved = self._done

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """When a scorer, a callback or the workers fail, the learner is sound and its work worth keeping."""
        try:
            yield
        except LearnerLostError:
            raise
        except Exception:
            if self._is_between_iterations:
                with suppress(KleashError, LearnerLostError, OSError):
                    self._checkpoint()
            if self._saved:
                log.info("Iteration %d is saved: `kleash resume %s` goes on from it.", self._saved, self._folder.path)
            raise


def _say_which_are_off(models: Mapping[str, FastPaths]) -> None:
    affected: dict[tuple[str, str], list[str]] = {}
    for model, paths in models.items():
        for path in ((name, state) for name, state in paths.items() if state != ON):
            affected.setdefault(path, []).append(model)
    for (name, state), names in affected.items():
        log.warning("The fast path %s is %s. The plain one runs instead, for: %s.", name, state, ", ".join(names))
