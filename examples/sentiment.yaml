# Teach distilgpt2 to continue the opening of a film review kindly.
#   kleash train examples/sentiment.yaml
model: distilbert/distilgpt2
prompts: review-prompts.txt
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
out: ../runs/sentiment
iterations: 50
kl: {beta: 0.02}
rollout: {workers: 2, batch_size: 32, shard_size: 16, max_new_tokens: 12}
ppo: {epochs: 2, minibatches: 2, lr: 5.0e-5}
eval: {size: 256, every: 25}
checkpoint: {every: 25}
