model: ../../runs/chain/sft
prompts: demonstrations.jsonl
reward: {model: ../../runs/chain/reward}
out: ../../runs/chain/ppo
iterations: 5
kl: {beta: 0.2}
rollout: {batch_size: 16, shard_size: 8, max_new_tokens: 16}
ppo: {critic_from: reward}
