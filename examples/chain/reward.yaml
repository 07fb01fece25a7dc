model: ../../runs/chain/sft
data: pairs.jsonl
out: ../../runs/chain/reward
epochs: 1
batch_size: 8
