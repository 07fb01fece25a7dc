"""The loop of every kind of run: step, evaluate, checkpoint, stop when asked, and outlive a lost learner."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from typing import Any

from ..cluster.members import LearnerLostError
from ..cluster.resources import free_memory
from ..cluster.signals import Interrupts
from ..config.errors import KleashError, RunError
from ..evaluation.evaluator import Evaluator, Record
from ..learner.engine import Learner
from ..models.checks import ON, FastPaths
from ..monitor.callbacks import Callback, asks_to_stop
from ..monitor.curves import Curves, repair_metrics
from ..monitor.progress import ProgressReporter, Stopwatch
from ..monitor.weights_and_biases import logging_to_wandb
from ..monitor.writers import Writers
from ..storage.checkpoints import UNCONCLUDED, Checkpoint
from ..storage.files import FileChunk
from ..storage.meter import Phase
from ..storage.run import Metrics
from ..storage.run_folder import RunFolder
from .job import Job
from .protocols import Actors

log = logging.getLogger(__name__)

_IDLE_ITERATIONS_ALLOWED = 5
_LOOKAHEAD = 100_000  # iterations in which evaluations are counted, for the time left
_CHECKPOINT_BUFFER = 16 * 2**30  # of one that is being written, the driver holds at most this


class Trainer:
    def __init__(
        self, job: Job[Any], actors: Actors, folder: RunFolder, callbacks: Sequence[Callback], interrupts: Interrupts
    ) -> None:
        self._job, self._actors, self._folder = job, actors, folder
        self._callbacks, self._interrupts = callbacks, interrupts
        self._evaluators: list[Evaluator] = []
        self._done = self._idle = 0
        self._saved = 0  # the newest checkpoint's iteration. Until `folder.saving` is done, it may not be whole
        self._is_stopping = False
        self._is_evaluated = False  # iteration `_done`
        self._is_concluded = True  # it has had any evaluation that is due, and the guard's decision on that
        self._can_save = True  # the learner's state is that of iteration `_done`

    def run(self, checkpoint: Checkpoint | None) -> str:
        """Train from `checkpoint` on, and return the run's status. A lost learner costs only time."""
        job, losses, furthest = self._job, 0, 0
        job.attach(self._actors, self._folder)
        with logging_to_wandb(job.settings, self._folder) as self._wandb, self._interrupts.deferred(), closing(job):
            while True:
                try:
                    if losses:
                        self._actors.learner.replace()
                        checkpoint = self._folder.checkpoints.newest()
                    with self._saving_on_failure():
                        self._start(checkpoint)
                        status = self._train()
                        job.drop_work()
                        if status != "interrupted" or job.evaluates_when_interrupted:
                            self._evaluate()
                        self._checkpoint()
                        return status
                except LearnerLostError as error:
                    job.drop_work()
                    losses, furthest = 1 if self._done > furthest else losses + 1, max(furthest, self._done)
                    if losses > job.settings.cluster.retries:
                        raise RunError(f"The learner was lost {losses} times with no progress. Last, {error}") from None
                    log.warning("The learner is lost: %s Restarting from iteration %d.", error, self._saved)

    def _train(self) -> str:
        if self._done == 0:
            self._evaluate()
        if not self._is_concluded:  # a fault had it saved before its end
            evaluated = self._evaluate() if self._job.is_evaluation_due(self._done) else {}
            self._conclude(self._folder.add_to_last_metrics(evaluated), must_checkpoint=True)
        while self._done < self._job.iterations:
            if self._is_stopping:
                return "stopped"
            if self._interrupts.requested:
                return "interrupted"
            self._folder.saving.check()
            self._conclude(self._iterate(self._done + 1))
        return "finished"

    def _iterate(self, iteration: int) -> Metrics:
        watch, evaluated = Stopwatch(), {}
        with self._progress.phase("sampling"):
            batch = self._job.next_batch(iteration)
        self._can_save = False
        with self._progress.phase("training"):
            metrics, why_idle = self._job.step(iteration, batch)
        self._done, self._is_evaluated, self._is_concluded = iteration, False, False
        try:
            if self._job.is_evaluation_due(iteration):
                with watch("eval"):
                    evaluated = self._evaluate()
        finally:  # a judge that fails must not cost the step
            times = {"time/iteration": watch.elapsed, **watch.laps} if self._job.logs_times else {}
            line = self._write_down(metrics | times, evaluated)
            self._can_save = True
        self._idle = self._idle + 1 if why_idle else 0
        if self._idle == min(_IDLE_ITERATIONS_ALLOWED, self._job.iterations):
            raise RunError(f"Nothing was learned in {self._idle} iterations in a row: {why_idle}.")
        return line

    def _write_down(self, metrics: Metrics, evaluated: Metrics) -> Metrics:
        self._writers.scalars(self._done, metrics)
        line = {"iteration": self._done, **metrics, **evaluated}
        self._folder.append_metrics(line)
        self._folder.update_summary(iterations=self._done)
        self._progress.report(line)
        return line

    def _evaluate(self) -> Metrics:
        metrics: Metrics = {}
        for evaluator in () if self._is_evaluated else self._evaluators:
            with self._progress.phase("evaluating"):
                measured = evaluator.evaluate(self._done)
            if measured:
                self._writers.scalars(self._done, measured)
                metrics |= measured
        self._is_evaluated = True
        return metrics

    def _conclude(self, metrics: Metrics, must_checkpoint: bool = False) -> None:
        decision = self._job.decide(self._done, metrics)
        if rollback := decision.rollback:
            self._folder.saving.wait()
            pinned = self._folder.pinned.whole(rollback.to)
            self._can_save = False
            self._job.roll_back(rollback, pinned)
            self._can_save = must_checkpoint = True
        self._is_concluded = True
        if decision.stops:
            self._stop()
        if must_checkpoint or self._done % self._job.settings.checkpoint.every == 0:
            goes_on = self._done < self._job.iterations and not (self._is_stopping or self._interrupts.requested)
            self._checkpoint(even_if_saved=must_checkpoint, in_background=goes_on and not must_checkpoint)
        if asks_to_stop(self._callbacks, metrics):
            self._stop()

    def _stop(self) -> None:
        """Written down at once, so that a run which is killed on its way out still stops when it is resumed."""
        if self._done < self._job.iterations:
            self._is_stopping = True
            self._folder.update_summary(stopped_at=self._done)

    def _start(self, checkpoint: Checkpoint | None) -> None:
        """Take up the run after the checkpoint's iteration, and drop whatever was written about later ones."""
        job, folder, summary = self._job, self._folder, self._folder.run.summary
        done = self._done = self._saved = checkpoint.iteration if checkpoint else 0
        self._can_save = True
        self._is_concluded = checkpoint is None or UNCONCLUDED not in checkpoint.files
        self._is_stopping = summary.get("stopped_at") == done and summary["status"] != "stopped"
        # A fault may have come in the middle of an evaluation. A run that a callback stops has one on its way out.
        is_torn = not self._is_concluded or (self._is_stopping and not job.is_evaluation_due(done))
        self._is_evaluated = done > 0 and not is_torn and (summary.get("end") or {}).get("iteration") == done
        evaluated, uses_curves = done - is_torn, "tensorboard" in job.settings.log
        if checkpoint:
            repair_metrics(folder, done, uses_curves)
        folder.rewind(done or -1)
        stopped_at = done if self._is_stopping else None
        folder.update_summary(status="running", iterations=done, error=None, stopped_at=stopped_at)
        self._writers = Writers(Curves.resumed(folder.path, done, evaluated) if uses_curves else None, self._wandb)
        self._evaluators = job.start(Record(folder, self._writers, evaluated), checkpoint)
        if self._evaluators and job.is_evaluation_due(done) and not self._is_evaluated:  # as when it now ends here
            self._is_concluded &= done in folder.evaluated_iterations()
        self._progress = ProgressReporter(folder.path.name, done, job.iterations, self._phases_to_come())
        folder.update_summary(fast_paths=(paths := self._actors.fast_paths()))
        _say_which_are_off(paths)

    def _phases_to_come(self) -> dict[str, int]:
        ahead = range(self._done + 1, self._job.iterations + 1)
        due = sum(map(self._job.is_evaluation_due, near := ahead[:_LOOKAHEAD])) * len(ahead) // max(len(near), 1)
        evaluations = (max(due, 1) + (self._done == 0)) * len(self._evaluators)
        return {"sampling": len(ahead), "training": len(ahead), "evaluating": evaluations}

    def _checkpoint(self, even_if_saved: bool = False, in_background: bool = False) -> None:
        """The state has been copied when this returns. Unless `in_background`, it is on the disk too."""
        with Phase("saving a checkpoint"):
            self._folder.saving.wait()
            if self._done > self._saved or even_if_saved:
                marks = [] if self._is_concluded else [FileChunk(UNCONCLUDED, b"")]
                chunks = chain(self._actors.learner.stream(Learner.checkpoint), marks, self._job.checkpoint_files())
                buffer = min(_CHECKPOINT_BUFFER, free_memory() / 4) if in_background else 0
                self._folder.save_checkpoint(self._done, chunks, self._job.settings.checkpoint.keep, buffer)
                self._saved = self._done

    def _finish_saving(self) -> None:
        """Whatever ends the training. If the checkpoint fails, the one before is the newest again."""
        try:
            with Phase("saving a checkpoint"):
                self._folder.saving.wait()
        finally:
            if self._saved not in (whole := self._folder.checkpoints.iterations()):
                self._saved = max(whole, default=0)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """When a scorer, a callback or the workers fail, the learner is sound and its work worth keeping."""
        try:
            try:
                yield
            finally:
                self._finish_saving()
        except LearnerLostError:
            raise
        except Exception:
            if self._can_save:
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
