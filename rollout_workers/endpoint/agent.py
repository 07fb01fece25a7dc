"""Play an episode by running the user's agent against the endpoint, and say how that ended."""

import asyncio
import logging
import math
import re
import signal
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

from ...config.errors import InputError, printable
from ...config.notices import UNSCORED
from ...data.conversations import Prompt, as_chat
from ...data.messages import message_text
from ...models.text import PolicyTokenizer
from ...storage.bundles import Bundle
from ...storage.trajectory import AGENT_REWARD, Ending, EpisodeDetails, Trajectory
from ...usercode.child import signal_group
from ...usercode.commands import Command
from ...usercode.faults import TRIES, Died, Fault, Raised
from ...usercode.functions import UserFunction, bundles_of
from ...usercode.hosts import LOAD_SECONDS, ForkingCodeHost
from ...usercode.sandbox import VARIABLE
from ..episodes import Episode
from ..turns import Seat
from .chat_api import MODEL
from .dialogue import Chat, Dialogue
from .program import Program, variables_for
from .server import Endpoint

log = logging.getLogger(__name__)

_FOREVER = 10**6  # seconds. It is the turns that time an agent, since only they know when it waits for the model
_MOST_EPISODES = 4096  # at once. Each takes a thread, which waits for its process


@dataclass(frozen=True)
class OutsideAgentSpec:
    code: UserFunction | Command
    patience: float
    is_scored: bool  # the run has a reward beside the agent's own
    today: date
    has_files: bool  # which it may open by their relative paths
    sandbox: str  # for `run_code`

    reward = AGENT_REWARD

    @property
    def timeout(self) -> float:
        """The others wait for a hung agent once, and it is given as long again after they have ended."""
        return 2 * self.patience

    @property
    def bundles(self) -> list[Bundle]:
        return self.code.bundles if isinstance(self.code, Command) else bundles_of(self.code)

    @property
    def fingerprints(self) -> list[str | None]:
        return [self.code.fingerprint]

    def shown(self, prompt: Prompt) -> Prompt:
        return prompt or "?"

    def check_template(self, tokenizer: PolicyTokenizer, prompt: Prompt) -> None:
        if not tokenizer.tokenizer.chat_template:
            raise InputError(
                f"An agent sends chat messages, and {tokenizer.tokenizer.name_or_path} has no chat template. "
                "Use a chat model."
            )
        tokenizer.prompt_ids(as_chat("?"))

    @asynccontextmanager
    async def start(self, tokenizer: PolicyTokenizer) -> AsyncIterator["OutsideAgent"]:
        async with Endpoint() as endpoint:
            program = partial(Program, self.code, self.is_scored, self.bundles[0] if self.has_files else None)
            host = ForkingCodeHost(program, "agent", variables_for(endpoint.url, "none") | {VARIABLE: self.sandbox})
            with ThreadPoolExecutor(_MOST_EPISODES) as threads, closing(host):
                yield OutsideAgent(self, Chat(tokenizer, self.today), endpoint, host, threads)


class OutsideAgent:
    def __init__(
        self, spec: OutsideAgentSpec, chat: Chat, endpoint: Endpoint, host: ForkingCodeHost, threads: ThreadPoolExecutor
    ) -> None:
        self._spec, self._chat, self._endpoint, self._host, self._threads = spec, chat, endpoint, host, threads
        self._imported: list[str] = []
        self._has_preloaded = False

    async def play(self, seat: Seat) -> Trajectory:
        if self._imported and not self._has_preloaded:
            self._has_preloaded = True
            with suppress(Fault):
                self._host.call("preload", self._imported, seconds=LOAD_SECONDS)
        episode, dialogue, result, error = seat.episode, Dialogue(seat, self._chat), None, None
        try:
            result = await self._run_again_if_killed(seat, dialogue)
        except Fault as fault:
            if isinstance(fault, Raised) and fault.refusal:
                raise fault.refusal from None
            error = self._cause(fault, episode.ending, dialogue.limit)
            episode.ending = episode.ending or dialogue.limit or Ending.FAILED
        await asyncio.gather(*(exchange.answered for exchange in dialogue.exchanges))
        if not error and not all(exchange.is_asked for exchange in dialogue.exchanges):
            episode.ending, error = Ending.LOST, "Its process was killed. Started again, it took another course."
        episode.ending = episode.ending or dialogue.limit or _ending(episode)
        if self._spec.is_scored and isinstance(result, float) and abs(result) > 1:
            _warn_if_it_is_an_answer(result, dialogue)
        if isinstance(self._spec.code, Command) and re.match(r'{\s*"reward"\s*:', str(result)):
            log.warning("The agent printed a reward without its `api_key`, so that line was read as its answer.")
        if error or not episode.turns:
            _warn(episode, error)
        return _trajectory(seat, dialogue, result, error)

    async def _run_again_if_killed(self, seat: Seat, dialogue: Dialogue) -> float | str | None:
        for _ in range(1, TRIES):
            try:
                return await self._run(seat, dialogue)
            except Died:
                if seat.is_stopped.is_set():
                    raise
                dialogue.start_again()
        return await self._run(seat, dialogue)

    async def _run(self, seat: Seat, dialogue: Dialogue) -> float | str | None:
        request, fork = seat.episode.request, self._host.fork()
        prompt = str(request.prompt) if isinstance(request.prompt, str) else list(request.prompt)
        with self._endpoint.key_for(dialogue) as key:
            ours = {"prompt": prompt, "base_url": self._endpoint.url, "api_key": key, "model": MODEL}
            run = partial(
                fork.call, "run", {"seed": seat.episode.group_seed, **request.columns, **ours}, seconds=_FOREVER
            )
            running = asyncio.get_running_loop().run_in_executor(self._threads, run)
            stopped = asyncio.ensure_future(seat.is_stopped.wait())
            try:
                await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
            finally:
                stopped.cancel()
                signal_group(fork.pid, signal.SIGKILL)
                running.add_done_callback(lambda _: fork.end())  # once its thread has let go of the connection
                await asyncio.shield(asyncio.gather(running, return_exceptions=True))
        if seat.is_stopped.is_set():
            raise Died
        result, imported = running.result()
        self._imported = max(self._imported, imported, key=len)
        return result

    def _cause(self, fault: Fault, stopped_by: Ending | None, limit: Ending | None) -> str:
        if stopped_by is Ending.TIMEOUT:
            return f"It was silent for {self._spec.patience:g} s. If it needs longer, raise rollout.tool_timeout."
        if stopped_by:
            return "It went on asking after its last turn. If it needs more, raise rollout.max_turns."
        if isinstance(fault, Raised):  # at a limit it is the endpoint's refusal, and the client's frames say nothing
            return fault.message if limit else fault.traceback
        return f"It ended its process {TRIES} times in a row."


def _ending(episode: Episode) -> Ending:
    """By the turns that nothing continues. Which of them came last may depend on timing."""
    endings = {episode.ending_after(turns[-1]) for turns in episode.sequences()}
    return next(
        (ending for ending in (Ending.CONTEXT, Ending.LENGTH, Ending.ANSWER) if ending in endings), Ending.NO_CALL
    )


def _warn_if_it_is_an_answer(number: float, dialogue: Dialogue) -> None:
    if dialogue.messages and f"{number:.15g}" in message_text(dialogue.messages[-1]):
        log.warning(
            "The agent returned %.15g, which the policy had just written. A number is a reward, so the policy may be "
            "setting its own. If it is the answer, return it as text.",
            number,
            extra={"notice": ("a number as the answer",)},
        )


def _warn(episode: Episode, error: str | None) -> None:
    """Once for each ending."""
    outcome = "It gets its batch's worst reward" if episode.turns else "There is no turn to learn from"
    log.warning(
        "The agent, given row %d of the prompts (the first is 1), %s. %s; rollout/ended/%s gives the share.%s",
        episode.request.prompt_index + 1,
        "gave no result" if error else "never called the endpoint at base_url",
        outcome,
        episode.ending,
        printable(f"\n{error}") if error else "",
        extra={"notice": (UNSCORED, "agent", episode.ending, bool(episode.turns))},
    )


def _trajectory(seat: Seat, dialogue: Dialogue, result: float | str | None, error: str | None) -> Trajectory:
    episode, messages, transcript = seat.episode, dialogue.messages, dialogue.transcript
    assert episode.ending
    reply = messages[-1]["content"] if messages and "tool_calls" not in messages[-1] else ""
    if not messages or (isinstance(result, str) and result != reply):
        reply = result if isinstance(result, str) else ""
        messages, transcript = [*messages, {"role": "assistant", "content": reply}], f"{transcript}\nanswer: {reply}"
    elif reply:
        reply = dialogue.exchanges[-1].unfinished_thought + reply
    details = EpisodeDetails(
        ending=episode.ending,
        turns=len(episode.turns),
        longest_turn=max((len(turn.completion.ids) for turn in episode.turns), default=0),
        opening="",
        messages=messages,
        reply=reply,
        calls=dialogue.calls,
        failures={},
        malformed_calls=sum(exchange.malformed_calls for exchange in dialogue.exchanges),
        observations_cut=0,
        error=error,
    )
    reward = (result if math.isfinite(result) else math.nan) if isinstance(result, float) else None
    response = episode.trajectory(episode.request.text, transcript.lstrip())
    return replace(response, episode=details, scores={AGENT_REWARD: reward})
