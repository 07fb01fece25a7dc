"""From a shard's requests to its trajectories: in one turn each, or in as many as an agent takes."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol

from anyio.from_thread import start_blocking_portal

from ..config.agents import Batching
from ..data.conversations import Prompt
from ..data.prompts import Shard
from ..models.text import PolicyTokenizer
from ..storage.bundles import Bundle
from ..storage.meter import counting
from ..storage.trajectories import Trajectories
from ..storage.trajectory import Trajectory
from .episodes import Episode, Limits
from .sampler import Sampler, Stops
from .turns import OutOfStepError, Seat, Turns

log = logging.getLogger(__name__)


class Agent(Protocol):
    """What gives the policy its turns: kleash's loop of tools, or a program of the user's."""

    async def play(self, seat: Seat) -> Trajectory:
        """All of a shard's episodes are played at once, on one event loop."""
        ...


class AgentSpec(Protocol):
    """A checked description that any node can start an agent from."""

    @property
    def timeout(self) -> float:
        """How long one hang in the user's code holds up a shard."""
        ...

    @property
    def patience(self) -> float | None:
        """How long it may be silent, unless it keeps its own time limits."""
        ...

    @property
    def reward(self) -> str | None:
        """The name of the score that comes with its episodes, if any."""
        ...

    @property
    def bundles(self) -> list[Bundle]: ...

    @property
    def fingerprints(self) -> list[str | None]:
        """Of its code. That which gives its reward comes last."""
        ...

    def shown(self, prompt: Prompt) -> Prompt:
        """What the policy will read first, as far as that is known before an episode."""
        ...

    def check_template(self, tokenizer: PolicyTokenizer, prompt: Prompt) -> None: ...

    def start(self, tokenizer: PolicyTokenizer) -> AbstractAsyncContextManager[Agent]: ...


class Player(Protocol):
    def play(self, sampler: Sampler, shard: Shard, seed: int) -> AbstractContextManager[Trajectories]:
        """Their environments live until the block ends."""
        ...

    def close(self) -> None: ...


def start_player(tokenizer: PolicyTokenizer, limits: Limits, agent: AgentSpec | None, batching: Batching) -> Player:
    return _ManyTurns(tokenizer, limits, agent, batching) if agent else _OneTurn(tokenizer, limits)


def _episodes(tokenizer: PolicyTokenizer, limits: Limits, shard: Shard, seed: int) -> list[Episode]:
    stops = Stops(tokenizer.stop_ids, tokenizer.stop_strings)
    return [Episode(request, shard, seed, limits, stops) for request in shard.requests]


class _OneTurn(NamedTuple):
    tokenizer: PolicyTokenizer
    limits: Limits

    @contextmanager
    def play(self, sampler: Sampler, shard: Shard, seed: int) -> Iterator[Trajectories]:
        tokenizer, episodes = self.tokenizer, _episodes(*self, shard, seed)
        groups = {request.row: request for request in shard.requests}
        encoded = {row: tokenizer.prompt_ids(each.prompt, self.limits.prompt_tokens) for row, each in groups.items()}
        texts, responses = {row: request.text for row, request in groups.items()}, []
        turns = [episode.begin_turn(encoded[episode.request.row][0]) for episode in episodes]
        completions = sampler.generate([turn.request for turn in turns])
        for episode, turn, completion in zip(episodes, turns, completions, strict=True):
            turn.completion, (prefix, episode.prompt_cut) = completion, encoded[episode.request.row]
            episode.ending = episode.ending_after(turn)
            text = tokenizer.completion(prefix, completion.ids)
            responses.append(episode.trajectory(texts[episode.request.row], text))
        yield Trajectories(responses)

    def close(self) -> None:
        pass


class _ManyTurns:
    """The agent has a thread of its own, so that it is served while this one samples."""

    def __init__(self, tokenizer: PolicyTokenizer, limits: Limits, spec: AgentSpec, batching: Batching) -> None:
        self._tokenizer, self._limits, self._patience = tokenizer, limits, spec.patience
        self._batching: Batching = batching
        with ExitStack() as started:
            self._loop = started.enter_context(start_blocking_portal())
            self._agent = started.enter_context(self._loop.wrap_async_context_manager(spec.start(tokenizer)))
            self.close = started.pop_all().close

    @contextmanager
    def play(self, sampler: Sampler, shard: Shard, seed: int) -> Iterator[Trajectories]:
        with ExitStack() as stack:
            try:
                responses = stack.enter_context(self._played(sampler, shard, seed, self._batching))
            except OutOfStepError as why:
                log.warning(
                    "%s, so its shard is played again with each turn sampled alone, for the run to repeat. "
                    "rollout.batching=alone saves the first try. rollout.batching=free is faster, and doesn't repeat.",
                    why,
                )
                responses = stack.enter_context(self._played(sampler, shard, seed, "alone"))
            yield responses

    @contextmanager
    def _played(self, sampler: Sampler, shard: Shard, seed: int, batching: Batching) -> Iterator[Trajectories]:
        episodes = _episodes(self._tokenizer, self._limits, shard, seed)
        turns = Turns(episodes, batching, self._patience)
        try:
            try:
                self._loop.call(turns.start, self._agent.play)
                waited = self._sample(sampler, turns, episodes)
            finally:  # the next shard has the same keys for other sequences
                sampler.forget(self._loop.call(turns.stop))
            if turns.batching == "free":  # a run that has stopped repeating need not wait again
                self._batching = "free"
            yield Trajectories(_with_wait(response, waited) for response in turns.trajectories())
        finally:
            self._loop.call(turns.close)

    def _sample(self, sampler: Sampler, turns: Turns, episodes: Sequence[Episode]) -> float:
        """Until all have ended. Returns the seconds that it waited for the agent."""
        most, completions, waited = self._limits.turns, [], 0.0

        def progress() -> tuple[float, float]:
            return sum(most if each.ending else max(len(each.turns) - 1, 0) for each in episodes) / len(episodes), most

        with counting(progress):
            while True:
                start = time.perf_counter()
                requests, over = self._loop.call(turns.next_batch, completions)
                waited += time.perf_counter() - start
                sampler.forget(over)
                if not requests:
                    return waited
                completions = sampler.generate(requests)


def _with_wait(response: Trajectory, seconds: float) -> Trajectory:
    assert response.episode
    return replace(response, episode=replace(response.episode, tool_seconds=seconds))
