"""The evaluator that samples: it stores the held-out answers, shows them to the guard, and pins the best state."""

import logging
import math
import textwrap

from ..config.errors import printable
from ..monitor.metrics import evaluation_metrics, tag_of
from ..storage.run import Metrics
from .cuts import cut_counts, warn_of_cuts
from .evaluator import Record
from .guard import Rollback
from .stored import PolicyStates, StoredEvaluations
from .tasks import Guards, TaskAnswers

log = logging.getLogger(__name__)

_SAMPLES_LOGGED = 32


class GuardedEvaluator:
    def __init__(
        self, answers: TaskAnswers, guards: Guards, policy: PolicyStates, record: Record, renews: bool
    ) -> None:
        """New `guards` are told of the run so far.

        If it `renews` the stored evaluations, the policy must have the starting weights, and may be left with others.
        """
        self._answers, self.guards, self._policy = answers, guards, policy
        folder, self._writers, last = record
        self._folder, self._has_warned_of_cuts = folder, False
        rollbacks = [Rollback(**stored) for stored in folder.run.summary.get("rollbacks", [])]
        rollbacks = [rollback for rollback in rollbacks if rollback.iteration <= last]
        folder.forget_evaluation(last + 1)
        if renews:
            StoredEvaluations(folder, answers, policy, last, rollbacks).bring_up_to_date(guards)
        guards.replay(folder.response_files("evaluations"), rollbacks, best=folder.pinned.iterations())
        folder.update_summary(**guards.summary())
        folder.outdated_scores.unlink(missing_ok=True)

    def evaluate(self, iteration: int) -> Metrics:
        if self.guards.has_seen(iteration):
            return {}
        responses = self._answers.evaluate(iteration)
        if failed := sum(math.isnan(response.judge or 0) for response in responses):
            log.warning("Iteration %d: the judge failed on %d of %d responses.", iteration, failed, len(responses))
        if not self._has_warned_of_cuts:
            self._has_warned_of_cuts = warn_of_cuts(responses)
        self._folder.write_responses("evaluations", iteration, responses)
        self._folder.update_summary(**cut_counts(responses))
        for task, its in responses.by_task().items():
            self._writers.samples(iteration, tag_of(task, "eval/samples"), its[:_SAMPLES_LOGGED])
        self._announce(iteration, "guard/findings", self.guards.observe(iteration, responses))
        if self.guards.best == iteration:
            self._folder.pin(iteration, self._policy.state())
        return evaluation_metrics(responses, self.guards.weights)

    def note(self, rollback: Rollback) -> None:
        self.guards.note(rollback)
        self._announce(rollback.iteration, "guard/rollbacks", [str(rollback)])

    def _announce(self, iteration: int, tag: str, findings: list[str]) -> None:
        for finding in findings:
            log.warning("Iteration %d: %s", iteration, printable(finding))
        if findings:
            self._writers.text(iteration, tag, "\n\n".join(textwrap.fill(finding, 90) for finding in findings))
        self._folder.update_summary(**self.guards.summary())
