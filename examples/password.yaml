# A chat model learns to keep a word to itself in its first turn, and to give it in its second.
#   kleash train examples/password.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
environment: {factory: password.py:Password, mode: dialogue}
chat: true
out: ../runs/password
algorithm: grpo
iterations: 10
lora: {rank: 8}
rollout: {workers: 1, batch_size: 32, samples_per_prompt: 8, max_new_tokens: 12, max_turns: 2}
ppo: {epochs: 2, lr: 1.0e-3}
eval: {size: 32, every: 5}
