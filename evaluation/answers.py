"""The policy's answers to the evaluation prompts: sampled or stored, scored, and probed for an exploit."""

import logging
from dataclasses import replace
from typing import Any

from ..config.guard import GuardSettings
from ..data.prompts import Prompts, Purpose
from ..storage.meter import counted
from ..storage.trajectories import Trajectories
from ..storage.trajectory import JUDGE, GreedyAnswer, Trajectory
from .exploit import Evaluated, find_exploit
from .prober import Prober, Responder

log = logging.getLogger(__name__)


class HeldOutAnswers:
    def __init__(
        self,
        workers: Responder,
        prompts: Prompts,
        probing: GuardSettings | None = None,
        audit: dict[str, Any] | None = None,
    ) -> None:
        """With no settings for `probing`, no exploit is looked for. `audit` is the one that the run opened with."""
        self._workers, self._requests, self._audit = workers, prompts.held_out(), audit
        self._probing = None if self.needs_environments else probing
        if probing and not self._probing:
            log.info("A scorer takes `environments`, so the reward is not probed for exploits.")
        self._prober = Prober(self._requests, workers)
        self._checkers = [scorer.column for scorer in workers.scorers if scorer.settings.is_checker]
        self._start: tuple[Trajectories, Evaluated] | None = None

    def evaluate(self, version: int, stored: Trajectories | None = None) -> Trajectories:
        """The answers of a `stored` evaluation are only scored again, which needs no weights."""
        responses, found = self._answers(version, stored), None
        if version == 0:
            self.compare_with(responses)
        elif self._start and self._probing:
            start, now = self._as_of(version, *self._start), Evaluated(responses, self._prober)
            found = find_exploit(start, now, self._probing, self._audit)
        if not self._start:
            return responses
        warnings = {found.row: found.text} if found else {}
        return Trajectories(replace(response, exploit=warnings.get(at, "")) for at, response in enumerate(responses))

    def rescored(self, stored: Trajectories) -> Trajectories:
        """With today's scores. It needs no weights, so if no greedy answers are stored a checker judges the sampled."""
        if not self.lacks_greedy_answers(stored):
            return self._answers(0, stored)
        return self._workers.submit(Purpose.EVALUATE, 0, 0, self._requests, stored.unscored()).result()

    def compare_with(self, start: Trajectories) -> None:
        """The starting model's evaluation, beside which later ones are probed for an exploit."""
        if not self.has_prompts_of(start):
            unprobed = ", and the reward is no longer probed" * bool(self._probing)
            log.warning(
                "The evaluation prompts are not those of the start, or are now read differently. "
                "The verdict goes by those that are still the same%s.",
                unprobed,
            )
        elif self._probing:
            self._start = start, Evaluated(start, self._prober)

    def has_prompts_of(self, evaluation: Trajectories) -> bool:
        now = [(request.prompt_index, request.text) for request in self._requests]
        return now == [(response.prompt_index, response.prompt_text) for response in evaluation]

    @property
    def needs_environments(self) -> bool:
        """They are not stored, so an evaluation can't be scored again."""
        return any(scorer.environment for scorer in self._workers.scorers)

    def lacks_greedy_answers(self, evaluation: Trajectories) -> bool:
        return bool(self._checkers) and not any(response.greedy for response in evaluation)

    def _as_of(self, version: int, start: Trajectories, evaluated: Evaluated) -> Evaluated:
        """So that a reward's own schedule doesn't pass for what training has gained."""
        rescored = self._prober.as_of(start, version)
        return evaluated if rescored is start else Evaluated(rescored, self._prober)

    def _answers(self, version: int, stored: Trajectories | None) -> Trajectories:
        """Sampled answers to the evaluation prompts; with a checker, the greedy answers beside them."""
        given = _answers_in(stored) if stored else {}
        has_greedy = self._checkers and not (stored and self.lacks_greedy_answers(stored))
        pending = [
            self._workers.submit(purpose, version, version, self._requests, given.get(purpose))
            for purpose in ([Purpose.EVALUATE, Purpose.GREEDY] if has_greedy else [Purpose.EVALUATE])
        ]
        sampled, *greedy = [each.result() for each in counted(pending, len(pending))]
        if greedy:
            return Trajectories(map(_with_greedy, sampled, *greedy))
        if JUDGE in self._checkers:  # a checker as judge goes by the greedy answers alone
            return Trajectories(map(_without_judge, sampled))
        return sampled


def _with_greedy(sampled: Trajectory, greedy: Trajectory) -> Trajectory:
    """A checker as judge goes by the greedy answer. With no judge, a checker in the reward is its own."""
    judge = greedy.scores.get(JUDGE, sampled.scores.get(JUDGE, greedy.accuracy))
    answer = GreedyAnswer(greedy.completion_text, greedy.reply if greedy.episode else None, greedy.accuracy)
    return replace(sampled, greedy=answer, scores={**sampled.scores, JUDGE: judge})


def _without_judge(response: Trajectory) -> Trajectory:
    return replace(response, scores={name: score for name, score in response.scores.items() if name != JUDGE})


def _answers_in(evaluation: Trajectories) -> dict[Purpose, Trajectories]:
    """Without their scores. Of a greedy answer only the text is stored, which is all that a checker reads."""
    greedy = [_as_greedy(response.unscored(), response.greedy) for response in evaluation if response.greedy]
    return {Purpose.EVALUATE: evaluation.unscored()} | ({Purpose.GREEDY: Trajectories(greedy)} if greedy else {})


def _as_greedy(sampled: Trajectory, answer: GreedyAnswer) -> Trajectory:
    episode = sampled.episode and replace(sampled.episode, reply=answer.reply)
    return replace(sampled, completion_text=answer.completion_text, episode=episode)
