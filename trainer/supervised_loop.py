"""One iteration of SFT, DPO or reward-model training: the next batch of examples, and one optimiser step."""

import json
from collections.abc import Iterator

from ..config.errors import RunError
from ..config.supervised import SupervisedSettings
from ..data.order import batch_indices
from ..data.prompts import Examples
from ..learner.supervised import Encoder, SupervisedLearner, SupervisedSpec
from ..monitor.metrics import tagged
from ..monitor.progress import ProgressReporter
from ..monitor.writers import Writers
from ..storage.checkpoints import Checkpoint
from ..storage.files import FileChunk
from ..storage.run import Metrics
from ..storage.run_folder import RunFolder
from ..storage.samples import Sample
from .loop import Loop
from .protocols import LearnerHandle

_BAD_STEPS_ALLOWED = 5
_SHORTENED = "shortened.json"


class SupervisedLoop(Loop):
    _evaluates_when_interrupted = True  # its model is saved then too
    _writers: Writers

    def __init__(
        self,
        settings: SupervisedSettings,
        spec: SupervisedSpec,
        encode: Encoder,
        examples: Examples,
        folder: RunFolder,
        learner: LearnerHandle,
    ) -> None:
        super().__init__(settings, spec.engine.iterations, folder, learner)
        self._settings, self._name, self._encode = settings, spec.task.name, encode
        self._training, self._batch_size = examples.training, min(settings.batch_size, len(examples.training))
        self._held_out = [sample for example in examples.held_out for sample in encode(example)[0]]
        self._progress = ProgressReporter(folder.path.name, self._iterations)
        self._evaluated, self._bad_steps = -1, 0
        self.shortened: set[int] = set()

    def _iterate(self, iteration: int) -> Metrics:
        indices = self._indices(iteration)
        encoded = [self._samples(index) for index in indices]
        self._is_between_iterations = False
        measured = self._learner.call(SupervisedLearner.update, iteration, [own for part, _ in encoded for own in part])
        self._done, self._is_concluded = iteration, False
        self.shortened.update(index for index, (_, was_cut) in zip(indices, encoded, strict=True) if was_cut)
        metrics = {"iteration": iteration, **tagged(self._name, measured)}
        self._writers.scalars(iteration, metrics)
        try:
            metrics |= self._evaluate() if self._is_evaluation_due() else {}
        finally:  # a judge that fails must not cost the step
            self._folder.append_metrics(metrics)
            self._folder.update_summary(iterations=iteration)
            self._is_between_iterations = True
        self._progress.report(metrics)
        self._bad_steps = 0 if f"{self._name}/grad_norm" in metrics else self._bad_steps + 1
        if self._bad_steps == _BAD_STEPS_ALLOWED:
            raise RunError(f"The gradient was infinite or NaN {self._bad_steps} times in a row. Lower lr.")
        return metrics

    def _indices(self, iteration: int) -> list[int]:
        return batch_indices(self._settings.seed, len(self._training), self._batch_size, iteration)

    def _samples(self, index: int) -> tuple[list[Sample], bool]:
        return self._encode(self._training[index])

    def _is_evaluation_due(self) -> bool:
        return self._done % self._settings.eval.every == 0 or self._done == self._iterations

    def _evaluate(self) -> Metrics:
        if not self._held_out or self._evaluated == self._done:
            return {}
        metrics = tagged("eval", self._learner.call(SupervisedLearner.evaluate, self._held_out))
        self._evaluated = self._done
        self._writers.scalars(self._done, metrics)
        evaluation = {"iteration": self._done} | {tag.removeprefix("eval/"): value for tag, value in metrics.items()}
        self._folder.update_summary(**{"end" if self._done else "start": evaluation})
        return metrics

    def _with_starting_weights(self, checkpoint: Checkpoint | None) -> None:
        """What to do at each start of a learner, before it gets the checkpoint's weights."""

    def _restore(self, checkpoint: Checkpoint | None) -> None:
        self._with_starting_weights(checkpoint)
        self._restore_learner(checkpoint)
        self._folder.rewind(self._done or -1)
        evaluated = self._last_whole_evaluation()
        self._writers = self._new_writers(evaluated)
        end = self._folder.run.summary["end"]
        end = end if end and 0 < end["iteration"] <= evaluated else None
        self._folder.update_summary(status="running", iterations=self._done, error=None, end=end)
        self._evaluated = end["iteration"] if end and "loss" in end else -1
        chunks = checkpoint.chunks(_SHORTENED) if checkpoint else ()
        self.shortened = {index for chunk in chunks for index in json.loads(bytes(chunk.content))}

    def _own_files(self) -> Iterator[FileChunk]:
        yield FileChunk(_SHORTENED, json.dumps(sorted(self.shortened)).encode())
