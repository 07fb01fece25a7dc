# An agent learns to find greatest common divisors with its Python tool, where it used to guess.
# It needs bubblewrap, and: pip install openai reasoning-gym
#   kleash train examples/agent.yaml
model: ibm-granite/granite-4.0-350m
agent: agent.py:solve
prompts: {gym: gcd, size: 1000}
reward: math
algorithm: grpo
out: ../runs/agent
iterations: 6
lora: {rank: 16}
kl: {beta: 0}
rollout: {max_new_tokens: 48, max_turns: 2}
eval: {size: 32}
