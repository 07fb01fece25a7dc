"""An episode's turns, as token ids; and the trajectory that they make."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..data.order import Stream, generator
from ..data.prompts import Purpose, RolloutRequest, Shard
from ..storage.trajectory import Ending, Trajectory
from .sampler import Completion, Request, Seed, Stops


class Limits(NamedTuple):
    turn_tokens: int
    prompt_tokens: int | None
    episode_tokens: int | None = None  # of one sequence, with its prompt
    turns: int = 1


@dataclass(eq=False)
class Turn:
    """Ids are only ever appended, so the learner reads exactly what the sampler read."""

    request: Request
    parent: "Turn | None"  # whose `ids` its prefix starts with
    key: tuple[int, ...]  # what it read, and how often that had been read before. Timing can't change it
    completion: Completion = Completion([], [], False)  # noqa: RUF009

    @property
    def ids(self) -> list[int]:
        return self.request.prefix + self.completion.ids


class Episode:
    def __init__(self, request: RolloutRequest, shard: Shard, seed: int, limits: Limits, stops: Stops) -> None:
        """Its randomness depends on its place in the run, never on which worker plays it.

        Every evaluation uses the same numbers, so a change between two of them comes from the policy.
        """
        self.request, self.limits, self.stops, self._shard = request, limits, stops, shard
        stream, iteration = (Stream.SAMPLE, shard.iteration) if shard.purpose is Purpose.TRAIN else (Stream.EVALUATE, 0)
        self.seed = Seed(seed, stream, iteration, request.row, request.sample)
        self.prompt_cut = False
        self.turns: list[Turn] = []
        self.ending: Ending | None = None
        self._asked = Counter[int]()

    @property
    def group_seed(self) -> int:
        """For the user's code. A group's episodes share it, so that they are compared on the same problem."""
        seed = self.seed
        return int(generator(seed.run, Stream.ENVIRONMENT, seed.iteration, seed.row).integers(2**31))

    def limit_met_by(self, prefix: list[int]) -> Ending | None:
        """Why there can be no turn that reads this."""
        if len(self.turns) == self.limits.turns:
            return Ending.MAX_TURNS
        return Ending.CONTEXT if self._room(prefix) < 1 else None

    def begin_turn(
        self, prefix: list[int], parent: Turn | None = None, most: int | None = None, stops: Sequence[str] = ()
    ) -> Turn:
        """Its completion is still to come. `most` tokens and the `stops` can only end it sooner than the run's."""
        key = ()
        if self.limits.turns > 1:
            read = int.from_bytes(hashlib.sha256(np.array(prefix, "<i8").tobytes()).digest()[:8])
            key = read, self._asked[read]
            self._asked[read] += 1
        size = min(self.limits.turn_tokens, self._room(prefix), most or self.limits.turn_tokens)
        seed = None if self._shard.purpose is Purpose.GREEDY else self.seed._replace(turn=key)
        request = Request(prefix, size, seed, self.stops._replace(strings=(*self.stops.strings, *stops)))
        self.turns.append(turn := Turn(request, parent, key))
        return turn

    def ending_after(self, turn: Turn) -> Ending:
        """If that is its last."""
        if turn.completion.stopped:
            return Ending.ANSWER
        is_full = self._room(turn.ids) < 1 and len(turn.completion.ids) < self.limits.turn_tokens
        return Ending.CONTEXT if is_full else Ending.LENGTH

    def sequences(self) -> list[list[Turn]]:
        """Each turn is in one, after its parent if it is the first that continues that. The order ignores timing."""
        found: list[list[Turn]] = []
        for turn in sorted(self.turns, key=lambda turn: (len(turn.request.prefix), turn.key)):
            if continued := next((turns for turns in found if turns[-1] is turn.parent), None):
                continued.append(turn)
            else:
                found.append([turn])
        return found

    def trajectory(self, prompt_text: str, text: str) -> Trajectory:
        assert self.ending
        sequences = self.sequences()
        prompt = sequences[0][0].request.prefix if sequences else []
        drawn = [turn.completion for turns in sequences for turn in turns]
        ends = [end - len(prompt) for end in accumulate(len(turns[-1].ids) for turns in sequences)]
        return Trajectory(
            np.array(prompt, np.int64),
            np.array([token for turns in sequences for token in turns[-1].ids][len(prompt) :], np.int64),
            np.array([acts for turns in sequences for acts in _action_mask(turns)][len(prompt) :], bool),
            _joined([turn.kept_tokens for turn in drawn], np.int64),
            breaks=ends[:-1],
            iteration=self._shard.iteration,
            policy_version=self._shard.policy_version,
            row=self.request.row,
            sample=self.request.sample,
            prompt_index=self.request.prompt_index,
            prompt_text=prompt_text,
            completion_text=text,
            finished=self.ending.is_finished,
            prompt_cut=self.prompt_cut,
            logprobs=np.array([logprob for turn in drawn for logprob in turn.logprobs], np.float32),
            kept_logprob=_joined([turn.kept_logprob for turn in drawn], np.float32),
            values=_joined([turn.values for turn in drawn], np.float32),
        )

    def _room(self, ids: list[int]) -> int:
        limit = self.limits.episode_tokens
        return limit - len(ids) if limit else self.limits.turn_tokens


def _action_mask(turns: list[Turn]) -> Iterator[bool]:
    end = 0
    for turn in turns:
        yield from [False] * (len(turn.request.prefix) - end) + [True] * len(turn.completion.ids)
        end = len(turn.ids)


def _joined(turns: list[Sequence[float]], dtype: type) -> np.ndarray | None:
    return np.array([value for turn in turns for value in turn], dtype) if any(map(len, turns)) else None
