"""Which weights sample which batch. The answer depends on the settings alone, never on timing."""

from collections.abc import Iterator, Mapping
from functools import partial

from ...data.prompts import Prompts, Purpose, RolloutRequest, mixed_batch
from ...models.weight_sync import Weights
from ...models.weights import from_chunk, to_chunks
from ...storage.checkpoints import Checkpoint
from ...storage.files import FileChunk
from ...storage.meter import counted
from ...storage.trajectories import Batch, Trajectories
from ..protocols import LearnerHandle, Version
from ..workers import Pending, Workers
from .resampling import with_ties_replaced
from .settings import TrainSettings


class Rollouts:
    """Iteration n samples with version n − 1 − max_staleness of the weights."""

    def __init__(self, workers: Workers, prompts: Mapping[str, Prompts], settings: TrainSettings) -> None:
        self._workers, self._prompts, self._settings = workers, prompts, settings.rollout
        self._seed, self._last, self._weights = settings.seed, settings.iterations, settings.weights
        self._lag = settings.rollout.max_staleness
        self._batches: dict[int, dict[str, Pending]] = {}

    def collect(self, iteration: int) -> dict[str, Batch]:
        """This iteration's batch, by task. Later ones whose weights exist are started, to run during the update."""
        size, group = self._settings.batch_size, self._settings.samples_per_prompt
        for ahead in range(iteration, min(iteration + self._lag, self._last) + 1):
            if ahead not in self._batches:
                tasks = mixed_batch(self._prompts, self._weights, self._seed, ahead, size, group)
                self._batches[ahead] = {task: self._submit(task, ahead, asked) for task, asked in tasks.items()}

        def further(task: str, rows: range) -> Trajectories:
            return self._submit(
                task, iteration, self._prompts[task].further(self._seed, iteration, rows, group)
            ).result()

        batch, rows, pending = {}, size // group, self._batches[iteration]
        for task in counted(pending, len(pending)):  # a task's ties are replaced from its own prompts
            first, rounds = pending[task].result(), self._settings.resample_tied
            batch[task] = with_ties_replaced(first, partial(further, task), rounds, rows - len(first) // group)
            rows += batch[task].further_prompts or 0
        del self._batches[iteration], pending
        self._forget_before(iteration - self._lag)  # now, so that the next version can have its memory
        return batch

    def broadcast(self, version: int, weights: Version) -> None:
        self._forget_before(version - self._lag)
        self._workers.versions[version] = weights

    def older_weights(self, learner: LearnerHandle) -> Iterator[FileChunk]:
        """The versions that coming batches need and the learner no longer has."""
        for version, parts in sorted(self._workers.versions.items())[:-1]:
            for number, part in enumerate(map(learner.get, parts)):
                yield from to_chunks(f"{_prefix(version)}-{number:03d}", part.views())

    def restore(self, learner: LearnerHandle, checkpoint: Checkpoint | None) -> None:
        """Hold only the older versions that the checkpoint has."""
        self._workers.versions.clear()
        for version in range(max(checkpoint.iteration - self._lag, 0), checkpoint.iteration) if checkpoint else ():
            assert checkpoint
            parts = (Weights.of(from_chunk(chunk)) for chunk in checkpoint.chunks(f"{_prefix(version)}-"))
            self.broadcast(version, [learner.put(part) for part in parts])

    def roll_back(self, iteration: int, restored: Version) -> None:
        """After a rollback, no batch may come from the abandoned weights: all versions are the restored ones."""
        self.cancel()
        self._workers.versions.clear()
        self._workers.versions |= dict.fromkeys(range(max(iteration - self._lag, 0), iteration + 1), restored)

    def cancel(self) -> None:
        while self._batches:
            for pending in self._batches.popitem()[1].values():
                pending.cancel()

    def close(self) -> None:
        self.cancel()
        self._workers.versions.clear()

    def _submit(self, task: str, iteration: int, requests: list[RolloutRequest]) -> Pending:
        return self._workers.by_task[task].submit(Purpose.TRAIN, iteration, max(iteration - 1 - self._lag, 0), requests)

    def _forget_before(self, oldest: int) -> None:
        for version in [version for version in self._workers.versions if version < oldest]:
            del self._workers.versions[version]


def _prefix(version: int) -> str:
    return f"versions/{version:06d}"
