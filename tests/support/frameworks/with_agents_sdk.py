"""An agent on the OpenAI Agents SDK."""

from contextlib import suppress

from agents import Agent, AgentsException, Runner, function_tool, set_default_openai_api, set_tracing_disabled

set_tracing_disabled(True)
set_default_openai_api("chat_completions")
calls = []


@function_tool
def bump() -> str:
    """Count."""
    calls.append("c")
    return "".join(calls)


async def solve(prompt):
    with suppress(AgentsException):
        await Runner.run(Agent(name="Counter", tools=[bump]), prompt, max_turns=3)
    return len(calls) / 4
