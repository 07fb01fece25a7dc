"""What the endpoint, slow tools and further turns cost one worker. Each time is the median of a few shards."""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from kleash.config.loading import load_settings
from kleash.data.prompts import Purpose, Shard
from kleash.models.compute import Compute
from kleash.trainer.online.plan import make_plan
from kleash.trainer.online.settings import TrainSettings

TURNS, TURN_TOKENS, OBSERVATION, SLOW_SECONDS = 8, 24, " Go on.", 5
CALCULATOR = Path(__file__).with_name("calculating_agent.py")


def listener(slow_seconds: float) -> dict[str, Any]:
    class Listener:
        def reset(self, seed: int) -> None:
            self.random = random.Random(seed)

        def step(self, text: str) -> tuple[str, float, bool]:
            time.sleep(slow_seconds * (self.random.random() < 1 / 20))
            return OBSERVATION, 0, False

    return {"factory": Listener, "mode": "dialogue"}


def measure(label: str, prompts: list[str], shards: int, **given: Any) -> float:
    """The first shard only warms up."""
    fixed = {"prompts": prompts, "reference.model": "none", "kl.beta": 0, "eval.size": 0, "rollout.workers": 0}
    settings = load_settings(TrainSettings, fixed, {"reward": lambda completions: [0] * len(completions)}, given)
    plan, seconds, waits, tokens = make_plan(settings, settings.load_prompts(), {}), [], [], 0
    with closing(plan.worker.build(Compute())) as worker:
        for iteration in range(shards + 1):
            requests = plan.prompts.batch(0, iteration + 1, len(prompts) if iteration else 2, 1)
            start = time.perf_counter()
            episodes = worker.run(Shard(Purpose.TRAIN, iteration, 0, requests))
            if iteration:
                seconds.append(time.perf_counter() - start)
                waits.append(episodes[0].episode.tool_seconds if episodes[0].episode else 0)
                tokens += episodes.lengths().sum()
    median, waited = statistics.median(seconds), statistics.median(waits)
    print(
        f"{label:34}{median:6.1f} s, {waited:5.1f} s of it waiting   {len(prompts) / median:5.2f} episodes/s   "
        f"{tokens} tokens in all",
        flush=True,
    )
    return median


def endpoint(shards: int) -> None:
    """Both ways sample the same tokens, since a turn's seed comes from what it reads."""
    prompts = [f"What is {37 + 11 * number} times {52 + 7 * number}? Use the tool." for number in range(16)]
    given = {"model": "ibm-granite/granite-4.0-350m", "rollout": {"max_turns": 3, "max_new_tokens": 64}}
    built_in = measure("built-in tools", prompts, shards, tools=[f"{CALCULATOR}:multiply"], **given)
    outside = measure("the endpoint", prompts, shards, agent=f"{CALCULATOR}:solve", **given)
    print(f"The endpoint takes {outside / built_in:.2f} times as long.")


def slow_tools(shards: int) -> None:
    """The model has distilgpt2's shape and tokenizer, and random weights, so every turn runs to its limit."""
    prompts = [f"Story {number}. Once upon a time, in a town by the sea," for number in range(32)]
    with tempfile.TemporaryDirectory() as model:
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        for part in (tokenizer, AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tokenizer.name_or_path))):
            part.save_pretrained(model)
        total = TURNS * TURN_TOKENS + (TURNS - 1) * len(tokenizer.encode(OBSERVATION))
        measure("one turn of the same length", prompts, shards, model=model, rollout={"max_new_tokens": total})
        for slow, batching in (
            (0, "lockstep"),
            (0, "free"),
            *((SLOW_SECONDS, way) for way in ("lockstep", "free", "alone")),
        ):
            label = f"{batching}, " + (f"1 call in 20 takes {slow} s" if slow else "no slow calls")
            rollout = {"max_new_tokens": TURN_TOKENS, "batching": batching}
            measure(
                label,
                prompts,
                1 if batching == "alone" else shards,
                model=model,
                environment=listener(slow),
                rollout=rollout,
            )


if __name__ == "__main__":
    parts = {"endpoint": endpoint, "slow-tools": slow_tools}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--shards", type=int, default=3)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name](options.shards)
