"""From the settings of tools and an environment to a checked description that any node can start their loop from."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from ...config.agents import AgentSettings, ToolSettings, TurnSettings
from ...config.errors import InputError
from ...data.conversations import Conversation, Prompt, is_blank, variables_of, with_opening
from ...models.text import PolicyTokenizer
from ...storage.bundles import Bundle
from ...storage.trajectory import ENVIRONMENT_REWARD
from ...usercode.calling import Waiter
from ...usercode.commands import Command
from ...usercode.faults import Fault, Raised
from ...usercode.functions import bundles_of, find_portable
from ...usercode.hosts import LOAD_SECONDS
from ...usercode.interpreter import python
from .calls import checked_reader
from .mcp_tools import McpServer
from .observations import ObservationWriter
from .openenv import OpenEnv
from .running import host_tools
from .tool_loop import ToolLoop
from .toolbox import Code, Description

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolLoopSpec:
    code: Code
    description: Description
    timeout: float
    concurrency: int
    servers: tuple[McpServer, ...] = ()
    openenv: OpenEnv | None = None
    copies_environments: bool = False  # for a reward function that takes them

    patience = None  # each call has its own time limit

    @property
    def reward(self) -> str | None:
        return ENVIRONMENT_REWARD if self.description.has_reward or self.openenv else None

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return [schema for part in (self.code, *self.servers, self.openenv) if part for schema in part.schemas]

    @property
    def tool_names(self) -> list[str]:
        """The functions come first."""
        return [schema["function"]["name"] for schema in self.schemas]

    @property
    def bundles(self) -> list[Bundle]:
        commands = [server.place for server in self.servers if isinstance(server.place, Command)]
        return bundles_of(*self.code.tools, self.code.factory) + [each for one in commands for each in one.bundles]

    @property
    def fingerprints(self) -> list[str | None]:
        return [code.fingerprint for code in (*self.code.tools, *self.servers, self.code.factory, self.openenv) if code]

    def with_tools(self, prompt: Prompt, opening: str) -> Prompt:
        """As the policy reads it: with the text that `reset` gave, and the tools."""
        prompt = with_opening(prompt, opening)
        if isinstance(prompt, str) or not self.schemas:
            return prompt
        today = prompt.today if isinstance(prompt, Conversation) else None
        return Conversation(prompt, {**variables_of(prompt), "tools": self.schemas}, today)

    def shown(self, prompt: Prompt) -> Prompt:
        return self.with_tools(prompt, "1" if is_blank(prompt) else "")

    def check_template(self, tokenizer: PolicyTokenizer, prompt: Prompt) -> None:
        """Refuse one that would hide the tools, or what they and the environment answer; or their calls."""
        if isinstance(prompt := tokenizer.as_read(prompt or "?"), str):
            return
        writer, shown = ObservationWriter(tokenizer, 1), self.with_tools(prompt, "?")
        assert isinstance(shown, list)
        if self.code.is_dialogue:
            writer.check(shown, {"role": "user"})
        if not self.schemas:
            return
        if "tools" in variables_of(prompt):
            log.warning("The prompts come with a list of tools. The policy is shown the run's own tools instead.")
        writer.check(shown, {"role": "tool", "name": self.tool_names[0]})
        checked_reader(tokenizer, shown)

    def start(self, tokenizer: PolicyTokenizer) -> ToolLoop:
        return ToolLoop(self, tokenizer)


def describe_tool_loop(settings: AgentSettings, turns: TurnSettings) -> ToolLoopSpec:
    """Loads the user's code, in a process of its own."""
    environment, functions = settings.environment, [tool for tool in settings.tools if not tool.mcp]
    code = Code(
        tuple(find_portable(python if t.function == "python" else t.function, t.files, "tool") for t in functions),
        find_portable(environment.factory, environment.files, "environment")
        if environment and environment.factory
        else None,
        settings.is_dialogue,
        turns.max_observation_tokens,
        settings.sandbox,
    )
    description = _description_of(code)
    if description.left_open:
        log.warning(
            "The tools or the environment open a file or a connection when they are imported. Calls that run side by "
            "side would share it, and mix up each other's data. Open it inside the function, or in reset."
        )
    code = replace(code, schemas=(*description.functions, *description.methods))
    with closing(Waiter()) as waiter:
        servers = tuple(waiter.result(_server(tool, turns).described()) for tool in settings.tools if tool.mcp)
        openenv = None
        if environment and environment.openenv:
            limits = environment.invalid_reward, turns.tool_timeout, turns.max_turns
            openenv = waiter.result(OpenEnv(environment.openenv, settings.is_dialogue, *limits).described())
    spec = ToolLoopSpec(code, description, turns.tool_timeout, turns.tool_concurrency, servers, openenv)
    if repeated := [name for name, count in Counter(spec.tool_names).items() if count > 1]:
        raise InputError(
            f"Two tools are named {repeated[0]}, and the policy calls a tool by its name. Rename one, or leave it out."
        )
    return spec


def _server(tool: ToolSettings, turns: TurnSettings) -> McpServer:
    place = tool.mcp if isinstance(tool.mcp, str) else Command.of(tool.mcp or (), tool.files, "MCP server")
    return McpServer(place, tool.per == "worker", turns.tool_timeout)


def _description_of(code: Code) -> Description:
    with closing(host_tools(code)) as host:
        fork = host.fork()
        try:
            return fork.call("describe", seconds=LOAD_SECONDS)
        except Fault as fault:
            refusal = fault.refusal if isinstance(fault, Raised) else None
            raise refusal or InputError(f"The environment's factory {fault}") from None
        finally:
            fork.end(with_grace=True)
