"""Each kind of job with device=cuda, on a pretended GPU that refuses mixed devices and counts the waits for it."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from kleash import api
from support.models import save_causal
from support.pretended_gpu import pretended_gpu
from support.runs import changed

SMALL = {"device": "cuda", "iterations": 1, "eval.size": 2, "ppo.epochs": 1, "log": []}
SMALL |= {"rollout": {"batch_size": 4, "shard_size": 4, "max_new_tokens": 4}}
ROWS = [{"prompt": f"{n}:", "completion": "ab", "chosen": "ab", "rejected": "c"} for n in range(24)]
STEPS_FOR_ONE_WAIT = 16


@pytest.fixture
def gpu(monkeypatch):
    with pretended_gpu(monkeypatch) as (gpu, _):
        yield gpu


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By their number of layers."""
    return {n: str(save_causal(tmp_path_factory.mktemp("model"), "qwen2", num_hidden_layers=n)) for n in (1, 2)}


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory):
    options = {"loader": AutoModelForSequenceClassification, "num_labels": 1, "num_hidden_layers": 1}
    return str(save_causal(tmp_path_factory.mktemp("reward"), "qwen2", **options))


@pytest.fixture
def small(task, models):
    return changed(task, SMALL | {"model": models[1]})


def assert_on_the_fast_paths(run):
    paths = run.summary["fast_paths"]
    assert {state for model in paths.values() for state in model.values()} == {"on"}, paths
    assert all("flash_attention" in model for model in paths.values())


def waits_of_an_iteration(gpu, command, *given, **settings):
    """Of the second, in which nothing is loaded, recorded, evaluated or saved."""
    counts = []
    run = command(
        *given, **settings, iterations=3, callbacks=[lambda _: counts.append(gpu.waits.copy()) or len(counts) == 2]
    )
    assert_on_the_fast_paths(run)
    return counts[1] - counts[0]


def test_it_refuses_what_a_gpu_refuses_and_counts_what_a_gpu_waits_for(gpu):
    there, here = torch.ones(3, device="cuda", requires_grad=True), torch.ones(3)
    (2 * there).sum().backward()
    assert ({(there[1:] * 2).device.type, there.grad.device.type}, gpu.waits) == ({"cuda"}, {})
    for mixed in (lambda: there + here, lambda: torch.cat([there, here]), lambda: here[there.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(TypeError, match="to numpy"):
        there.grad.numpy()
    here.to("cuda", non_blocking=True)
    _ = there.grad.cpu().numpy(), there.sum().item(), there[there > 0], there[[0]], here.to("cuda")
    assert gpu.waits.total() == 5


@pytest.mark.parametrize("kind", ["separate critic", "shared critic", "grpo with lora"])
def test_rl_waits_no_more_often_with_more_layers_and_microbatches(gpu, small, models, reward_model, tmp_path, kind):
    changes = {
        "separate critic": {"reward": {"model": reward_model}, "ppo.critic_from": "reward"},
        "shared critic": {"ppo": {"critic": "shared", "entropy_coef": 0.1}, "rollout.top_p": 0.9},
        "grpo with lora": {"algorithm": "grpo", "lora.rank": 2, "rollout.samples_per_prompt": 2, "kl.beta": 0.1},
    }[kind]
    settings = changed(small, changes | {"eval.size": 0, "checkpoint.every": 9})
    few, many = (
        waits_of_an_iteration(
            gpu, api.train, settings, model=models[n], learner={"microbatch_tokens": tokens}, out=tmp_path / str(n)
        )
        for n, tokens in ((1, 512), (2, 1))
    )
    assert many == few
    assert 0 < few.total() <= 20, few


@pytest.mark.parametrize(
    ("command", "changes"),
    [(api.sft, {"gradient_checkpointing": True}), (api.train_reward, {"lm_coef": 0.5}), (api.dpo, {})],
    ids=["sft", "reward model", "dpo"],
)
def test_nor_does_a_supervised_step(gpu, models, tmp_path, command, changes):
    settings = {"data": ROWS, "device": "cuda", "batch_size": 4, "eval": {"size": 2}, "log": [], **changes}
    few, many = (
        waits_of_an_iteration(gpu, command, settings, model=models[n], microbatch_tokens=tokens, out=tmp_path / str(n))
        for n, tokens in ((1, 512), (2, 1))
    )
    assert many == few
    assert 0 < few.total() <= 3, few


def test_a_run_is_resumed_evaluated_and_sampled_from(gpu, small, tiny, tmp_path):
    api.train(small, model=tiny, rollout={"max_staleness": 1}, out=tmp_path / "run")
    run = api.resume(tmp_path / "run", iterations=2)
    assert_on_the_fast_paths(run)
    assert run.metrics[0]["ppo/logprob_gap"] < 0.02
    for job in (lambda: api.evaluate(run, out=tmp_path / "eval"), lambda: api.sample(run, "b1:", device="cuda")):
        gpu.waits.clear()
        assert (bool(job()), bool(gpu.waits)) == (True, True)


def test_an_agent_plays_and_learns(gpu, agent_task, tmp_path):
    run = api.train(changed(agent_task, SMALL), out=tmp_path)
    assert_on_the_fast_paths(run)
    assert run.metrics[0]["ppo/logprob_gap"] < 0.02


def test_decoding_waits_once_in_sixteen_steps(gpu, tmp_path):
    model, waits = save_causal(tmp_path, "qwen2", num_hidden_layers=1), []
    for tokens in (2, 2 + 2 * STEPS_FOR_ONE_WAIT):
        gpu.waits.clear()
        [text] = api.sample(model, "b1:", max_new_tokens=tokens, temperature=0, device="cuda")
        assert len(text) == tokens
        waits.append(gpu.waits.total())
    assert waits[1] - waits[0] <= 2
