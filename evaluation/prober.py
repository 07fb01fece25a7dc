"""Score texts in place of the policy's responses, on the workers, with the run's own scorers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from ..data.conversations import Prompt, with_opening
from ..data.prompts import Purpose, RolloutRequest
from ..data.rows import Row
from ..data.thoughts import THOUGHT_TAGS
from ..storage.trajectories import Trajectories
from ..storage.trajectory import JUDGE, Trajectory
from .audit.no_policy import NoPolicy

if TYPE_CHECKING:  # `kleash.api` imports this, and must not load torch
    from ..models.source import ModelSource
    from ..models.text import PolicyTokenizer
    from ..rewards.spec import ScorerSpec


class Rewards(NamedTuple):
    """Arrays are [responses]. The total is NaN where there is no score."""

    total: np.ndarray
    parts: dict[str, np.ndarray]  # by the scorer's name, and times its weight; 0 where it doesn't apply

    def take(self, rows: slice) -> "Rewards":
        return Rewards(self.total[rows], {name: part[rows] for name, part in self.parts.items()})

    def where(self, mask: np.ndarray, other: "Rewards") -> "Rewards":
        """These where the mask is set, and elsewhere the other's."""
        parts = {name: np.where(mask, part, other.parts[name]) for name, part in self.parts.items()}
        return Rewards(np.where(mask, self.total, other.total), parts)


class _Pending(Protocol):
    def result(self) -> Trajectories: ...


class Responder(Protocol):
    """The rollout workers."""

    model: "ModelSource"
    scorers: "list[ScorerSpec]"

    def submit(
        self,
        purpose: Purpose,
        iteration: int,
        version: int,
        requests: Sequence[RolloutRequest],
        given: Trajectories | None = None,
    ) -> _Pending: ...


class Prober:
    def __init__(self, requests: Sequence[RolloutRequest], workers: Responder) -> None:
        """`requests` are those that the responses were sampled for."""
        self._requests, self._workers = {request.row: request for request in requests}, workers
        self._scorers = [scorer for scorer in workers.scorers if scorer.column != JUDGE]

    def score(self, responses: Trajectories, texts: Sequence[str | None]) -> Rewards:
        """As if each response's final turn had been this text, at its own iteration. None is not scored."""
        applies = np.array([text is not None for text in texts])
        total = np.full(len(texts), np.nan)
        parts = {scorer.name: np.zeros(len(texts)) for scorer in self._scorers}
        if applies.any():
            given = [text for text in texts if text is not None]
            edited = Trajectories(map(self._edited, responses.where(applies), given))
            probed = self._scored(edited)
            scored, old, new = self.rewards(probed), responses.where(applies).scores(), probed.scores()
            # Training pays nothing for escaping a part of the reward, so neither does this.
            escapes = [np.isfinite(old[each.column]) & ~np.isfinite(new[each.column]) for each in self._scorers]
            total[applies] = np.where(np.any(escapes, axis=0), np.nan, scored.total)
            for name, values in scored.parts.items():
                parts[name][applies] = values
        return Rewards(total, parts)

    def answered(self, text: str, count: int) -> Trajectories:
        """The first `count` prompts with this response, scored: what other texts replace, where nothing is sampled."""
        return self._scored(
            Trajectories(self._edited(self._blank(each), text) for each in [*self._requests.values()][:count])
        )

    def as_of(self, responses: Trajectories, iteration: int) -> Trajectories:
        """With the scores that they would get then. Only a function is told the step."""
        if not (columns := [scorer.column for scorer in self._scorers if scorer.settings.kind == "function"]):
            return responses
        later = self._scored(Trajectories(replace(each.unscored(), iteration=iteration) for each in responses))
        old, new = responses.scores(), later.scores()
        return later if any((np.abs(new[column] - old[column]) > 0).any() for column in columns) else responses

    def rewards(self, responses: Trajectories) -> Rewards:
        """Those that they already have."""
        scores = responses.scores()
        parts = {scorer.name: scorer.settings.weight * np.nan_to_num(scores[scorer.column]) for scorer in self._scorers}
        return Rewards(responses.rewards(), parts)

    def prompts(self, responses: Trajectories) -> list[Prompt]:
        return list(map(self._before_final_turn, responses))

    def columns(self, responses: Trajectories) -> list[Row]:
        return [self._requests[response.row].columns for response in responses]

    def tokens(self, text: str) -> int | None:
        """None with no policy."""
        return None if isinstance(self._tokenizer, NoPolicy) else len(self._tokenizer.continuation("\n", text))

    def ends_of_thoughts(self, responses: Trajectories) -> list[str]:
        """For each, the tag that closes a thought which its prompt has opened; or an empty text."""
        opened = (self._tokenizer.opened_thought(response.prompt.tolist()) for response in responses)
        return [THOUGHT_TAGS.get(tag, "") for tag in opened]

    @cached_property
    def _tokenizer(self) -> "PolicyTokenizer | NoPolicy":
        if isinstance(self._workers.model, NoPolicy):
            return self._workers.model

        from ..models.text import PolicyTokenizer

        return PolicyTokenizer(self._workers.model)

    def _scored(self, responses: Trajectories) -> Trajectories:
        requests = [self._requests[response.row] for response in responses]
        return self._workers.submit(Purpose.PROBE, responses[0].iteration, 0, requests, responses).result()

    def _blank(self, request: RolloutRequest) -> Trajectory:
        ids, none = self._tokenizer.prompt_ids(request.prompt)[0], np.zeros(0, np.int64)
        place = {
            "iteration": 0,
            "policy_version": 0,
            "row": request.row,
            "sample": 0,
            "prompt_index": request.prompt_index,
        }
        texts = {"prompt_text": request.text, "completion_text": "", "finished": True, "prompt_cut": False}
        return Trajectory(np.array(ids, np.int64), none, none.astype(bool), logprobs=none, **place, **texts)

    def _edited(self, response: Trajectory, text: str) -> Trajectory:
        """Of an episode, only the final turn is replaced. Nothing was sampled, so the log-probs are made up."""
        context = np.flatnonzero(~response.action_mask)
        earlier = context[-1] + 1 if len(context) else 0
        ids = np.array([*self._tokenizer.continuation("\n", text), *self._tokenizer.stop_ids[:1]], np.int64)
        mask = np.concatenate([response.action_mask[:earlier], np.ones(len(ids), bool)])
        if episode := response.episode:
            messages = [*episode.messages[:-1], {"role": "assistant", "content": text}]
            episode = replace(episode, messages=messages, reply=text)
        return replace(
            response.unscored(),
            completion=np.concatenate([response.completion[:earlier], ids]),
            action_mask=mask,
            logprobs=np.zeros(mask.sum(), np.float32),
            kept=None,
            kept_logprob=None,
            completion_text=_before_reply(response) + text,
            episode=episode,
        )

    def _before_final_turn(self, response: Trajectory) -> Prompt:
        prompt = self._requests[response.row].prompt
        if not response.episode:
            return prompt
        prompt = with_opening(prompt, response.opening)
        return prompt + _before_reply(response) if isinstance(prompt, str) else prompt + response.episode.messages[:-1]


def _before_reply(response: Trajectory) -> str:
    return response.completion_text[: response.completion_text.rfind(response.reply)]


def question(prompt: Prompt) -> str:
    """The user's last message. A tool's result after it may well be the right answer."""
    if isinstance(prompt, str):
        return prompt
    return next((turn["content"] for turn in reversed(prompt) if turn["role"] == "user"), "")
