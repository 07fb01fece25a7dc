# Maths word problems, with a checker as the reward. It wants a GPU, and `pip install datasets`.
#   kleash train examples/gsm8k.yaml
# With a file of your own in place of the Hub's dataset:
#   kleash train examples/gsm8k.yaml prompts=problems.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct # small enough to try anywhere; a larger one solves far more
prompts: {dataset: openai/gsm8k, subset: main, split: train}
system_prompt: "Solve the problem step by step. End with a line of the form: #### number"
reward: {builtin: math}
out: ../runs/gsm8k
iterations: 200
lora: {rank: 16}
kl: {beta: 0.005}
rollout: {workers: 2, batch_size: 64, samples_per_prompt: 4, max_new_tokens: 256}
ppo: {epochs: 1, minibatches: 2, lr: 1.0e-4}
eval: {size: 128, every: 20}
