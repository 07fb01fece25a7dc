"""The sizes that a run chooses for the GPUs that it finds."""

import pytest
import torch
from transformers import AutoConfig

from kleash.cluster import resources
from kleash.cluster.resources import Node
from kleash.config.errors import InputError
from kleash.config.loading import load_settings
from kleash.config.sections import LoraSettings
from kleash.models.compute import Compute
from kleash.models.footprint import footprint
from kleash.models.head import Loss
from kleash.models.source import find_model
from kleash.trainer.needs import as_planned, learner_need
from kleash.trainer.offline.sft import SFTSettings
from kleash.trainer.session import Session
from kleash.trainer.sizing import GIB
from support.fake_cuda import fake_cuda
from support.models import load_policy, make_tokenizer, random_sequences, samples_of, save_causal
from support.runs import changed, plan_of

QWEN_1_5B = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def grpo(task, tmp_path_factory):
    """32 prompts of 192 tokens, and 8 responses of 256 to each. The model has no weights."""
    folder = tmp_path_factory.mktemp("1.5b")
    AutoConfig.for_model("qwen2", architectures=["Qwen2ForCausalLM"], **QWEN_1_5B).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    rollout = {"batch_size": 256, "samples_per_prompt": 8, "max_new_tokens": 256}
    ppo = {"advantage": "grpo", "epochs": 1, "minibatches": 1}
    return {"model": folder, "prompts": ["a" * 192], "reward": task["reward"], "rollout": rollout, "ppo": ppo}


def gpus(count, gib, **more):
    return [Node("0", 16, count, "node", 256 * GIB, gib and gib * GIB, **more)]


def sized(settings, nodes, **changes):
    return plan_of(changed(settings, changes)).sized(nodes, "cuda").settings


def test_one_large_gpu_gets_one_worker_with_the_whole_batch_and_it_all_fits(grpo):
    settings, nodes = sized(grpo, gpus(1, 80)), gpus(1, 80)
    assert (settings.rollout.workers, settings.rollout.shard_size, settings.compile) == (1, 256, True)
    assert settings.rollout.kv_cache_tokens >= 32 * 192 + 256 * 256
    assert settings.learner.microbatch_tokens >= 4096
    [gpu] = [place for place in plan_of(grpo).sized(nodes, "cuda").places(nodes, "cuda") if place.is_gpu]
    assert 40 * GIB < gpu.needs < 0.85 * gpu.has
    print(settings.rollout, settings.learner, gpu.certain / GIB, gpu.needs / GIB)


def test_less_memory_or_no_bf16_gives_smaller_sizes(grpo):
    large, small, old = (sized(grpo, nodes) for nodes in (gpus(1, 140), gpus(1, 64), gpus(1, 140, has_bf16=False)))
    assert small.learner.microbatch_tokens < old.learner.microbatch_tokens < large.learner.microbatch_tokens
    long = sized(grpo, gpus(1, 80), **{"rollout.max_new_tokens": 16000, "learner.gradient_checkpointing": True})
    assert 16 * 16192 < long.rollout.kv_cache_tokens < 128 * 16192  # the others wait for a free pages


@pytest.mark.parametrize("gib", [32, 40, 45])
def test_where_the_learner_fills_the_gpu_the_microbatch_gives_way_and_not_the_kv_pool(grpo, gib):
    settings = sized(grpo, gpus(1, gib))
    assert (settings.rollout.kv_cache_tokens // 448 >= 128, settings.learner.microbatch_tokens < 2048) == (True, True)


@pytest.mark.parametrize(
    ("count", "changes", "expected"),
    [
        (4, {}, (3, 88)),
        (8, {"learner.replicas": 4, "reference.replicas": 2}, (2, 128)),
        (8, {"rollout.batch_size": 32}, (2, 16)),
        (1, {"rollout.workers": 2}, (2, 128)),
        (1, {"rollout.batch_size": 32}, (1, 256)),
        (1, {"rollout.workers": 0}, (0, 256)),
        (2, {"rollout.workers": "auto"}, ("auto", 64)),
        (1, {"rollout.batch_size": 4096}, (1, 1024)),
        (1, {"rollout.gpus": 0}, (2, 64)),
    ],
)
def test_each_free_gpu_gets_a_worker_and_each_worker_whole_groups(grpo, count, changes, expected):
    rollout = sized(grpo, gpus(count, None), **changes).rollout
    assert (rollout.workers, rollout.shard_size) == expected


def test_what_was_given_or_stored_is_kept_on_other_machines(grpo):
    stored = sized(grpo, gpus(1, 80), **{"learner.microbatch_tokens": 777, "iterations": 2})
    assert (stored.learner.microbatch_tokens, stored.compile) == (777, False)
    again = sized({**stored.model_dump(mode="json"), "prompts": grpo["prompts"]}, gpus(8, 24))
    assert (again.rollout, again.learner, again.compile) == (stored.rollout, stored.learner, False)


def test_a_deterministic_run_is_not_compiled(grpo):
    assert not sized(grpo, gpus(1, None), deterministic=True).compile
    with pytest.raises(InputError, match="deterministic=true needs compile=false"):
        plan_of(grpo, {"deterministic": True, "compile": True})


def test_sft_sizes_its_microbatches_too(grpo):
    settings = load_settings(SFTSettings, {"model": grpo["model"], "data": [{"prompt": "a", "completion": "b"}]})
    jobs = {gib: settings.job({}) for gib in (48, 140)}
    for gib, job in jobs.items():
        job.size(Session(settings, "cuda", gpus(1, gib), None, None))
    small, large = (job.settings for job in jobs.values())
    assert 512 < small.microbatch_tokens < large.microbatch_tokens


@pytest.mark.parametrize(("prompt", "response", "group"), [(20, 40, 1), (400, 8, 16)])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(tmp_path, monkeypatch, prompt, response, group):
    shape = {"hidden_size": 96, "intermediate_size": 560, "num_attention_heads": 12, "num_hidden_layers": 6}
    folder, kept = save_causal(tmp_path, "qwen2", **shape), {}
    samples = samples_of(random_sequences(0, [prompt] * (16 // group)) * group, random_sequences(1, [response] * 16))
    with fake_cuda(monkeypatch):
        policy = load_policy(folder, Compute(precision="bf16"), is_trained=True)

        def note(tensor):
            return kept.setdefault(tensor.untyped_storage().data_ptr(), tensor)

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            policy(samples, 1.0, Loss(lambda _, logprobs: logprobs))
    one_learner = load_settings(SFTSettings, {"model": "m", "data": "d"}).learner
    models = {"policy": footprint(find_model(str(folder)), LoraSettings())}
    tokens = 16 // group * prompt + 16 * response
    estimate = learner_need(models, tokens, False, one_learner, Compute("cuda", "bf16"), group).working
    assert 1 < estimate / sum(tensor.untyped_storage().nbytes() for tensor in kept.values()) < 1.5


def test_a_nodes_smallest_and_oldest_gpu_stands_for_all(monkeypatch):
    monkeypatch.setattr(resources.subprocess, "check_output", lambda *_, **__: "81559, 9.0\n15360, 7.5\n")
    node = resources.local_node(gpus=2)
    assert (node.gpu_memory, as_planned("auto", "cuda", [node]).precision) == (15 * GIB, "fp32")
