"""The settings of an agent: the user's own, or tools and an environment. docs/agents.md explains them."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from .functions import CodeSettings, OptionalFunction, Words, checked_function, is_function, stored_function
from .hidden import AS_ADDRESS, IS_WHOLE, shown_setting
from .sections import Auto, CommonSettings, Count, Positive, Section
from .traits import A_COMMAND, A_FUNCTION, Fixed

_KEEPS_ITS_KIND = "A run can't gain or lose its tools, environment or agent, or change its mode. Start a new run."

Batching = Literal["lockstep", "alone", "free"]
_IS_A_TOOL = AfterValidator(lambda value: value and checked_function(value, "python"))
Tool = Annotated[Any, _IS_A_TOOL, PlainSerializer(stored_function), A_FUNCTION]
_AS_SERVER = PlainSerializer(lambda place: shown_setting("mcp", list(place) if isinstance(place, tuple) else place))


def _check_address(address: str, others: str = "") -> None:
    """Not on its field, so that the message doesn't show the value."""
    parts = urlsplit(address)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"the server must be an address that starts with http:// or https://{others}")
    if parts.username or parts.password:
        raise ValueError("the address may hold no secret before its host")


class OutsideAgentSettings(CodeSettings):
    function: OptionalFunction = None  # `file.py:name`; in Python, any callable
    command: Words = None  # or a program and its arguments, such as `[node, agent.js]`

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any]:
        return {"command" if isinstance(value, list | tuple) else "function": value}

    @classmethod
    def rivals(cls) -> dict[str, set[str]]:
        return {"function": set(), "command": set()}

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.function) == bool(self.command):
            raise ValueError("it needs exactly one of function and command")
        return self


class ToolSettings(CodeSettings):
    function: Tool = None  # `file.py:name`, or `python` for an interpreter; in Python, any callable
    mcp: Annotated[str | tuple[str, ...] | None, A_COMMAND, IS_WHOLE, _AS_SERVER, Field(repr=False)] = None
    """Or the tools of an MCP server: its address, or its command, such as `[python, server.py]`."""
    per: Literal["worker", "episode"] = "worker"  # who has a command's server to itself; `episode` if it keeps state

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any]:
        return {"function": value}

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.function) == bool(self.mcp):
            raise ValueError("it needs exactly one of function and mcp")
        if isinstance(self.mcp, str):
            _check_address(self.mcp, ", or a command as a list, such as [python, server.py]")
        if self.per == "episode" and not isinstance(self.mcp, tuple):
            raise ValueError("per applies only to an MCP server that kleash starts, from a command")
        return self


class EnvironmentSettings(CodeSettings):
    factory: OptionalFunction = None  # a class or a function that makes an instance, as `file.py:name`
    openenv: Annotated[str | None, IS_WHOLE, AS_ADDRESS, Field(repr=False)] = None  # or an OpenEnv server's address
    invalid_reward: float = -1.0  # for each action that an OpenEnv server refuses, or that hangs or crashes it
    mode: Literal["tools", "dialogue"] = "tools"  # whether its methods are tools, or `step` answers each turn

    @classmethod
    def from_short_form(cls, value: Any) -> dict[str, Any]:
        return {"factory": value}

    @classmethod
    def rivals(cls) -> dict[str, set[str]]:
        return {"factory": {"files"}, "openenv": {"invalid_reward"}}

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.factory) == bool(self.openenv):
            raise ValueError("it needs exactly one of factory and openenv")
        if self.openenv:
            _check_address(self.openenv)
        return self

    @model_validator(mode="before")
    @classmethod
    def _is_one_environment(cls, tree: Any) -> Any:
        if isinstance(tree, dict) and "factory" not in tree and any(map(is_function, tree.values())):
            raise ValueError("it takes one class, as factory; for several, write a class whose reset picks by the row")
        return tree


Tools = Annotated[
    tuple[ToolSettings, ...], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value or ())
]


class TurnSettings(Section):
    """The `rollout` keys that only an agent reads."""

    max_turns: Count = 8  # the policy's turns in an agent's episode
    max_episode_tokens: Count | None = None  # the longest episode, prompt included; null is the model's context
    max_observation_tokens: Count = 1024  # a longer tool result or observation loses its end
    tool_timeout: Positive = 60.0  # seconds for one call of a tool or an environment, or that an agent may be silent
    tool_concurrency: Count = 128  # how many calls of tools and environments a worker runs at once
    batching: Batching | Auto = "auto"
    """Which turns are sampled together: `lockstep`, `alone` or `free`; auto is lockstep where a run can repeat."""


class AgentSettings(CommonSettings):
    agent: Annotated[OutsideAgentSettings | None, Fixed(bool, _KEEPS_ITS_KIND)] = None
    """Your own agent, which talks to an OpenAI-style endpoint, as `file.py:name`."""
    tools: Annotated[Tools, Fixed(bool, _KEEPS_ITS_KIND)] = ()  # each as `file.py:name` or `{mcp: …}`
    environment: Annotated[
        EnvironmentSettings | None, Fixed(lambda stored: stored and stored["mode"], _KEEPS_ITS_KIND)
    ] = None
    """An agent's environment, as `file.py:name` or `{openenv: URL}`."""

    @property
    def is_agent(self) -> bool:
        return bool(self.agent or self.tools or self.environment)

    @property
    def is_dialogue(self) -> bool:
        return bool(self.environment and self.environment.mode == "dialogue")

    @property
    def uses_chat(self) -> bool:
        """Tools are shown, and answered, through the chat template."""
        return self.chat is True or bool(self.tools) or bool(self.environment and not self.is_dialogue)

    @model_validator(mode="after")
    def _has_one_agent(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent runs its own tools, so it takes neither tools nor environment")
        return self
