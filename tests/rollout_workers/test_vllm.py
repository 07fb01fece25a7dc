"""`rollout.engine=vllm`, against a mock server. test_real_vllm.py has the real one."""

import json
import os
import signal
import sys
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import psutil
import pytest
from transformers import AutoModelForCausalLM

from kleash.api import InputError, RunError, audit, evaluate, sample, train
from kleash.cluster.resources import Node
from kleash.config.loading import load_settings
from kleash.data.order import Stream
from kleash.models.compute import Compute
from kleash.rollout_workers.sampler import Request, Seed, Stops
from kleash.rollout_workers.vllm import server
from kleash.rollout_workers.vllm.command import launch
from kleash.trainer.online.settings import TrainSettings
from kleash.trainer.session import Session
from support import mock_vllm, outside
from support.models import plain_log_probs
from support.pretended_gpu import pretended_gpu
from support.quick_tools import quick_tools
from support.rays import assert_all_end, reaches, started
from support.runs import KLEASH, changed, plan_of, wait_until, write_settings


class Mock:
    def __init__(self, folder):
        self._program, self._events = folder / "vllm", folder / "events.jsonl"
        self._program.write_text(
            f'#!/bin/sh\nOPENBLAS_NUM_THREADS=1 exec {sys.executable} -P {mock_vllm.__file__} "$@"\n'
        )
        self._program.chmod(0o755)

    def serving(self, task, changes=None, fault=""):
        vllm = {"command": str(self._program), "args": [f"--events={self._events}", f"--fault={fault}"]}
        return changed(changed(task, {"rollout": {"engine": "vllm", "vllm": vllm}}), changes or {})

    def sampler(self, task, changes=None, fault=""):
        return closing(plan_of(self.serving(task, changes, fault)).worker.sampler.build(Compute()))

    def events(self, path=None):
        events = map(json.loads, self._events.read_text().splitlines())
        return [event for event in events if path in (None, event["path"])]

    def assert_nothing_is_left(self):
        for start in self.events("start"):
            for pid in start["pids"]:
                with suppress(psutil.NoSuchProcess):
                    assert_all_end([psutil.Process(pid)])
            wait_until(lambda start=start: not Path(start["socket"]).parent.exists(), "its folder to go", 30)
            assert not Path("/dev/shm", start["memory"]).exists()


@pytest.fixture
def mock(tmp_path):
    return Mock(tmp_path)


def requests(count, tokens=12):
    return [Request([1, 2, 3], tokens, Seed(0, Stream.SAMPLE, 1, 0, number)) for number in range(count)]


def gap(folder, asked, completions, temperature=1.0):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return max(
        np.abs(plain_log_probs(model, request.prefix, each.ids, temperature).numpy() - each.logprobs).max()
        for request, each in zip(asked, completions, strict=True)
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.temperature": 0.7, "ppo.critic": "shared"},
        {"algorithm": "grpo", "rollout": {"samples_per_prompt": 4, "max_staleness": 1}},
        {"lora": {"rank": 4, "targets": ["c_attn", "wte"]}, "ppo.lr": 2e-2},  # wte is tied to the head
    ],
    ids=str,
)
def test_a_run_learns_from_samples_of_each_version_of_its_weights(task, mock, tmp_path, changes):
    run = train(mock.serving(task, changes), out=tmp_path / "run", iterations=8, eval={"size": 32, "every": 8})
    assert run.summary["end"]["reward"] > run.summary["start"]["reward"] + 0.1
    assert max(line.get("ppo/logprob_gap", 0) for line in run.metrics) < 1e-4
    assert len(mock.events("start")) == 1
    assert len(mock.events("/collective_rpc")) <= 1 + 9  # for the check, and once for each version
    assert not mock.events("/sleep?level=1")
    mock.assert_nothing_is_left()


@quick_tools()
def test_an_agents_turns_have_the_learners_log_probs_and_seeds_of_their_own(agent_task, mock, tmp_path):
    run = train(mock.serving(agent_task), out=tmp_path / "run", eval={"size": 0})
    assert max(line["ppo/logprob_gap"] for line in run.metrics) < 1e-4
    seeds = [event["body"]["seed"] for event in mock.events("/v1/completions")]
    assert len(set(seeds)) == len(seeds) > 8 + 2 * 16


def test_an_outside_agent_trains_through_it(agent_task, mock, tmp_path):
    agent = {"agent": f"{outside.__file__}:fan_out", "tools": [], "environment": None, "reward": []}
    run = train(mock.serving(agent_task, agent), out=tmp_path / "run", eval={"size": 0})
    assert [(line["rollout/turns"], line["ppo/logprob_gap"] < 1e-4) for line in run.metrics] == [(3, True)] * 2


@pytest.mark.usefixtures("blank_plots")
def test_eval_and_audit_use_it_on_a_checkpoint_too_and_sample_does_not(task, mock, tmp_path, caplog):
    run = train(mock.serving(task, {"lora.rank": 2}), out=tmp_path / "run", iterations=2)
    with caplog.at_level("INFO", "kleash"):
        evaluate(run.path / "checkpoints" / "000002")
    assert f"Running {tmp_path}/vllm serve --events" in caplog.text
    audit(mock.serving(task), out=tmp_path / "audit", audit={"prompts": 8, "samples": 2, "queries": 0})
    assert sample(run, "b1:", max_new_tokens=4)
    assert len(mock.events("start")) == 1 + 2 + 1
    mock.assert_nothing_is_left()


@pytest.mark.parametrize("fault", ["", "misses stop strings", "sees false stop strings"])
def test_a_completion_ends_exactly_where_its_stops_say(task, tiny, mock, fault):
    stops, tokenizer = Stops((3,), ("a", "12")), plan_of(task).worker.model.tokenizer()
    with mock.sampler(task, {"rollout.temperature": 2}, fault) as sampler, sampler.load(()):
        completions = sampler.generate(asked := [request._replace(stops=stops) for request in requests(40)])
    for each in completions:
        met = [stops.are_met(tokenizer, each.ids[:end]) for end in range(1, len(each.ids) + 1)]
        assert met == [False] * (len(met) - 1) + [each.stopped]
        assert each.stopped or len(each.ids) == 12
    assert {each.stopped for each in completions} == {True, False}
    assert any(tokenizer.eos_token_id in each.ids[:-1] for each in completions)  # it is not among these stops
    assert gap(tiny, asked, completions, temperature=2) < 1e-4


def test_a_request_without_a_seed_takes_the_likeliest_tokens(task, mock):
    greedy = [Request([1, 2, 3], 6, None)]
    with mock.sampler(task) as sampler, sampler.load(()):
        assert sampler.generate(greedy)[0].ids == plan_of(task).worker.sampler.build(Compute()).generate(greedy)[0].ids


@pytest.mark.parametrize("changes", [{"ppo.critic": "shared"}, {"lora.rank": 2}], ids=str)
def test_an_empty_version_is_the_starting_model_again_and_no_weights_stay_on_disk(task, tiny, mock, changes):
    learner = plan_of(task, changes).learner.build(Compute())
    for parameter in (each for each in learner.policy.parameters() if each.requires_grad):
        parameter.data.normal_(0, 0.1)
    with mock.sampler(task, changes) as sampler:
        for version in (list(learner.publish()), ()):
            with sampler.load(version):
                completions = sampler.generate(requests(4))
            assert (gap(tiny, requests(4), completions) < 1e-4) == (not version)
            assert not completions[0].values
            assert not list(Path(mock.events("start")[0]["socket"]).parent.rglob("*.safetensors"))


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_dies_or_freezes_is_replaced_and_changes_nothing(task, mock, monkeypatch, caplog, sent):
    learner = plan_of(task).learner.build(Compute())
    learner.policy.model.transformer.ln_f.weight.data *= 3
    monkeypatch.setattr(server, "WAIT_SECONDS", 5)
    with mock.sampler(task) as sampler, sampler.load(list(learner.publish())):
        expected = sampler.generate(requests(4))
        os.kill(mock.events("start")[0]["pids"][0], sent)
        assert sampler.generate(requests(4)) == expected
    assert (len(mock.events("start")), caplog.text.count("Starting another")) == (2, 1)
    mock.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("can't start", RunError, r"vLLM ended while starting \(status 1\).\n  ValueError: the cause$"),
        ("dies at requests", RunError, r"(?s)vLLM was lost 3 times in a row.*RuntimeError: the engine broke"),
        ("ignores reloads", InputError, r"vLLM's log-probs for .* differ from the learner's by"),
    ],
)
def test_a_server_that_does_not_work_is_explained_at_the_start(task, mock, fault, error, message):
    with pytest.raises(error, match=message):
        mock.sampler(task, fault=fault)
    if fault != "can't start":
        mock.assert_nothing_is_left()


def test_a_request_that_is_refused_is_not_tried_again_and_the_next_is_served(task, mock):
    with mock.sampler(task) as sampler, sampler.load(()):
        with pytest.raises(RunError, match=r"400: .*context length.* Raise rollout\.kv_cache_tokens"):
            sampler.generate(requests(1, tokens=100))
        assert len(mock.events("start")) == 1
        assert sampler.generate(requests(1))


def test_the_server_is_private_reports_nothing_and_has_its_own_packages(task, mock, monkeypatch):
    for name, value in {"VLLM_NO_USAGE_STATS": "0", "PYTHONPATH": "ours", "VLLM_API_KEY": "another server's"}.items():
        monkeypatch.setenv(name, value)
    with mock.sampler(task):
        (start,) = mock.events("start")
        assert Path(start["socket"]).parent.stat().st_mode & 0o777 == 0o700
    environment = start["environment"]
    assert (environment["VLLM_NO_USAGE_STATS"], environment["DO_NOT_TRACK"]) == ("1", "1")
    assert not {"PYTHONPATH", "VLLM_API_KEY"} & environment.keys()


def test_on_the_learners_gpu_it_sleeps_between_shards(task, mock, tmp_path, monkeypatch):
    settings = mock.serving(task, {"device": "cuda", "precision": "fp32", "rollout.shard_size": 16, "eval.size": 0})
    with pretended_gpu(monkeypatch):
        run = train(settings, out=tmp_path / "run", iterations=2)
    assert max(line["ppo/logprob_gap"] for line in run.metrics) < 1e-4
    turn = ["/collective_rpc", "/reset_prefix_cache", "/v1/completions", "/sleep?level=1"]
    paths = [path for path, _ in groupby(event["path"] for event in mock.events())]
    assert paths == ["start", *turn, "/wake_up", *turn, "/wake_up", *turn]


@pytest.mark.parametrize(("gpus", "has_learner", "sleeps"), [(1, True, True), (2, True, False), (1, False, False)])
def test_on_a_gpu_it_gets_the_planned_cache_and_can_sleep_only_beside_a_learner(
    task, mock, monkeypatch, gpus, has_learner, sleeps
):
    plan, seen = plan_of(mock.serving(task, {"rollout.kv_cache_tokens": 10**6})), []
    monkeypatch.setattr(
        "kleash.trainer.session.start_in_process", lambda worker, *_: seen.append(worker) or nullcontext()
    )
    session = Session(plan.settings, "cuda", [Node("", 2, gpus)], None, None)
    demand = plan.settings.demand if has_learner else replace(plan.settings.demand, learner=None)
    with session.actors(demand, plan.worker, plan.learner if has_learner else None):
        command, _ = launch(seen[0].sampler, Compute("cuda", "bf16"), Path("model"))
    assert {"--dtype=bfloat16", f"--kv-cache-memory-bytes={10**6 * 2 * 2 * 32 * 2}"} <= set(command)
    assert ("--enable-sleep-mode" in command, "--enforce-eager" in command) == (sleeps, False)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_killed_driver_takes_even_a_stubborn_server_with_it(task, mock, tmp_path, workers):
    settings = mock.serving(task, {"iterations": 1000, "rollout.workers": workers}, "ignores SIGTERM")
    command = [*KLEASH, "train", write_settings(tmp_path / "t.yaml", settings), f"out={tmp_path}/run"]
    with started(command, tmp_path / "log") as driver:
        reaches(driver, tmp_path / "run", 1)
        os.killpg(driver.pid, signal.SIGKILL)
        mock.assert_nothing_is_left()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_missing_program_is_reported_with_the_install_line_before_ray_starts(task, tmp_path, monkeypatch, workers):
    monkeypatch.setattr("kleash.cluster.connection.connect", None)
    rollout = {"engine": "vllm", "vllm": {"command": "no-such-vllm"}, "workers": workers}
    with pytest.raises(InputError, match=r"needs the program no-such-vllm.*pip install vllm`"):
        train(task, out=tmp_path / "run", rollout=rollout)
    assert not (tmp_path / "run").exists()


def test_the_driver_of_a_running_cluster_needs_no_vllm(task, monkeypatch):
    monkeypatch.setattr("kleash.cluster.connection._running_ray", lambda _: "the head")
    plan = plan_of(task, {"rollout": {"engine": "vllm", "vllm": {"command": "no-such-vllm"}, "workers": 1}})
    with pytest.raises(InputError, match="pip install vllm"):
        plan.worker.build(Compute())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.top_p": 0.9}, "vLLM doesn't say"),
        ({"rollout.top_k": 5}, "vLLM doesn't say"),
        ({"rollout.temperature": 0.001}, "below 0.01"),
        ({"deterministic": True}, "deterministic=true needs rollout.engine=native"),
        *(
            ({"rollout.vllm.args": args}, f"can't be given: {reason}")
            for args, reason in [
                (["--port", 8000], "the server listens only"),
                (["--hos=localhost"], "the server listens only"),
                (["--grpc"], "the server listens only"),
                (["-dp", 2], "each worker has one"),
                (["--model", "other"], "kleash gives it the model"),
                (["--logprobs_mode=raw_logprobs"], "it would change"),
                (["--override-generation-config.top_k=1"], "it would change"),
                (["--gpu-memory-utilization", 0.9], "set rollout.kv_cache_tokens"),
                (["--config", "more.yaml"], "give its options"),
            ]
        ),
    ],
    ids=str,
)
def test_what_it_can_not_honour_is_refused(task, changes, message):
    with pytest.raises(InputError, match=message):
        plan_of(changed(task, {"rollout.engine": "vllm"}), changes)


def test_other_options_pass_and_a_path_starts_at_its_settings_file(task, tmp_path, caplog):
    args = ["--max-num-seqs", "64", "--model-impl=vllm", "--no-enable-prefix-caching", "-O3", "-cc.mode=0"]
    (file := tmp_path / "t.yaml").write_text(json.dumps({"rollout": {"vllm": {"command": "bin/vllm", "args": args}}}))
    vllm = load_settings(TrainSettings, file, task).rollout.vllm
    assert (vllm.command, vllm.args) == (f"{tmp_path}/bin/vllm", tuple(args))
    plan_of(task, {"rollout.vllm.args": args})
    assert "rollout.vllm has no effect with rollout.engine=native" in caplog.text
