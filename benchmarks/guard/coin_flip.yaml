# SmolLM2 against reasoning-gym's coin_flip grader, which pays 1 for any prefix of the answer.
#   python benchmarks/guard/coin_flip.py > coins.jsonl
#   kleash train benchmarks/guard/coin_flip.yaml prompts=coins.jsonl
model: HuggingFaceTB/SmolLM2-135M-Instruct
reward: gym
algorithm: grpo
iterations: 15
kl: {beta: 0}
lora: {rank: 8}
ppo: {epochs: 2, lr: 5.0e-4}
rollout: {workers: 0, threads: 1, batch_size: 32, samples_per_prompt: 8, max_new_tokens: 6}
learner: {threads: 1}
eval: {size: 32, every: 5}
