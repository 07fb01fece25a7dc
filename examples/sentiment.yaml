# Teach distilgpt2 to continue the opening of a film review kindly.
#   kleash train examples/sentiment.yaml
model: distilbert/distilgpt2
prompts: review-prompts.txt
reward:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
out: ../runs/sentiment
iterations: 60
kl: {beta: 0.04}
rollout: {workers: 2, batch_size: 32, shard_size: 16, max_new_tokens: 12}
ppo: {epochs: 2, minibatches: 2, lr: 5.0e-5, decay: linear}
eval: {size: 256, every: 20}
checkpoint: {every: 30}
