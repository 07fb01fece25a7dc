"""Before a run goes on, make its stored evaluations fit to compare with: whole, and scored by today's scorers."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from ..config.errors import InputError, RunError
from ..storage.checkpoints import Checkpoint
from ..storage.files import FileChunk
from ..storage.run_folder import RunFolder
from ..storage.trajectories import Trajectories
from .guard import Rollback
from .tasks import Guards, TaskAnswers

log = logging.getLogger(__name__)


class PolicyStates(Protocol):
    def state(self) -> Iterator[FileChunk]:
        """The present one, to be pinned."""
        ...

    def sample_from(self, version: int, state: Checkpoint | None = None) -> None:
        """Have the workers answer with an earlier `state`, or with the present one."""
        ...


@dataclass(frozen=True)
class StoredEvaluations:
    """The policy must hold the starting weights, and is left with those of any earlier iteration."""

    folder: RunFolder
    answers: TaskAnswers
    policy: PolicyStates
    last: int
    rollbacks: Sequence[Rollback]

    def bring_up_to_date(self, guards: Guards) -> None:
        folder = self.folder
        if is_outdated := folder.outdated_scores.exists():
            log.warning("The stored evaluations are being scored again, so that the verdict compares like with like.")
            if 0 not in folder.pinned.iterations():  # the new scorers may like the starting model best
                folder.pinned.save(0, self.policy.state())
        for iteration in folder.evaluated_iterations():
            if iteration <= self.last and (responses := self._renewed(iteration, is_outdated)):
                folder.write_responses("evaluations", iteration, responses)
        if is_outdated:
            self._pin_the_best(guards.candidates(folder.response_files("evaluations"), self.rollbacks))

    def _renewed(self, iteration: int, is_outdated: bool) -> Trajectories | None:
        """None if the file stays as it is, or has been set aside."""
        file, stored = self.folder.response_file("evaluations", iteration), None
        try:
            stored = Trajectories.read(file)
        except InputError as error:
            fault = str(error).rstrip(".")
        else:
            if not is_outdated:
                return self.answers.compare_with(stored) if iteration == 0 else None
            fault = f"{file} can't be scored again, since the evaluation prompts have changed too"
            stored = stored if self.answers.has_prompts_of(stored) else None
            reads_them = "a scorer reads the environments" * self.answers.needs_environments
            if cause := self.folder.outdated_scores.read_text() or reads_them:
                fault, stored = f"{file} can't be scored again, since {cause}", None
        if stored and not self.answers.lacks_greedy_answers(stored):
            return self.answers.evaluate(iteration, stored)
        state = next(self._states(iteration), None) if iteration else None
        if state or iteration == 0:
            if not stored:
                log.warning("%s. That evaluation is being run again.", fault)
            self.policy.sample_from(iteration, state)
            return self.answers.evaluate(iteration)
        if stored:
            return self.answers.evaluate(iteration, stored)
        with suppress(FileNotFoundError):
            file.replace(file.with_suffix(".unused"))
        log.warning(
            "%s. Its weights are gone, so the guard goes on without the evaluation of iteration %d. If you have a "
            "copy of the file, put it back and resume again.",
            fault,
            iteration,
        )
        return None

    def _states(self, iteration: int) -> Iterator[Checkpoint]:
        """With the weights that were evaluated. A checkpoint that follows a rollback holds others."""
        was_undone = any(rollback.iteration == iteration for rollback in self.rollbacks)
        for saved in (self.folder.pinned, *([] if was_undone else [self.folder.checkpoints])):
            with suppress(RunError):
                yield saved.whole(iteration)

    def _pin_the_best(self, ranked: list[int]) -> None:
        """Of those whose weights are still there. The latest pin is the best one."""
        best, pinned = next(state for iteration in ranked for state in self._states(iteration)), self.folder.pinned
        if best.path.parent != pinned.folder:
            pinned.save(best.iteration, best.chunks("learner/"))
        pinned.keep_only(range(best.iteration + 1))
