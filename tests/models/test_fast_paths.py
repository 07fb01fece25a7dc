"""Each fast path gives the log-probs and gradients of plain transformers, or is off and says why."""

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from kleash.config.train import Sampling
from kleash.models import head, sdpa, weight_sync
from kleash.models.compute import Compute, computing
from kleash.models.cpu.tied_head import add_embedding_gradients_in_place
from kleash.models.frozen import load_frozen
from kleash.models.head import ChunkedHead, HeadQuery, Loss, log_distribution, plain_head
from kleash.models.loading import load_model
from kleash.models.passes import grouped_passes
from kleash.models.policy import Policy
from kleash.models.prepare import prepare
from kleash.models.products import FP32
from kleash.models.source import find_model
from kleash.models.weight_sync import WeightLoader, WeightPublisher
from kleash.rollout_workers.engine.engine import start_engine
from kleash.rollout_workers.engine.generation import Generation
from kleash.storage.samples import Sample, action_counts, action_starts
from support.models import FAMILIES, generate, load_policy, plain_log_probs, random_sequences, samples_of, save_causal

SHORT, LONG, SINGLE = random_sequences(0, [1, 19, 3])
PROMPTS = [LONG] * 4 + [SINGLE] + [SHORT] * 2 + [SINGLE]
RESPONSES = random_sequences(1, [7, 1, 20, 7, 4, 1, 2, 3])
SAMPLES = samples_of(PROMPTS, RESPONSES)
STARTS, COUNTS = action_starts(SAMPLES), action_counts(SAMPLES)
SLOPES = torch.linspace(-1, 1, STARTS[-1])
LATENT_ATTENTION = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8}


def per_token(rows, logprobs):
    return SLOPES[STARTS[rows.start] : STARTS[rows.stop]] * logprobs.exp()


def per_response(rows, logprobs):
    """As in GSPO: no sum over tokens gives this."""
    return torch.stack([response.mean().exp() for response in logprobs.split(COUNTS[rows].tolist())])


def per_pair(rows, logprobs):
    """As in DPO."""
    first, second = torch.stack([response.sum() for response in logprobs.split(COUNTS[rows].tolist())]).view(-1, 2).T
    return nn.functional.logsigmoid(0.1 * (first - second))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_log_probs_and_gradients_are_plain(policy, plain):
    output, _ = policy(SAMPLES, 0.7, Loss(per_token))
    output.loss.backward()
    expected = torch.cat([plain_log_probs(plain, *pair, 0.7) for pair in zip(PROMPTS, RESPONSES, strict=True)])
    (SLOPES * expected.exp()).sum().backward()
    torch.testing.assert_close(output.logprobs, expected.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(policy.model), gradients(plain), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_shared_prompts_and_a_chunked_head_change_no_log_prob_or_gradient(tmp_path, family, monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 200)
    policy, plain = load_policy(save_causal(tmp_path, family)), AutoModelForCausalLM.from_pretrained(tmp_path)
    paths = policy.fast_paths
    assert paths["shared_prompts"] == paths.get("short_last_layer") == "on" or family in ("bloom", "opt", "gemma2")
    assert paths["chunked_head"] == "on"
    assert_log_probs_and_gradients_are_plain(policy, plain)


@pytest.mark.parametrize(
    ("family", "options", "scale", "cap"),
    [
        ("llama", {}, 1, None),
        ("granite", {"logits_scaling": 6.0}, 1 / 6, None),
        ("cohere", {"logit_scale": 0.3}, 0.3, None),
        ("minicpm3", {"dim_model_base": 10, **LATENT_ATTENTION}, 10 / 32, None),  # it scales the head's input
        ("gemma2", {}, 1, 3),
    ],
)
def test_the_chunked_head_measures_a_models_scale_and_cap_in_either_precision(tmp_path, family, options, scale, cap):
    policy = load_policy(save_causal(tmp_path, family, **options))
    for found in (policy.chunked_head, load_policy(tmp_path, Compute(precision="bf16")).chunked_head):
        assert (found.scale, found.cap) == pytest.approx((scale, cap))
    assert_log_probs_and_gradients_are_plain(policy, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    "change",
    [lambda logits: logits.clamp(-30, 30), lambda logits: logits[..., :-1], lambda logits: logits - logits.mean()],
    ids=["hard cap", "fewer tokens", "shift"],
)
def test_a_model_that_does_anything_else_to_its_logits_keeps_the_plain_head(tiny, change):
    model = load_model(find_model(str(tiny)))
    model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    policy = Policy(prepare(model, Compute()))
    assert (policy.chunked_head, "does more to its logits" in policy.fast_paths["chunked_head"]) == (None, True)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2", "bloom"])
@pytest.mark.parametrize("seed", range(3))
def test_context_is_read_but_has_no_log_prob_or_gradient_of_its_own(tmp_path, family, seed):
    policy, plain = load_policy(save_causal(tmp_path, family)), AutoModelForCausalLM.from_pretrained(tmp_path)
    rng = np.random.default_rng(seed)
    masks = [rng.random(len(response)) < 0.5 for response in RESPONSES]
    output, _ = policy(list(map(Sample.of, PROMPTS, RESPONSES, masks)), 1.0, Loss(lambda _, logprobs: logprobs.exp()))
    output.loss.backward()
    expected = torch.cat([plain_log_probs(plain, *pair) for pair in zip(PROMPTS, RESPONSES, strict=True)])
    expected = expected[np.concatenate(masks)]
    expected.exp().sum().backward()
    torch.testing.assert_close(output.logprobs, expected.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(policy.model), gradients(plain), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(("bonus", "scale", "cap"), [(0, 1, None), (0.3, 1, None), (0.3, 0.4, None), (0.3, 3, 2)])
@pytest.mark.parametrize(("of", "together"), [(per_token, 1), (per_response, 1), (per_pair, 2)])
@pytest.mark.parametrize("chunk_tokens", [1, 10, 27, 100])
def test_the_chunked_head_equals_the_plain_one_and_makes_few_logits_at_once(
    monkeypatch, bonus, scale, cap, of, together, chunk_tokens
):
    torch.manual_seed(0)
    layer, hidden = nn.Linear(8, 150), torch.randn(len(SLOPES), 8, requires_grad=True)
    tokens, loss, sizes = torch.randint(150, SLOPES.shape), Loss(of, together, bonus), []
    tokens[::2] = layer(hidden).argmax(-1)[::2]
    chunked = ChunkedHead(layer, FP32, 150 * chunk_tokens * (2 if cap else 1), scale, cap)
    logits = cap * torch.tanh(scale * layer(hidden) / cap) if cap else scale * layer(hidden)

    def with_gradients(output):
        return tuple(output), torch.autograd.grad(3 * output.loss, [hidden, *layer.parameters()])

    plain = with_gradients(plain_head(logits, HeadQuery(tokens, COUNTS, 0.7, loss, True)))
    monkeypatch.setattr(
        head, "log_distribution", lambda *given: sizes.append(len(given[0])) or log_distribution(*given)
    )
    torch.testing.assert_close(with_gradients(chunked(hidden, HeadQuery(tokens, COUNTS, 0.7, loss, True))), plain)
    units = COUNTS.reshape(-1, together).sum(1)
    made_twice = units[units > chunk_tokens].sum()
    assert (max(sizes) <= chunk_tokens, sum(sizes)) == (True, len(tokens) + made_twice)
    torch.testing.assert_close(chunked(hidden, HeadQuery(tokens, COUNTS, 0.7)).logprobs, plain[0][0])


def test_a_prompt_is_computed_once_and_the_last_layer_only_where_it_is_read(tiny):
    policy, seen = load_policy(tiny), []
    engine = start_engine(policy, Sampling(), None, "tiny")
    for layer in policy.model.transformer.h:
        layer.mlp.c_fc.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:-1].numel()))
    policy.log_probs(SAMPLES, 1.0)
    inner = sum(len(response) - 1 for response in RESPONSES)
    assert seen == [len(LONG + SINGLE + SHORT + SINGLE) + inner, 4 + inner]
    seen.clear()
    engine.generate(Generation(prefix, np.full(2, 0.5), lambda _: False) for prefix in [LONG] * 3 + [SINGLE])
    assert seen == [len(LONG + SINGLE), 2, 4, 4]


def test_passes_hold_whole_groups_and_one_that_runs_alone_has_the_budget_for_its_responses():
    tokens, saved = np.array([(5, 0), (5, 3), (6, 0), (106, 0), *[(106, 100)] * 4, (40, 0)]).T
    expected = [[slice(0, 3)], [slice(3, 5), slice(5, 7), slice(7, 8)], [slice(8, 9)]]
    assert list(grouped_passes(tokens, saved, 16)) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_path_that_gives_other_results_is_turned_off_with_the_reason(tiny, monkeypatch, precision):
    expected = load_policy(tiny, Compute(precision=precision))
    assert set(expected.fast_paths.values()) == {"on"}
    expected = expected.log_probs(SAMPLES, 1.0)
    monkeypatch.setattr(sdpa, "_mask", lambda *_: None)  # wrong wherever a prompt is shared
    policy = load_policy(tiny, Compute(precision=precision))
    assert "differ from the plain path's" in policy.fast_paths["shared_prompts"]
    tolerance = 0.1 if precision == "bf16" else 1e-4
    torch.testing.assert_close(policy.log_probs(SAMPLES, 1.0), expected, atol=tolerance, rtol=0)


def test_a_window_that_is_only_in_the_mask_sends_the_model_to_the_plain_path(tmp_path):
    """The start-up trial is shorter than this window, so comparing outputs could not show it."""
    experts = {"num_key_value_heads": 2, "num_local_experts": 2, "sliding_window": 12}
    policy = load_policy(save_causal(tmp_path, "phimoe", **experts))
    assert "neither causal nor a sliding window that it declares" in policy.fast_paths["shared_prompts"]
    [response] = generate(policy, [LONG], np.full((1, 4), 0.5))
    expected = plain_log_probs(AutoModelForCausalLM.from_pretrained(tmp_path), LONG, response.ids)
    assert response.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_compiled_layers_give_the_same_gradients_and_new_shapes_and_layers_compile_nothing_more(tmp_path, monkeypatch):
    compile_with, graphs = torch.compile, []
    compiler = torch._dynamo.lookup_backend("inductor")

    def counting(graph, inputs):
        graphs.append(graph)
        return compiler(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda forward, **options: compile_with(forward, backend=counting, **options))
    plain, compute = load_policy(save_causal(tmp_path, "llama", num_hidden_layers=4)), Compute(compiles=True)
    with computing(compute, 1, ""):
        load_policy(save_causal(tmp_path / "shallow", "llama"), compute, is_trained=True)
        at_the_start = len(graphs)
        policy = load_policy(tmp_path, compute, is_trained=True)
        for model in (policy, plain):
            for rows in (slice(0, 8), slice(0, 3), slice(0, 5)):
                model(SAMPLES[rows], 1.0, Loss(per_token))[0].loss.backward()
    assert (policy.fast_paths["compile"], len(graphs)) == ("on", at_the_start)
    assert at_the_start
    torch.testing.assert_close(gradients(policy), gradients(plain), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_version_comes_in_bounded_parts_that_a_worker_reads_in_place(tiny, tmp_path, monkeypatch, precision):
    monkeypatch.setattr(weight_sync, "BROADCAST_BYTES", 20_000)
    compute, other = Compute(precision=precision), save_causal(tmp_path, seed=1)
    worker, publisher = load_policy(tiny, compute), WeightPublisher(load_policy(other), compute.dtype, in_place=False)
    parts = list(publisher.publish())
    assert (len(parts) > compute.dtype.itemsize - 1, max(part.buffer.nbytes for part in parts) < 21_000) == (True, True)
    assert sum(part.buffer.nbytes for part in parts) == sum(parameter.nbytes for parameter in worker.parameters())
    with WeightLoader(worker, copies=False).load(parts):
        assert next(worker.parameters()).data_ptr() == parts[0].buffer.ctypes.data
        torch.testing.assert_close(worker.log_probs(SAMPLES, 1.0), load_policy(other, compute).log_probs(SAMPLES, 1.0))
    assert max(parameter.untyped_storage().nbytes() for parameter in worker.parameters()) == compute.dtype.itemsize


def test_a_frozen_model_stored_in_bf16_is_converted_once_for_the_node(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    private, *shared = (load_frozen(find_model(str(tmp_path / "model")), Compute(shares_node=n > 0)) for n in range(3))
    [file] = tmp_path.glob("kleash/*.fp32")
    torch.testing.assert_close(shared[0].state_dict(), private.state_dict(), atol=0, rtol=0)
    with file.open("r+b") as opened:
        opened.write(np.float32(7).tobytes())
    assert [next(model.parameters())[0, 0].item() for model in shared] == [7, 7]


def test_a_tied_head_and_its_embeddings_add_to_one_gradient_tensor(tiny):
    fast, plain, addresses = load_policy(tiny), load_policy(tiny), set()
    add_embedding_gradients_in_place(fast)
    fast.chunked_head.layer.weight.register_hook(lambda gradient: addresses.add(gradient.data_ptr()))
    for policy in (fast, plain, fast, plain):
        policy(SAMPLES, 1.0, Loss(per_token))[0].loss.backward()
    torch.testing.assert_close(gradients(fast), gradients(plain))
    assert fast.model.lm_head.weight.grad.data_ptr() in addresses
