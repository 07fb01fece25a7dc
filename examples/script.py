"""PPO from Python, with a plain function as the reward: teach distilgpt2 to ask questions.

python examples/script.py
"""

import itertools
import logging

from kleash.api import sample, train


def asks_a_question(completions: list[str]) -> list[float]:
    return [float("?" in text) for text in completions]


logging.basicConfig(format="%(message)s")
logging.getLogger("kleash").setLevel(logging.INFO)  # show progress
openings = ["Why", "How", "When", "Where", "What"]
verbs = ["do", "did", "can", "could", "should", "will"]
subjects = ["I", "you", "we", "they", "people", "children"]
run = train(
    model="distilbert/distilgpt2",
    prompts=[" ".join(words) for words in itertools.product(openings, verbs, subjects)],
    reward=asks_a_question,
    iterations=12,
    rollout={"workers": 0, "batch_size": 32, "max_new_tokens": 6},
    ppo={"lr": 5e-5},
    callbacks=[lambda metrics: metrics["rollout/reward"] > 0.9],  # True stops the run
)
print(run.summary["start"]["reward"], "→", run.summary["end"]["reward"])
print(sample(run, ["Why would they"], max_new_tokens=6))
