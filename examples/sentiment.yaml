# Teach distilgpt2 to continue the opening of a film review kindly.
#   kleash train examples/sentiment.yaml
model: distilbert/distilgpt2
prompts: review-prompts.txt
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
out: ../runs/sentiment
iterations: 70
kl: {beta: 0.025}
rollout: {workers: 2, batch_size: 64, shard_size: 32, max_new_tokens: 12}
ppo: {epochs: 1, minibatches: 2, lr: 8.0e-5, decay: linear}
eval: {size: 256, every: 35}
checkpoint: {every: 35}
