"""`rollout.engine=vllm` with a real vLLM that runs on a CPU: the one in KLEASH_TEST_VLLM, or on the PATH."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from kleash.api import train
from kleash.data.order import Stream
from kleash.models.compute import Compute
from kleash.rollout_workers.sampler import Request, Seed, Stops
from support.agents import make_agent_task
from support.models import random_sequences, save_causal
from support.quick_tools import quick_tools
from support.rays import assert_all_end, descendants, reaches, started
from support.runs import KLEASH, changed, make_task, plan_of, write_settings

PROGRAM = os.environ.get("KLEASH_TEST_VLLM") or shutil.which("vllm")
VLLM = {"rollout": {"engine": "vllm", "vllm": {"command": PROGRAM}, "shard_size": 16}}
WIDE = {"hidden_size": 64, "head_dim": 32}  # vLLM has no kernels for narrower heads

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROGRAM, reason="set KLEASH_TEST_VLLM to a vllm program")]


@pytest.fixture
def task(tmp_path):
    model = save_causal(tmp_path / "model", "llama", tie_word_embeddings=True, **WIDE)
    return changed(make_task(model, tmp_path), VLLM)


def server_under(pid):
    return next(process for process in descendants(pid) if "--uds" in process.cmdline())


def worst_gap(run):
    gaps = [line["ppo/logprob_gap"] for line in run.metrics]
    print(f"reward {run.summary['start']['reward']:.3f} to {run.summary['end']['reward']:.3f}, gap {max(gaps):.2g}")
    return max(gaps)


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout": {"temperature": 0.7, "stop": ["12"]}},
        {"algorithm": "grpo", "rollout.samples_per_prompt": 4, "lora.rank": 4, "ppo.lr": 1e-2},
    ],
    ids=["ppo", "grpo-lora"],
)
def test_a_small_model_learns_with_the_learners_log_probs(task, tmp_path, changes):
    run = train(changed(task, changes), out=tmp_path / "run", iterations=20, eval={"size": 32, "every": 20})
    assert worst_gap(run) < 1e-3
    assert run.summary["end"]["reward"] > run.summary["start"]["reward"] + 0.3


def test_more_prompt_tokens_than_one_of_its_steps_holds_are_served(task, caplog):
    prompts = random_sequences(0, [53] * 200)
    requests = [Request(prompt, 2, Seed(0, Stream.SAMPLE, 0, row, 0)) for row, prompt in enumerate(prompts)]
    with closing(plan_of(task).worker.sampler.build(Compute())) as sampler, sampler.load(()):
        assert {len(completion.ids) for completion in sampler.generate(requests)} == {2}
    assert "Starting another" not in caplog.text


@quick_tools()
def test_an_agent_has_the_learners_log_probs_also_after_its_server_is_killed(tmp_path, caplog):
    def kill(metrics):
        if metrics["iteration"] == 2:
            server_under(os.getpid()).children()[-1].kill()  # its engine

    settings = changed(make_agent_task(tmp_path, n_embd=128), VLLM)
    assert worst_gap(train(settings, out=tmp_path / "run", iterations=4, callbacks=[kill])) < 1e-3
    assert caplog.text.count("Starting another") == 1


def test_a_chat_model_stops_and_decodes_greedily_as_with_the_native_engine(task):
    plan = plan_of(task, {"model": "HuggingFaceTB/SmolLM2-135M-Instruct"})
    tokenizer = plan.worker.model.tokenizer()
    chat = [{"role": "user", "content": "Name three colours, and say why you like them."}]
    prefix = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    strings = [(), (",",), ("lo",), ("e c", "\n", "é", "zz", "qq"), ("<|im_end|>",)]
    requests = [Request(prefix, 24, None, Stops((), each)) for each in strings]
    requests += [Request([*prefix, *tokenizer.encode("Red, blue, green.")], 24, None, Stops((tokenizer.eos_token_id,)))]
    native = plan_of(task, {"model": plan.settings.model, "rollout.engine": "native"}).worker.sampler.build(Compute())
    with closing(plan.worker.sampler.build(Compute())) as sampler:
        sampler._sleeps = True  # on a CPU that frees nothing, but the server must still wake
        for _ in range(2):
            with sampler.load(()):
                found = sampler.generate(requests)
        with sampler.load(()):
            drawn = sampler.generate([Request(prefix, 8, Seed(0, Stream.SAMPLE, 1, 0, n % 4)) for n in range(8)])
    for ours, expected in zip(found, native.generate(requests), strict=True):
        assert (ours.ids, ours.stopped) == (expected.ids, expected.stopped)
        assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert [each.ids for each in drawn[:4]] == [each.ids for each in drawn[4:]] != [drawn[0].ids] * 4


@pytest.mark.parametrize("workers", [0, 1])
def test_it_stays_on_loopback_and_nothing_outlives_a_killed_driver(task, tmp_path, workers):
    file = write_settings(tmp_path / "t.yaml", task, {"iterations": 10000, "rollout.workers": workers})
    with started([*KLEASH, "train", file, f"out={tmp_path}/run"], tmp_path / "log") as driver:
        reaches(driver, tmp_path / "run", 2)
        family, server = descendants(driver.pid), server_under(driver.pid)
        folder = Path(server.cmdline()[-1]).parent
        keepers = [each for each in psutil.process_iter(["cmdline"]) if str(folder) in (each.info["cmdline"] or ())]
        links = [link for process in (server, *server.children(recursive=True)) for link in process.net_connections()]
        assert {end.ip for link in links for end in (link.laddr, link.raddr) if end} <= {"127.0.0.1"}
        assert not server.net_connections()  # the engine's own, on loopback, are those of torch.distributed
        engine = server.children(recursive=True)
        shared = {Path(part.path) for each in engine for part in each.memory_maps() if "/dev/shm/psm_" in part.path}
        driver.kill()
        driver.wait()
        assert_all_end(family + keepers)
    assert shared
    assert not any(path.exists() for path in (folder, *shared))
