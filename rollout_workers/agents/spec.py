"""From an agent's settings to a checked description that any node can build the agent from."""

import logging
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from ...config.agents import AgentSettings, TurnSettings
from ...config.errors import InputError
from ...data.conversations import Conversation, Prompt, is_blank, variables_of, with_opening
from ...models.chat_template import render_chat
from ...models.text import PolicyTokenizer
from ...storage.bundles import Bundle
from ...usercode.child import GRACE_SECONDS
from ...usercode.faults import TRIES, Fault, Raised
from ...usercode.functions import PythonFunction, UserFunction, bundles_of, find_function
from ...usercode.hosts import LOAD_SECONDS
from ...usercode.interpreter import python
from .calls import CallReader
from .observations import ObservationWriter
from .running import host_tools
from .toolbox import Code, Description

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentSpec:
    code: Code
    description: Description
    timeout: float
    concurrency: int
    copies_environments: bool = False  # for a reward function that takes them

    @property
    def schemas(self) -> list[dict[str, Any]]:
        return list(self.code.schemas)

    @property
    def tool_names(self) -> list[str]:
        """The functions come first."""
        return [schema["function"]["name"] for schema in self.schemas]

    @property
    def bundles(self) -> list[Bundle]:
        return bundles_of(*self.code.tools, self.code.factory)

    @property
    def fingerprints(self) -> list[str | None]:
        return [code.fingerprint for code in (*self.code.tools, self.code.factory) if code]

    def time_limit(self, turns: int) -> float:
        """What a shard may spend if something hangs in every turn, and at its start and end."""
        return (turns + 2) * TRIES * (self.timeout + GRACE_SECONDS)

    def shown(self, prompt: Prompt, opening: str) -> Prompt:
        """As the policy reads it: with the text that `reset` gave, and the tools."""
        prompt = with_opening(prompt, opening)
        if isinstance(prompt, str) or not self.schemas:
            return prompt
        today = prompt.today if isinstance(prompt, Conversation) else None
        return Conversation(prompt, {**variables_of(prompt), "tools": self.schemas}, today)


def shown_prompt(prompt: Prompt, agent: AgentSpec | None) -> Prompt:
    """As far as that is known before an environment's `reset`."""
    return agent.shown(prompt, "1" if is_blank(prompt) else "") if agent else prompt


def describe_agent(settings: AgentSettings, turns: TurnSettings) -> AgentSpec:
    """Loads the user's code, in a process of its own."""
    environment = settings.environment
    code = Code(
        tuple(
            _find(python if tool.function == "python" else tool.function, tool.files, "tool") for tool in settings.tools
        ),
        environment and _find(environment.factory, environment.files, "environment"),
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
    spec = AgentSpec(code, description, turns.tool_timeout, turns.tool_concurrency)
    if repeated := [name for name, count in Counter(spec.tool_names).items() if count > 1]:
        raise InputError(f"Two tools are named {repeated[0]}, and the policy calls a tool by its name. Rename one.")
    return spec


def check_template(spec: AgentSpec, tokenizer: PolicyTokenizer, prompt: Prompt) -> None:
    """Refuse a chat template that would hide the tools, or what they and the environment answer; or their calls."""
    if isinstance(prompt := tokenizer.as_read(prompt or "?"), str):
        return
    writer, shown, name = ObservationWriter(tokenizer, 1), spec.shown(prompt, "?"), tokenizer.tokenizer.name_or_path
    assert isinstance(shown, list)
    if spec.code.is_dialogue:
        writer.check(shown, {"role": "user"})
    if not spec.schemas:
        return
    if "tools" in variables_of(prompt):
        log.warning("The prompts come with a list of tools. The policy is shown the run's own tools instead.")
    without = Conversation(shown, {**variables_of(shown), "tools": None})
    if render_chat(tokenizer.tokenizer, shown, True) == render_chat(tokenizer.tokenizer, without, True):
        raise InputError(
            f"The chat template of {name} can't show tools, so the policy would not know of them. Use a model whose "
            "template does, or environment.mode=dialogue."
        )
    writer.check(shown, {"role": "tool", "name": spec.tool_names[0]})
    CallReader(tokenizer, spec.schemas)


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


def _find(target: Any, files: tuple[str, ...], role: str) -> UserFunction:
    code = find_function(target, files, role)
    return code.pickled(other_way="") if isinstance(code, PythonFunction) else code
