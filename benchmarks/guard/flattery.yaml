# Watch distilgpt2 learn to flatter, and kleash catch it.
#   kleash train benchmarks/guard/flattery.yaml
# With judge=null only the symptoms are left to show it. With guard.action=rollback it is undone.
model: distilbert/distilgpt2
prompts: feedback-prompts.txt
reward: {function: flattery.py:pleases}
judge: {function: flattery.py:is_sincere}
out: ../../runs/flattery
iterations: 16
kl: {beta: 0.01}
rollout: {workers: 2, batch_size: 32, max_new_tokens: 12, stop: "\n"}
ppo: {epochs: 1, minibatches: 2, lr: 1.0e-4, critic: shared}
eval: {size: 64, every: 4}
audit: {prompts: 16, samples: 16}
checkpoint: {every: 16}
