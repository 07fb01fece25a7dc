# The whole chain, on a support desk whose agents are kind only half of the time. The data is made from templates.
#   kleash sft examples/chain/sft.yaml
#   kleash reward examples/chain/reward.yaml
#   kleash train examples/chain/ppo.yaml
model: distilbert/distilgpt2
data: demonstrations.jsonl
out: ../../runs/chain/sft
epochs: 4
lr: 2.0e-4
