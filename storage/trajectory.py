"""One response, from the sampler to the loss. Each stage returns it with more filled in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .samples import Sample

# The names of scores.
REWARD_PART = "reward/"  # and the scorer's name
ENVIRONMENT_REWARD = f"{REWARD_PART}environment"
AGENT_REWARD = f"{REWARD_PART}agent"  # every episode of a user's own agent has it, if only as None
OWN_REWARDS = (ENVIRONMENT_REWARD, AGENT_REWARD)  # they come with an episode, and not from a scorer
JUDGE = "judge"
ACCURACY = "accuracy"  # a checker's score again, whether it is the judge or a part of the reward

PER_ACTION = ("logprobs", "values", "kept", "kept_logprob", "ref_logprobs")


class Ending(StrEnum):
    """Why an episode ended."""

    ANSWER = "answer"  # a whole turn with no call
    DONE = "done"  # the environment said so
    MAX_TURNS = "max_turns"
    LENGTH = "length"  # a turn reached max_new_tokens
    CONTEXT = "context"
    LOST = "lost"  # its environment or agent was started again, and took another course
    FAILED = "failed"  # its agent raised an error
    TIMEOUT = "timeout"
    NO_CALL = "no_call"  # its agent returned without asking the policy

    @property
    def is_finished(self) -> bool:
        return self in (Ending.ANSWER, Ending.DONE)


@dataclass(frozen=True, kw_only=True)
class EpisodeDetails:
    """What an agent's episode has beyond a single response."""

    ending: Ending
    turns: int
    longest_turn: int  # in tokens
    opening: str  # the text from the environment's `reset`
    messages: list[dict[str, Any]]  # all that follows the prompt
    reply: str  # the last turn, unless that was a call
    calls: Mapping[str, int]  # by the tool's name
    failures: Mapping[str, int]
    malformed_calls: int | None  # None with no tools
    observations_cut: int
    error: str | None = None  # why its agent gave no result
    # Files don't hold these.
    tool_seconds: float | None = None  # how long its shard waited for the user's code
    restarts: int | None = None  # of its environment
    environment: bytes | None = None  # a copy, for a reward function that takes it


class GreedyAnswer(NamedTuple):
    """The most likely answer to the same prompt, by which a checker judges an evaluation."""

    completion_text: str
    reply: str | None  # an agent's
    accuracy: float | None


@dataclass(frozen=True, eq=False, kw_only=True)
class Trajectory(Sample):
    """Its own arrays are [actions]. A field is None if the run doesn't have it, or its stage is still to come.

    An episode whose history was rewritten has several sequences, end to end. A model must read each by itself.
    """

    breaks: Sequence[int] = ()  # where in the completion each later sequence starts
    iteration: int
    policy_version: int
    row: int  # the prompt's place in the batch
    sample: int  # its number among the responses to that prompt
    prompt_index: int  # the prompt's place in the dataset
    task: str = ""

    # From the sampler.
    prompt_text: str
    completion_text: str  # an agent's is a transcript
    finished: bool
    prompt_cut: bool
    logprobs: np.ndarray
    kept_logprob: np.ndarray | None = None  # the log of the total probability that top-p and top-k kept
    values: np.ndarray | None = None  # a shared critic's
    episode: EpisodeDetails | None = None

    # From the reference.
    ref_logprobs: np.ndarray | None = None
    kl: float | None = None

    # From the scorers. A score is None if its scorer doesn't apply, and NaN if that failed.
    scores: Mapping[str, float | None] = field(default_factory=dict)
    reward: float | None = None  # the weighted sum of its parts, or NaN if they don't give one
    forfeits: Sequence[str] = ()  # the scores that it lacks by its own fault
    cut: Mapping[str, bool] = field(default_factory=dict)  # whether the text was shortened to fit each scorer
    metrics: Mapping[str, float] = field(default_factory=dict)  # from `log_metric`, as SCORER/NAME
    extra: Mapping[str, str] = field(default_factory=dict)  # from `log_extra`, likewise

    # From an evaluation.
    greedy: GreedyAnswer | None = None
    exploit: str | None = None  # if it was probed: the warning, if that quotes this response, or else empty

    @property
    def length(self) -> int:
        """In tokens that the policy chose."""
        return len(self.logprobs)

    @property
    def reply(self) -> str:
        """Its text; of an episode, the final turn's."""
        return self.episode.reply if self.episode else self.completion_text

    @property
    def opening(self) -> str:
        return self.episode.opening if self.episode else ""

    @property
    def is_lost(self) -> bool:
        """Its agent or environment broke, which must never pay."""
        return bool(self.episode and (self.episode.error or self.episode.ending is Ending.LOST))

    @property
    def has_outside_agent(self) -> bool:
        return bool(self.episode) and AGENT_REWARD in self.scores

    @property
    def is_forfeit(self) -> bool:
        """Its reward is then at most the worst of its batch."""
        return any(name.startswith(REWARD_PART) for name in self.forfeits)

    @property
    def is_unscored(self) -> bool:
        return self.is_forfeit or not self.length or (self.reward is not None and not math.isfinite(self.reward))

    @property
    def judge(self) -> float | None:
        return self.scores.get(JUDGE)

    @property
    def accuracy(self) -> float | None:
        return self.scores.get(ACCURACY)

    @property
    def greedy_accuracy(self) -> float | None:
        return self.greedy.accuracy if self.greedy else None

    def sequences(self) -> list["Trajectory"]:
        """Each has its own tokens, and all else of the episode."""
        if not self.breaks:
            return [self]
        ids, mask = (
            np.append(self.prompt, self.completion),
            np.append(np.zeros(len(self.prompt), bool), self.action_mask),
        )
        found = []
        for start, end in pairwise([0, *(len(self.prompt) + at for at in self.breaks), len(ids)]):
            first, actions = start + int(mask[start:end].argmax()), slice(mask[:start].sum(), mask[:end].sum())
            arrays = {name: array[actions] for name in PER_ACTION if (array := getattr(self, name)) is not None}
            tokens = {"prompt": ids[start:first], "completion": ids[first:end], "action_mask": mask[first:end]}
            found.append(replace(self, breaks=(), **tokens, **arrays))
        return found

    def followed_by(self, sequence: "Trajectory") -> "Trajectory":
        """It undoes `sequences`."""
        given = (name for name in PER_ACTION if getattr(self, name) is not None)
        return replace(
            self,
            breaks=(*self.breaks, len(self.completion)),
            completion=np.concatenate([self.completion, sequence.prompt, sequence.completion]),
            action_mask=np.concatenate([self.action_mask, np.zeros(len(sequence.prompt), bool), sequence.action_mask]),
            **{name: np.append(getattr(self, name), getattr(sequence, name)) for name in given},
        )

    def unscored(self) -> "Trajectory":
        """Without what the later stages added. A reward that came with the episode stays."""
        scores = {name: score for name, score in self.scores.items() if self.episode and name in OWN_REWARDS}
        later = dict.fromkeys(["values", "ref_logprobs", "kl", "reward", "greedy", "exploit"])
        return replace(self, scores=scores, forfeits=(), cut={}, metrics={}, extra={}, **later)
