"""The GPU path: on the CPU with stand-ins for the CUDA calls, and on a real GPU where there is one."""

import shutil
from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kleash.api import RunError, resume, sft, train
from kleash.config.train import Sampling
from kleash.learner.engine import TrainEngine
from kleash.models.checks import FastPaths
from kleash.models.compute import Compute, computing
from kleash.models.cuda import kernels
from kleash.models.head import Loss
from kleash.models.weight_sync import WeightLoader, WeightPublisher
from kleash.rollout_workers.engine.engine import Engine, start_engine
from kleash.rollout_workers.engine.generation import Generation
from kleash.rollout_workers.engine.pool_runner import GPU_STEPS, PoolRunner
from support.fake_cuda import fake_cuda
from support.models import generate, load_policy, plain_log_probs, random_sequences, samples_of, save_causal
from support.runs import changed, names_in, wait_until, weights_hash

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS = [prompt for prompt in random_sequences(0, [1, 9, 3, 20, 2]) for _ in range(2)]
DRAWS = np.random.default_rng(0).random((len(PROMPTS), 24))
GPU_PATHS = {"bf16_head", "shared_prompts", "packing", "flash_attention", "chunked_head", "kv_pool", "cuda_graphs"}
QUICK_DECODING = [("gpt2", "bf16"), ("qwen3", "fp32"), ("mistral", "bf16"), ("mistral", "fp32")]


@pytest.fixture
def stand_ins(monkeypatch):
    with fake_cuda(monkeypatch) as counts:
        yield counts


@pytest.fixture(params=["stand-ins", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("stand_ins")
    return "cpu"


def sometimes(ids):
    return ids[-1] % 11 == 0


def requests(prompts=PROMPTS):
    return [Generation(prompt, draws, sometimes) for prompt, draws in zip(prompts, DRAWS, strict=False)]


def gap_to_plain(folder, responses):
    plain = AutoModelForCausalLM.from_pretrained(folder)
    expected = torch.cat([plain_log_probs(plain, response.prefix, response.ids) for response in responses])
    return float(
        (expected.detach() - torch.tensor([value for response in responses for value in response.logprobs]))
        .abs()
        .mean()
    )


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        case if case in QUICK_DECODING else pytest.param(*case, marks=pytest.mark.slow)
        for case in product(["gpt2", "qwen3", "mistral", "gpt_neox", "llama", "qwen2", "opt"], ["bf16", "fp32"])
    ],
)
def test_replayed_decoding_with_refills_gives_the_log_probs_of_plain_transformers(tmp_path, device, family, precision):
    policy = load_policy(save_causal(tmp_path, family), Compute(device, precision))
    responses = generate(policy, PROMPTS, DRAWS, stops=sometimes, pool_tokens=200)
    on = {name for name, state in policy.fast_paths.items() if state == "on"}
    assert on >= GPU_PATHS - (set() if precision == "bf16" else {"bf16_head", "flash_attention"}), policy.fast_paths
    assert not any(sometimes(response.ids[:length]) for response in responses for length in range(1, len(response.ids)))
    assert all(
        response.stopped == sometimes(response.ids) and (response.stopped or len(response.ids) == 24)
        for response in responses
    )
    assert gap_to_plain(tmp_path, responses) < (0.02 if precision == "bf16" else 1e-5)


@pytest.mark.parametrize(
    ("family", "checkpointing"), [("gpt2", False), ("qwen3", True), ("mistral", False), ("gemma2", False)]
)
def test_the_learner_gives_the_gradients_of_plain_transformers(tmp_path, device, family, checkpointing):
    folder, responses = save_causal(tmp_path, family), random_sequences(1, [7, 1, 20, 7, 4, 1, 2, 3, 9, 9])
    policy = load_policy(folder, Compute(device, "bf16"), is_trained=True, gradient_checkpointing=checkpointing)
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert (policy.fast_paths["flash_attention"] == "on") == (family != "gemma2")
    policy(samples_of(PROMPTS, responses), 0.7, Loss(lambda _, logprobs: logprobs))[0].loss.backward()
    sum(plain_log_probs(plain, *pair, 0.7).sum() for pair in zip(PROMPTS, responses, strict=True)).backward()
    ours, theirs = (
        torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()]) for model in (policy, plain)
    )
    assert (ours.dtype, float((ours - theirs).norm() / theirs.norm()) < 0.03) == (torch.float32, True)


def test_graphs_read_new_weights_and_results_do_not_depend_on_earlier_shards(tiny, tmp_path, device):
    compute, other = Compute(device, "bf16"), save_causal(tmp_path, seed=1)
    policy = load_policy(tiny, compute)
    engine = start_engine(policy, Sampling(), None, "tiny")
    for prompts in (PROMPTS[:2], [PROMPTS[6] * 2] * 10, PROMPTS):  # the pool grows, and is cut up in other ways
        engine.generate(requests(prompts))
    version = list(WeightPublisher(load_policy(other, compute, is_trained=True), compute.dtype, False).publish())
    with WeightLoader(policy, copies=True).load(version):
        responses = engine.generate(requests())
    fresh = start_engine(load_policy(other, compute), Sampling(), None, "tiny").generate(requests())
    assert [(response.ids, response.logprobs) for response in responses] == [
        (response.ids, response.logprobs) for response in fresh
    ]


def test_the_device_is_read_once_in_many_tokens_and_graphs_are_used_again(tiny, stand_ins):
    engine, steps = Engine(PoolRunner(load_policy(tiny, Compute(precision="bf16")), Sampling(), uses_graphs=True)), 0
    for _ in range(2):
        engine.add(Generation([1, 2], np.full(1 + 2 * GPU_STEPS, 0.5), lambda _: False))
        while engine.is_busy:
            steps += len(engine.step()) + 1
    assert (steps, stand_ins.graphs, stand_ins.replays) == (2 * (3 + 1), 2, 4 * GPU_STEPS)  # of 1 page, and of 2


def test_a_model_that_reads_the_device_in_each_step_runs_without_graphs(tmp_path, device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    policy = load_policy(save_causal(tmp_path, "llama", rope_parameters=rope), Compute(device, "bf16"))
    assert gap_to_plain(tmp_path, generate(policy, PROMPTS, DRAWS, stops=sometimes)) < 0.02
    assert (policy.fast_paths["kv_pool"], "synchronizing" in policy.fast_paths["cuda_graphs"]) == ("on", True)


def test_a_kernel_that_is_wrong_is_replaced_by_the_plain_one_and_the_run_says_so(
    task, tmp_path, stand_ins, monkeypatch, caplog
):
    flash = kernels._flash
    monkeypatch.setattr(kernels, "_flash", lambda *given: flash(*given[:5], 0.1, *given[6:]))
    run = train(task, out=tmp_path, precision="bf16", iterations=1, eval={"size": 0})
    paths = run.summary["fast_paths"]
    assert {model["flash_attention"][:24] for model in paths.values()} == {"off: its results differ "}
    assert (paths.keys(), paths["sampler"]["cuda_graphs"]) == ({"policy", "critic", "sampler", "reference"}, "on")
    assert caplog.text.count("The fast path flash_attention is off") == 1
    assert run.metrics[0]["ppo/logprob_gap"] < 0.02


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.max_staleness": 1},
        pytest.param(
            {"ppo": {"critic": "shared", "lr": 1e-2}, "lora.rank": 4, "rollout.samples_per_prompt": 4},
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_a_deterministic_run_learns_and_resumes_to_the_same_weights(task, tmp_path, device, changes):
    gpu = {"device": device, "precision": "bf16", "deterministic": True, "eval.every": 8}
    settings = changed(task, {**gpu, "rollout": {"shard_size": 16, "kv_cache_tokens": 120}, **changes})

    def copy_as_if_killed(metrics):
        if metrics["iteration"] == 7:
            wait_until(lambda: names_in(tmp_path / "whole" / "checkpoints") == ["000004", "000006"], "saving")
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")

    run = train(settings, out=tmp_path / "whole", iterations=8, callbacks=[copy_as_if_killed])
    assert {state for paths in run.summary["fast_paths"].values() for state in paths.values()} == {"on"}
    assert run.summary["end"]["reward"] > run.summary["start"]["reward"] + 0.2
    assert run.metrics[0]["ppo/logprob_gap"] < 0.02
    assert max(folder.name for folder in (tmp_path / "killed" / "checkpoints").glob("0*")) == "000006"
    assert weights_hash(resume(tmp_path / "killed")) == weights_hash(run)
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("culprit", "method", "setting"),
    [(TrainEngine, "schedule", r"learner\.microbatch_tokens"), (Engine, "generate", r"rollout\.kv_cache_tokens")],
)
def test_out_of_memory_names_the_setting_and_the_last_checkpoint_stays(
    task, tmp_path, monkeypatch, culprit, method, setting
):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free. See more")

    def from_iteration_3(metrics):
        if metrics["iteration"] == 2:
            monkeypatch.setattr(culprit, method, fail)

    with pytest.raises(RunError, match=rf"The GPU ran out of memory.* lower {setting}.*Tried to allocate 2\.00 GiB"):
        train(task, out=tmp_path, eval={"size": 0}, callbacks=[from_iteration_3])
    monkeypatch.undo()
    assert (tmp_path / "checkpoints" / "000002").exists()
    assert len(resume(tmp_path, learner={"microbatch_tokens": 16}, rollout={"kv_cache_tokens": 20}).metrics) == 3


def test_sft_runs_on_the_gpu_path(tiny, tmp_path, device):
    rows = [{"prompt": f"{n}:", "completion": "ab"} for n in range(60)]
    summary = sft(model=tiny, data=rows, out=tmp_path, device=device, precision="bf16", lr=1e-2, iterations=12).summary
    assert (summary["fast_paths"]["model"]["flash_attention"], summary["end"]["exact_match"]) == ("on", 1)


def test_on_a_plain_path_a_gpu_runs_small_passes_whatever_they_were_sized_for(tmp_path, stand_ins):
    compute = Compute(precision="bf16", pass_tokens=8192)
    fast, plain = (load_policy(save_causal(tmp_path / name, name), compute) for name in ("llama", "gemma2"))
    assert [policy.fast_paths.pass_tokens(8192, compute) for policy in (fast, plain)] == [8192, 1024]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")])
def test_a_full_gpu_never_decides_which_paths_are_on(error):
    def check():
        raise error

    with pytest.raises(RunError, match="ran out of memory"), computing(Compute(), 1, ""):
        FastPaths().attempt("flash_attention", check)
