"""A usual GRPO script of TRL's, ported. The comments have what TRL's had in each place.

python examples/from_trl.py [KEY=VALUE]...      It wants a GPU.
"""

import logging
import re
import sys

from kleash.api import audit, evaluate, train


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def is_right(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    numbers = (re.findall(r"\d+", turns[-1]["content"].replace(",", "")) for turns in completions)
    return [float(found[-1:] == [gold]) for found, gold in zip(numbers, answer, strict=True)]


def ends_with_a_full_stop(completions: list[list[dict]], **_: object) -> list[float]:
    return [float(turns[-1]["content"].rstrip().endswith(".")) for turns in completions]


rows = [
    {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": str(a * b)}
    for a in range(101, 999, 29)
    for b in range(103, 999, 31)
]
settings = {
    "model": "Qwen/Qwen3-0.6B",
    "prompts": rows,  # train_dataset; a datasets.Dataset works too
    "tools": [multiply],
    "reward": [is_right, {"function": ends_with_a_full_stop, "weight": 0.1}],  # reward_funcs, reward_weights
    "algorithm": "dapo",  # loss_type
    "iterations": 100,  # max_steps
    "kl.beta": 0.02,  # beta=0.04, times the rewards' spread within a group, about 0.5
    "rollout.batch_size": 64,  # per_device_train_batch_size × gradient_accumulation_steps
    "rollout.samples_per_prompt": 8,  # num_generations
    "rollout.max_new_tokens": 128,  # max_completion_length, but for each turn
    "rollout.max_turns": 3,  # max_tool_calling_iterations=2
    "rollout.resample_tied": 0,  # TRL's DAPO doesn't resample
    "ppo.lr": 1e-5,  # learning_rate
    "lora": {"rank": 16, "merge": False},  # peft_config=LoraConfig(r=16)
    "chat_template_kwargs": {"enable_thinking": False},
    "out": "runs/from-trl",  # output_dir
}
settings |= dict(argument.split("=", 1) for argument in sys.argv[1:])

logging.basicConfig(format="%(message)s")
logging.getLogger("kleash").setLevel(logging.INFO)  # show progress
for exploit in audit(settings).summary["exploits"]:
    print(f"Exploit {exploit['kind']}: {exploit['cure']}")
run = train(settings)
print(f"Verdict: {run.summary['verdict']}. Open {run.path / 'report.html'}")
print("Gained:", evaluate(settings, model=run.path, against=settings["model"]).summary["difference"]["reward"])
