"""Agents for tests: a policy that follows a script, and a random model that calls tools often."""

import json
import string
from contextlib import closing
from types import SimpleNamespace

from transformers import AutoModelForCausalLM, AutoTokenizer

from kleash.data.prompts import Purpose, Shard
from kleash.models.compute import Compute
from kleash.models.text import PolicyTokenizer
from kleash.rollout_workers.players import start_player
from kleash.rollout_workers.sampler import Completion
from support.models import save_causal
from support.responses import columns_of
from support.runs import plan_of, write_rows

TEMPLATE = (
    "{% if tools %}<u>{% for tool in tools %}{{ tool.function.name }} {% endfor %}<e>\n{% endif %}"
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<e>\n{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)
TOOLS = '''
import random
import time

def roll() -> str:
    """A random letter, after a random time."""
    time.sleep(random.SystemRandom().random() / 50)
    return random.choice("abc")

class Counter:
    def reset(self, seed, **row):
        self.count = seed % 2
        return "ab"[self.count]

    def bump(self) -> str:
        """Count."""
        time.sleep(random.SystemRandom().random() / 50)
        self.count += 1
        return "c" * self.count

    def get_reward(self):
        return self.count / 4

def likes_a(completions, **_):
    return [turns[-1]["content"].count("a") / 4 for turns in completions]
'''


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def save_agent(folder, letters=string.printable, tokens=(), positions=1024, **changes):
    save_causal(folder, letters=letters, max_position_embeddings=positions, **changes)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.add_tokens(["<u>", "<a>", "<t>", *tokens])
    tokenizer.chat_template = TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, model):
        part.save_pretrained(folder)
    return folder


def make_agent_task(folder, **changes):
    """Each whole call is one token, so a random model makes many."""
    (folder / "tools.py").write_text(TOOLS)
    prompts = [{"prompt": f"{n:06b}".replace("0", "b").replace("1", "c"), "answer": "a"} for n in range(60)]
    return {
        "model": str(save_agent(folder / "model", "abc\n", [call("roll"), call("bump")], 96, **changes)),
        "prompts": str(write_rows(folder / "prompts.jsonl", prompts)),
        "tools": [f"{folder}/tools.py:roll"],
        "environment": f"{folder}/tools.py:Counter",
        "reward": {"function": f"{folder}/tools.py:likes_a", "timeout": None},
        "iterations": 2,
        "device": "cpu",
        "rollout": {"workers": 0, "batch_size": 16, "max_new_tokens": 8, "shard_size": 8, "threads": 1, "max_turns": 3},
        "learner": {"threads": 1},
        "ppo": {"epochs": 2, "lr": 3e-3},
        "eval": {"size": 8, "every": 2},
        "checkpoint": {"every": 2},
    }


class Script:
    """A sampler. Each episode writes these turns, as texts or ids. A text that ends with … is cut off."""

    def __init__(self, tokenizer, turns):
        self._tokenizer, self._turns, self.prefixes = tokenizer, iter(turns), []

    def generate(self, requests):
        turn, responses = next(self._turns), []
        for request in requests:
            ids = turn if isinstance(turn, list) else self._ids(turn)
            ids = ids[: request.max_tokens]
            responses.append(Completion(ids, [0.0] * len(ids), request.stops.are_met(self._tokenizer.tokenizer, ids)))
        self.prefixes.append(requests[0].prefix)
        return responses

    def forget(self, sequences):
        pass

    def _ids(self, text):
        ids = self._tokenizer.tokenizer.encode(text.removesuffix("…"), add_special_tokens=False)
        return ids if text.endswith("…") else [*ids, self._tokenizer.stop_ids[0]]


def play(model, turns, episodes=1, groups=1, **settings):
    """The first episode's columns; and all the episodes, and their columns."""
    given = {"model": model, "prompts": ["Hi"], "reward": lambda completions: [0], "eval.size": 0}
    plan = plan_of(given | {"rollout": {"workers": 0, "max_new_tokens": 256}}, settings)
    tokenizer = PolicyTokenizer(plan.worker.model, plan.settings.rollout.stop)
    script, requests = Script(tokenizer, turns), plan.prompts.training.requests([0] * groups, episodes)
    player = start_player(tokenizer, plan.worker.limits, plan.worker.agent, plan.worker.batching(Compute()))
    with closing(player), player.play(script, Shard(Purpose.TRAIN, 1, 0, requests), seed=0) as played:
        columns = columns_of(played)
    first = {name: column[0] for name, column in columns.items()}
    messages = json.loads(first["messages"])
    return SimpleNamespace(
        row=first,
        messages=messages,
        observations=[turn["content"] for turn in messages if turn["role"] != "assistant"],
        text=tokenizer.tokenizer.decode(first["completion_ids"]),
        ids=first["completion_ids"],
        prompt_ids=first["prompt_ids"],
        prefixes=script.prefixes,
        tokenizer=tokenizer.tokenizer,
        columns=columns,
    )
