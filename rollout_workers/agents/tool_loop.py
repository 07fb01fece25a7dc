"""kleash's own agent: it runs the policy's calls, and has an environment answer its other turns."""

import asyncio
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ...config.errors import RunError, printable
from ...data.conversations import is_blank, plain_text
from ...data.messages import Message
from ...data.shorten import CHARACTERS_PER_TOKEN
from ...models.text import PolicyTokenizer
from ...storage.trajectory import Ending, Trajectory
from ...usercode.faults import Fault
from ..episodes import Episode, Turn
from ..turns import Seat
from .calls import Call, CallReader
from .mcp_tools import McpTools
from .observations import ObservationWriter
from .openenv import OpenEnvClient, OpenEnvEpisode
from .record import EpisodeRecord
from .running import Environment, Failure, NotRepeatedError, call_function, host_tools

if TYPE_CHECKING:
    from .spec import ToolLoopSpec


class ToolLoop:
    def __init__(self, spec: "ToolLoopSpec", tokenizer: PolicyTokenizer) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        self._reader = CallReader(tokenizer, spec.schemas) if spec.schemas else None
        self._writer = ObservationWriter(tokenizer, spec.code.observation_tokens)
        self._processes, self._threads = host_tools(spec.code), ThreadPoolExecutor(spec.concurrency)
        self._servers = {tools: _names(tools.server.schemas) for tools in map(McpTools, spec.servers)}
        self._openenv, self._calls = spec.openenv and OpenEnvClient(spec.openenv), asyncio.Semaphore(spec.concurrency)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._processes.close()
        self._threads.shutdown(cancel_futures=True)
        await asyncio.gather(*(tools.aclose() for tools in self._servers))

    async def play(self, seat: Seat) -> Trajectory:
        if self._processes.is_closed:
            self._processes = host_tools(self._spec.code)
        try:
            async with AsyncExitStack() as sessions:  # not after scoring, since other episodes may wait for them
                record = await self._begin(seat, sessions)
                try:
                    await self._take_turns(seat, record)
                    await self._finish(record)
                except NotRepeatedError:
                    seat.episode.ending = Ending.LOST
        except asyncio.CancelledError:
            seat.after_scoring.clear()
            if self._spec.code.tools or self._spec.code.factory:
                self._processes.close()  # which closes the environments, and ends the threads' waits
            raise
        return record.trajectory(self._spec)

    async def _begin(self, seat: Seat, sessions: AsyncExitStack) -> EpisodeRecord:
        episode, record = seat.episode, EpisodeRecord(seat.episode)
        for tools, names in self._servers.items():
            if not tools.server.is_shared:
                record.sessions |= dict.fromkeys(names, session := tools.session())
                sessions.push_async_callback(session.aclose)
        if self._openenv:
            record.remote = OpenEnvEpisode(self._openenv, seat.leave_lockstep)
            sessions.push_async_callback(record.remote.aclose)
            opening = await record.remote.reset(episode.request.columns, episode.group_seed, partial(_error, episode))
            record.opening = opening if is_blank(episode.request.prompt) or not opening else f"\n\n{opening}"
        if self._spec.code.factory:
            record.environment = Environment(self._processes, self._spec.timeout, partial(_error, episode))
            seat.after_scoring.append(partial(self._run, record.environment.close))
            asked = "reset", episode.request.columns, episode.group_seed
            record.opening = await self._run(record.environment.ask, *asked)
        record.prompt = self._spec.with_tools(episode.request.prompt, record.opening)
        if (record.environment or record.remote) and is_blank(record.prompt):
            raise _error(episode, "gave no text from its reset, and there is no prompt either.")
        return record

    async def _take_turns(self, seat: Seat, record: EpisodeRecord) -> None:
        episode, turn, writer = seat.episode, None, self._writer
        prefix, episode.prompt_cut = self._tokenizer.prompt_ids(record.prompt, episode.limits.prompt_tokens)
        most = CHARACTERS_PER_TOKEN * (self._spec.code.observation_tokens + 1)  # a server's reply may be of any length
        while True:
            await seat.take(turn := episode.begin_turn(prefix, turn))
            if not (messages := await self._answer(record, turn)):
                return
            if record.remote and record.remote.is_done:
                episode.ending = Ending.DONE
                return
            shown = [each | {"content": writer.shortened(record.prompt, each["content"][:most])} for each in messages]
            prefix = turn.ids + writer.context(record.prompt, turn.completion.ids, shown)
            if limit := episode.limit_met_by(prefix):  # what the policy never reads is left out of the record too
                episode.ending = limit
                return
            for message, whole in zip(shown, messages, strict=True):
                record.add(message, message["content"])
                record.observations_cut += message != whole

    async def _answer(self, record: EpisodeRecord, turn: Turn) -> list[Message]:
        """What the policy reads next. With nothing, the episode has its ending."""
        episode = record.episode
        if calls := self._read(record, turn):
            return list(map(partial(_result, record), calls, await self._call(record, calls)))
        if record.remote and self._spec.code.is_dialogue:
            return [{"role": "user", "content": _text(await record.remote.say(record.reply))}]
        if not (record.environment and self._spec.code.is_dialogue):
            episode.ending = episode.ending_after(turn)
            return []
        step = await self._run(record.environment.ask, "step", record.reply)
        record.reward = (record.reward or 0.0) + step.reward
        episode.ending = Ending.DONE if step.done else None
        return [] if step.done else [{"role": "user", "content": step.observation}]

    def _read(self, record: EpisodeRecord, turn: Turn) -> list[Call]:
        """The calls of a turn that was cut off are not run: the last may be incomplete."""
        prefix, ids = turn.request.prefix, turn.completion.ids
        text = self._tokenizer.completion(prefix, ids)
        message, calls = {"role": "assistant", "content": text}, []
        if self._reader and turn.completion.stopped:
            message, calls = self._reader.read(prefix, ids)
        record.add(message, self._tokenizer.written(prefix, ids))
        record.reply = "" if calls else text
        return calls

    async def _call(self, record: EpisodeRecord, calls: list[Call]) -> list[str | Failure | None]:
        """Functions run side by side. What shares the episode's state, as an environment does, runs in order."""
        seed, in_order, functions = record.episode.seed, asyncio.Lock(), len(self._spec.code.tools)

        async def run(at: int, call: Call) -> str | Failure | None:
            if call.fault:
                return None
            if (number := self._spec.tool_names.index(call.name)) < functions:
                place = seed.run, seed.iteration, seed.row, seed.sample, len(record.episode.turns), at
                request = "call_function", number, call.arguments, repr(place)
                return await self._run(call_function, self._processes, request, self._spec.timeout)
            tools = next((tools for tools, names in self._servers.items() if call.name in names), None)
            if tools:
                session = record.sessions.get(call.name)
                async with in_order if session else nullcontext(), self._calls:
                    reply = await (session or tools).ask(call.name, call.arguments)
                return Failure.of(reply) if isinstance(reply, Fault) else reply.result
            async with in_order:
                if record.remote:
                    return await record.remote.call(call.name, call.arguments)
                assert record.environment
                return await self._run(record.environment.call, call.name, call.arguments)

        results = await asyncio.gather(*map(run, range(len(calls)), calls), return_exceptions=True)
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        return [result for result in results if not isinstance(result, BaseException)]

    async def _finish(self, record: EpisodeRecord) -> None:
        if environment := record.environment:
            if (reward := await self._run(environment.ask, "get_reward")) is not None:
                record.reward = (record.reward or 0.0) + reward
            record.copy = await self._run(environment.ask, "snapshot") if self._spec.copies_environments else None

    async def _run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Only the waiting for the user's code happens in threads."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, job, *arguments)


def _result(record: EpisodeRecord, call: Call, result: Any) -> Message:
    error = call.fault or (result.message if isinstance(result, Failure) else None)
    if call.fault:
        record.malformed_calls += 1
    else:
        record.calls[call.name] += 1
        record.failures[call.name] += error is not None
    return {"role": "tool", "name": call.name, "content": _text(result if error is None else Failure(error))}


def _text(result: str | Failure) -> str:
    return json.dumps({"error": result.message}, ensure_ascii=False) if isinstance(result, Failure) else result


def _names(schemas: Iterable[dict[str, Any]]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _error(episode: Episode, cause: str) -> RunError:
    request = episode.request
    row = f", given row {request.prompt_index + 1} of the prompts (the first is 1)," if request.columns else ""
    prompt = "" if is_blank(request.prompt) else f"\nThe prompt: {plain_text(request.prompt)[-500:]!r}"
    return RunError(printable(f"The environment{row} {cause}{prompt}"))
