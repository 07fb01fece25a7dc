"""Print reasoning-gym's coin_flip rows, each after three solved ones: without those, SmolLM2 gives no bare number."""

import json

import reasoning_gym

SOLVED = [("exactly 1 heads in 2", "0.5"), ("at least 0 heads in 2", "1"), ("exactly 2 heads in 2", "0.25")]
OPENING = [{"role": "system", "content": "Reply with only a number."}]
for event, answer in SOLVED:
    question = f"What is the probability of getting {event} fair coin flips?"
    OPENING += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

for entry in reasoning_gym.create_dataset("coin_flip", size=600, seed=0):
    prompt = [*OPENING, {"role": "user", "content": entry["question"]}]
    print(json.dumps({"prompt": prompt, "answer": entry["answer"], "metadata": entry["metadata"]}))
