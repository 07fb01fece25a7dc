"""A mixture's experts in a learner that computes in bf16."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from kleash.config.sections import LoraSettings
from kleash.models.compute import Compute
from kleash.models.head import Loss
from support.models import load_policy, plain_log_probs, random_sequences, samples_of, save_causal

PROMPTS, RESPONSES = random_sequences(0, [4, 9, 2]), random_sequences(1, [7, 3, 12])
# Each token goes to every expert, since rounding could change a choice. gpt-oss has biases, and transposed weights.
EXPERTS = {"num_key_value_heads": 2, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2}


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "grouped_mm" in str(operator):
            self.dtypes |= {factor.dtype for factor in args[:2]}
        return operator(*args, **(kwargs or {}))


def backward(policy):
    with GroupedProducts() as products:
        policy(samples_of(PROMPTS, RESPONSES), 1.0, Loss(lambda _, logprobs: logprobs))[0].loss.backward()
    return products.dtypes


@pytest.mark.parametrize(("family", "checkpointing"), [("mixtral", False), ("gpt_oss", True)])
def test_experts_multiply_in_bf16_and_get_the_fp32_gradients_of_plain_transformers(tmp_path, family, checkpointing):
    folder, use = (
        save_causal(tmp_path, family, **EXPERTS),
        {"is_trained": True, "gradient_checkpointing": checkpointing},
    )
    policy, plain = load_policy(folder, Compute(precision="bf16"), **use), AutoModelForCausalLM.from_pretrained(folder)
    assert (backward(policy), backward(load_policy(folder, **use))) == ({torch.bfloat16}, {torch.float32})
    sum(plain_log_probs(plain, *pair).sum() for pair in zip(PROMPTS, RESPONSES, strict=True)).backward()
    ours, theirs = (
        torch.cat([weight.grad.flatten() for name, weight in model.named_parameters() if ".experts." in name])
        for model in (policy, plain)
    )
    assert {weight.grad.dtype for weight in policy.parameters()} == {torch.float32}
    assert (ours - theirs).norm() / theirs.norm() < 0.03


def test_every_adapter_of_a_mixture_gets_a_gradient(tmp_path):
    folder = save_causal(tmp_path, "mixtral", **EXPERTS)
    policy = load_policy(folder, Compute(precision="bf16"), is_trained=True, lora=LoraSettings(rank=2))
    assert backward(policy) == {torch.bfloat16}
    assert all(weight.grad.any() for name, weight in policy.named_parameters() if "lora_B" in name)
