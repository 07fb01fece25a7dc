"""The turns that wait for the sampler, and which of them go to it together. All of this runs on one event loop.

A batch's rounding depends on who is in it. So a run repeats only if timing doesn't decide that.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import count
from typing import Any

from ..config.agents import Batching
from ..storage.trajectory import Ending, Trajectory
from .episodes import Episode, Turn
from .sampler import Completion, Request

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.1  # a free batch goes once no turn has come for so long
_STARTS_IN_A_TIMEOUT = 8
_CACHED_SEQUENCES = 2  # of an episode, such as an agent's and its sub-agent's


class OutOfStepError(Exception):
    """These episodes can't take their turns in lockstep. Its text says why."""


class Seat:
    """What an agent needs to play one episode."""

    def __init__(self, episode: Episode, turns: "Turns") -> None:
        self.episode, self._turns = episode, turns
        self.is_stopped = asyncio.Event()  # the agent must end, and the episode has its ending
        self.after_scoring: list[Callable[[], Awaitable[Any]]] = []  # a scorer may still look at its files
        self.cached: dict[Turn, int] = {}  # the sampler's keys for the sequences that these turns end

    def take(self, turn: Turn) -> "asyncio.Future[None]":
        """It is done when the turn has its completion."""
        return self._turns.add(self, turn)

    def stop(self, ending: Ending) -> None:
        self.episode.ending = ending
        self.is_stopped.set()

    def leave_lockstep(self, why: str) -> None:
        """If the shard is in lockstep, it is played again, with each turn sampled alone."""
        self._turns.leave_lockstep(why)


class Turns:
    def __init__(self, episodes: Sequence[Episode], batching: Batching, patience: float | None) -> None:
        """With `patience`, an agent is given up once it and all the others have been silent for so many seconds."""
        self.batching, self._patience = batching, patience
        self._seats = [Seat(episode, self) for episode in episodes]
        self._tasks: dict[Seat, asyncio.Future[Trajectory]] = {}
        self._waiting: dict[Turn, tuple[Seat, asyncio.Future[None]]] = {}  # until they have their completions
        self._batch: list[Turn] = []
        self._late: set[Seat] = set()
        self._changed, self._keys = asyncio.Event(), count()
        self._fault: BaseException | None = None

    async def start(self, play: Callable[[Seat], Awaitable[Trajectory]]) -> None:
        self._tasks = {seat: asyncio.ensure_future(play(seat)) for seat in self._seats}
        for task in self._tasks.values():
            task.add_done_callback(self._on_end)

    def add(self, seat: Seat, turn: Turn) -> "asyncio.Future[None]":
        if any(other is seat for other, _ in self._waiting.values()):
            self.leave_lockstep("The agent makes several calls at once")
        if seat in self._late and self.batching == "lockstep":
            log.warning(
                "An agent was silent for longer than rollout.tool_timeout, maybe to wait for another. Turns now go as "
                "they come, so this run won't repeat bit for bit. With rollout.batching=alone it would."
            )
            self.batching = "free"
        self._waiting[turn] = seat, (answered := asyncio.get_running_loop().create_future())
        self._changed.set()
        return answered

    def leave_lockstep(self, why: str) -> None:
        if self.batching == "lockstep":
            self._fault = self._fault or OutOfStepError(why)
            self._changed.set()

    async def next_batch(self, completions: Sequence[Completion]) -> tuple[list[Request], list[int]]:
        """Given the last batch's completions: the next, which is empty at the end; and the sequences to forget."""
        for turn, completion in zip(self._batch, completions, strict=True):
            turn.completion = completion
            if not (answered := self._waiting.pop(turn)[1]).done():
                answered.set_result(None)
        await self._gathered()
        if self.batching == "alone":  # nor with a cache, which would be shared with whichever others are there
            self._batch = [*self._waiting][:1]
            return [turn.request for turn in self._batch], []
        self._batch = [turn for seat in self._seats for turn in seat.episode.turns if turn in self._waiting]
        return list(map(self._with_cache, self._batch)), list(self._uncached())

    def trajectories(self) -> list[Trajectory]:
        return [task.result() for task in self._tasks.values()]

    async def stop(self) -> list[int]:
        """Ends the agents that are still playing, and gives the sequences to forget."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        return list(range(next(self._keys)))

    async def close(self) -> None:
        await asyncio.gather(*(close() for seat in self._seats for close in seat.after_scoring))

    async def _gathered(self) -> None:
        while True:
            await asyncio.sleep(0)  # for the callback of a task that has just ended
            if self._fault:
                raise self._fault
            playing = {seat for seat, task in self._tasks.items() if not task.done()}
            missing = playing - {seat for seat, _ in self._waiting.values()}
            if (missing <= self._late or self.batching == "alone") if self._waiting else not playing:
                return
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), self._longest_silence())
            except TimeoutError:
                if self._waiting:  # the silent ones may be waiting for these, as for a lock
                    self._late |= missing if self.batching == "lockstep" else set()
                    return
                for seat in missing:
                    seat.stop(Ending.TIMEOUT)

    def _longest_silence(self) -> float | None:
        if self._waiting and self.batching == "free":
            return _GATHER_SECONDS
        if self._patience and not any(seat.episode.turns for seat in self._seats):  # all are starting, on few cores
            return self._patience * math.ceil(len(self._seats) / _STARTS_IN_A_TIMEOUT)
        return self._patience

    def _with_cache(self, turn: Turn) -> Request:
        seat = self._waiting[turn][0]
        key = seat.cached.pop(turn.parent) if turn.parent and turn.parent in seat.cached else next(self._keys)
        seat.cached[turn] = key
        episode = seat.episode
        return turn.request._replace(sequence=key, may_go_on=len(episode.turns) < episode.limits.turns)

    def _uncached(self) -> Iterable[int]:
        for seat, task in self._tasks.items():
            for turn in [*seat.cached][: None if task.done() else -_CACHED_SEQUENCES]:
                if turn not in self._waiting:
                    yield seat.cached.pop(turn)

    def _on_end(self, task: "asyncio.Future[Trajectory]") -> None:
        self._fault = self._fault or (None if task.cancelled() else task.exception())
        self._changed.set()
