"""A prompt is read once for its group, however long it is, and the results are those of plain transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kleash.config.sections import LoraSettings
from kleash.models.compute import Compute
from kleash.models.cpu import lean_layers, norms
from kleash.models.cpu.tied_head import add_embedding_gradients_in_place
from kleash.models.head import Loss
from kleash.models.passes import Passes
from kleash.models.weights import trainable
from support.fake_cuda import fake_cuda
from support.models import generate, load_policy, plain_log_probs, random_sequences, samples_of, save_causal

OPENING, *QUESTIONS = random_sequences(0, [70, 40, 1, 9, 3])
PROMPTS = [OPENING + question for question, size in zip(QUESTIONS, [5, 3, 1, 2], strict=True) for _ in range(size)]
RESPONSES = random_sequences(1, [30, 1, 25, 40, 7, 30, 30, 2, 5, 3, 3])
LONG = {"max_position_embeddings": 256}


def gradient_through_passes(policy, budget):
    samples = samples_of(PROMPTS, RESPONSES)
    for rows in Passes(samples, budget, 1, policy.trunk):
        policy(samples[rows], 1.0, Loss(lambda _, logprobs: logprobs.exp()))[0].loss.backward()
    return torch.cat([weight.grad.flatten() for weight in trainable(policy).values()])


def plain_gradient(folder):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    sum(plain_log_probs(plain, *pair).exp().sum() for pair in zip(PROMPTS, RESPONSES, strict=True)).backward()
    return torch.cat([weight.grad.flatten() for weight in plain.parameters()])


@pytest.mark.parametrize("budget", [8, 45, 4096])
@pytest.mark.parametrize(
    ("family", "checkpointing"), [("gpt2", False), ("llama", False), ("qwen3", True), ("mistral", False)]
)
def test_any_budget_gives_the_gradient_of_plain_transformers(tmp_path, family, checkpointing, budget):
    policy = load_policy(save_causal(tmp_path, family, **LONG), is_trained=True, gradient_checkpointing=checkpointing)
    add_embedding_gradients_in_place(policy)
    assert set(policy.fast_paths.values()) == {"on"}
    torch.testing.assert_close(gradient_through_passes(policy, budget), plain_gradient(tmp_path), atol=1e-5, rtol=1e-3)


def test_so_it_does_with_a_gpus_kernels_whose_copies_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setattr("kleash.models.attention._FEW_COPIES", 0)
    with fake_cuda(monkeypatch):
        policy = load_policy(save_causal(tmp_path, "llama", **LONG), Compute(precision="bf16"), is_trained=True)
        found, expected = gradient_through_passes(policy, 45), plain_gradient(tmp_path)
    assert (policy.fast_paths["flash_attention"], float((found - expected).norm() / expected.norm()) < 0.03) == (
        "on",
        1,
    )


def test_copies_of_an_opening_count_toward_a_passs_budget_where_the_kernel_makes_them(tmp_path, monkeypatch):
    def passes(compute):
        trunk = load_policy(save_causal(tmp_path, "llama", **LONG), compute).trunk
        return len(list(Passes(samples_of([[*OPENING, row] for row in range(16)], [[1]] * 16), 80, 1, trunk)))

    assert passes(Compute()) == 1
    with fake_cuda(monkeypatch):
        assert passes(Compute(precision="bf16")) == 2


def test_adapters_get_their_gradient_through_a_held_prompt(tmp_path):
    folder, lora = save_causal(tmp_path, "llama", **LONG), LoraSettings(rank=2, targets=("q_proj", "up_proj"))
    held, whole = (gradient_through_passes(load_policy(folder, is_trained=True, lora=lora), n) for n in (8, 4096))
    torch.testing.assert_close(held, whole, atol=1e-6, rtol=1e-3)
    assert whole.norm() > 0.01


def test_no_token_of_a_prompt_is_embedded_twice_but_the_last(tmp_path):
    policy, passes = load_policy(save_causal(tmp_path, "llama", **LONG), is_trained=True), []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    gradient_through_passes(policy, 45)
    once = len(OPENING) + sum(map(len, QUESTIONS)) + sum(len(response) - 1 for response in RESPONSES)
    assert (once <= sum(passes) < once + len(passes), max(passes)) == (True, len(OPENING))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "granite", "gpt2"])
@pytest.mark.parametrize("pool", [None, 256])
def test_decoding_over_shared_pages_gives_the_log_probs_of_plain_transformers(tmp_path, family, pool):
    changes = {"granite": {"residual_multiplier": 0.3}, "mistral": {"sliding_window": 50}}.get(family, {})
    policy = load_policy(save_causal(tmp_path, family, **LONG, **changes))
    draws = [np.random.default_rng(row).random(len(response)) for row, response in enumerate(RESPONSES)]
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    for response in generate(policy, PROMPTS, draws, pool_tokens=pool):
        expected = plain_log_probs(plain, response.prefix, response.ids).tolist()
        assert response.logprobs == pytest.approx(expected, abs=1e-4)
    assert policy.fast_paths.get("lean_layers") == (None if family == "gpt2" else "on")


def test_lean_layers_follow_the_adapters_and_are_turned_off_if_they_differ(tmp_path, monkeypatch):
    def state_and_gap():
        policy = load_policy(save_causal(tmp_path, "qwen2", **LONG), lora=LoraSettings(rank=2))
        for weight in trainable(policy).values():
            torch.nn.init.normal_(weight, std=0.2)
        [response] = generate(policy, PROMPTS[:1], [np.full(9, 0.5)])
        whole = policy.log_probs(samples_of(PROMPTS[:1], [response.ids]), 1.0)
        return policy.fast_paths["lean_layers"][:3], float((whole - torch.tensor(response.logprobs)).abs().max()) < 1e-4

    assert state_and_gap() == ("on", True)
    monkeypatch.setattr(lean_layers, "_rotated", lambda states, *_: states)
    assert state_and_gap() == ("off", True)


@pytest.mark.parametrize(("family", "is_fused"), [("qwen3", True), ("gemma2", False)])
def test_only_norms_that_compute_the_same_are_fused(tmp_path, family, is_fused):
    model = AutoModelForCausalLM.from_pretrained(save_causal(tmp_path, family))
    norms.fuse_rms_norms(model)
    assert {"forward" in vars(part) for part in model.modules() if "RMSNorm" in type(part).__name__} == {is_fused}
