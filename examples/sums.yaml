# GRPO teaches a chat model short sums, with a checker as the reward. It needs: pip install reasoning-gym
#   kleash train examples/sums.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: {gym: chain_sum, size: 4000, max_terms: 2, max_digits: 2}
reward: math
algorithm: grpo
out: ../runs/sums
iterations: 20
lora: {rank: 16}
kl: {beta: 0}
rollout: {max_new_tokens: 24}
ppo: {lr: 4.0e-4, decay: linear}
