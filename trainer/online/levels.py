"""A task that pays more than another must not look like an advantage, nor its rewards like outliers."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace

from ...config.train import ADVANTAGES
from ...learner.controllers import Moments
from ...storage.checkpoints import Checkpoint
from ...storage.files import FileChunk
from ...storage.scores import unit_of
from ...storage.trajectories import Trajectories
from .settings import TrainSettings

_FILE = "levels.json"


class Levels:
    """`ppo.center_rewards` for each task. A running mean, since a batch may have just one response to a task."""

    def __init__(self, settings: TrainSettings, checkpoint: Checkpoint | None) -> None:
        ppo, self._unit = settings.ppo, unit_of(settings.kl.beta)
        is_needed = len(settings.tasks) > 1 and settings.has_reward
        self._is_on = is_needed and ppo.center_rewards and ppo.advantage in ADVANTAGES
        stored = json.loads(b"".join(chunk.content for chunk in checkpoint.chunks(_FILE)) or "{}") if checkpoint else {}
        self._scores = {task: Moments(**moments) for task, moments in stored.items()}

    def centred(self, batch: Trajectories) -> Trajectories:
        if not self._is_on:
            return batch
        for task, responses in batch.by_task().items():
            self._scores[task] = self._scores.get(task, Moments()).including(responses.rewards(), self._unit)
        return Trajectories(replace(each, reward=(each.reward or 0) - self._scores[each.task].mean) for each in batch)

    def checkpoint_files(self) -> Iterator[FileChunk]:
        if self._scores:
            yield FileChunk(_FILE, json.dumps({task: asdict(each) for task, each in self._scores.items()}).encode())
