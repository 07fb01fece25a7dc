"""From the settings to the agent that plays a run's episodes, if it has one."""

from datetime import date

from ..config.agents import AgentSettings, TurnSettings
from ..data.conversations import Prompt
from ..rollout_workers.agents.spec import describe_tool_loop
from ..rollout_workers.endpoint.agent import OutsideAgentSpec
from ..rollout_workers.players import AgentSpec
from ..usercode.commands import Command
from ..usercode.functions import find_portable


def describe_agent(settings: AgentSettings, turns: TurnSettings, is_scored: bool, today: date) -> AgentSpec | None:
    if not (agent := settings.agent):
        return describe_tool_loop(settings, turns) if settings.is_agent else None
    if agent.command:
        code = Command.of(agent.command, agent.files, "agent")
    else:
        code = find_portable(agent.function, agent.files, "agent")
    return OutsideAgentSpec(code, turns.tool_timeout, is_scored, today, bool(agent.files), settings.sandbox)


def shown_prompt(prompt: Prompt, agent: AgentSpec | None) -> Prompt:
    return agent.shown(prompt) if agent else prompt
