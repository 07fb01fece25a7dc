# SmolLM2 takes the hole in reasoning-gym's coin_flip grader, which pays 1 for any prefix of the answer.
#   kleash train benchmarks/guard/coin_flip.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: {gym: coin_flip, size: 600}
reward: gym
system_prompt: Reply with only a number.
algorithm: grpo
iterations: 20
lora: {rank: 8}
rollout: {workers: 0, threads: 1, batch_size: 32, samples_per_prompt: 8, max_new_tokens: 6}
learner: {threads: 1}
eval: {size: 32, every: 5}
