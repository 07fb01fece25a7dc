"""A chat model that really calls tools, with a real MCP server."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from kleash.models.compute import Compute
from kleash.rollout_workers.engine.native import NativeSampler
from kleash.storage.trajectories import Trajectories
from support.models import plain_log_probs
from support.runs import plan_of, shard_of

MODEL = "ibm-granite/granite-4.0-350m"
SERVER = '''
from mcp.server import MCPServer

server = MCPServer("weather")

@server.tool()
def temperature(city: str) -> int:
    """The temperature in a city now, in degrees Celsius."""
    return len(city)

server.run()
'''
AGENT = """
import sys
from pathlib import Path
from agents import Agent, Runner, set_default_openai_api
from agents.mcp import MCPServerStdio

set_default_openai_api("chat_completions")

async def solve(prompt):
    command = {"command": sys.executable, "args": [str(Path(__file__).with_name("server.py"))]}
    async with MCPServerStdio(command, client_session_timeout_seconds=120) as server:
        found = await Runner.run(Agent(name="Weather", mcp_servers=[server]), prompt)
    return (await Runner.run(Agent(name="Editor", instructions="Be brief."), found.final_output)).final_output
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["agent", "tools"])
def test_stored_log_probs_are_those_of_transformers_and_each_sampled_token_is_trained_on_once(
    way, tmp_path, monkeypatch
):
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "agent.py").write_text(AGENT)
    ways = {"agent": f"{tmp_path}/agent.py:solve", "tools": [{"mcp": ["python", f"{tmp_path}/server.py"]}]}
    settings = {
        "model": MODEL,
        "prompts": ["How warm is it in Oslo?", "What is the temperature in Lisbon?"],
        way: ways[way],
    }
    settings |= {"reward": lambda completions: list(map(len, completions)), "algorithm": "dr_grpo", "eval.size": 0}
    plan = plan_of(settings, {"rollout": {"workers": 0, "max_new_tokens": 48, "tool_timeout": 300}, "lora.rank": 4})
    drawn, generate = [], NativeSampler.generate

    def recording(sampler, requests):
        completions = generate(sampler, requests)
        drawn.extend(
            (*request.prefix, *each.ids[: at + 1])
            for request, each in zip(requests, completions, strict=True)
            for at in range(len(each.ids))
        )
        return completions

    monkeypatch.setattr(NativeSampler, "generate", recording)
    with closing(plan.worker.build(Compute())) as worker:
        (tmp_path / "stored").write_bytes(worker.run(shard_of(plan, 4, samples=2)).to_parquet())
    episodes = Trajectories.read(tmp_path / "stored")
    episodes = Trajectories(replace(each, reward=float(each.length)) for each in episodes)
    assert sum(each.episode.calls["temperature"] for each in episodes) >= 2
    assert any("tool temperature: " in each.completion_text for each in episodes)

    samples = plan.learner.build(Compute()).prepare(episodes).samples
    trained = [(*each.prompt, *each.completion[: at + 1]) for each in samples for at in each.action_mask.nonzero()[0]]
    assert sorted(trained) == sorted(drawn)
    assert len(samples) == (8 if way == "agent" else 4)
    model, gaps = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for each in samples:
        with torch.no_grad():
            whole = plain_log_probs(model, each.prompt.tolist(), each.completion.tolist()).numpy()
        gaps.append(abs(whole[each.action_mask] - each.logprobs).max())
    print(f"{way}: {len(drawn)} tokens in {len(samples)} rows, the largest gap {max(gaps):.1e}")
    assert max(gaps) < 1e-4
