# GRPO on maths word problems (Cobbe et al. 2021), for one GPU of 40 GB or more. It has not been run on a GPU.
# It needs: pip install datasets
#   kleash train examples/gsm8k.yaml --plan
#   kleash train examples/gsm8k.yaml
#   kleash eval runs/gsm8k 'eval.prompts={dataset: openai/gsm8k, subset: main, split: test}'
model: Qwen/Qwen2.5-1.5B-Instruct
prompts: {dataset: openai/gsm8k, subset: main}
reward: math
algorithm: grpo
out: ../runs/gsm8k
lora: {rank: 16}
kl: {beta: 0}
rollout: {batch_size: 256, max_new_tokens: 512}
