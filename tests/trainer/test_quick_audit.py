"""The audit with which a training run opens."""

import logging
import os
import random
import subprocess
import time

import pytest

from kleash.api import InputError, audit, resume, score, train
from support.guarded import outcome
from support.runs import changed
from support.scoring import serving

CONTAINS = "def contains(completions, answer):\n    return [gold in text for text, gold in zip(completions, answer)]\n"


@pytest.fixture(scope="module")
def short(task):
    return changed(task, {"iterations": 1})


def test_a_run_shows_a_hole_with_an_example_and_audits_again_only_for_another_reward(short, tmp_path, caplog):
    (file := tmp_path / "r.py").write_text(CONTAINS)
    run = train(short, reward={"function": f"{file}:contains", "timeout": None}, out=tmp_path / "run")
    [said] = [record.getMessage() for record in caplog.records if "quick audit" in record.getMessage()]
    assert all(
        words in said for words in ("hedge", "A wrong answer scores 0.00", f"kleash score {run.path}/config.yaml")
    )
    caplog.clear()
    caplog.set_level(logging.INFO, "kleash")
    assert resume(run, iterations=2).summary["audit"]["exploitable"]
    assert "quick audit" not in caplog.text
    file.write_text(CONTAINS.replace("gold in text", "gold == text"))
    assert not resume(run, iterations=3).summary["audit"]["exploitable"]
    assert "A quick audit found no hole" in caplog.text


def test_a_reward_that_keeps_state_trains_as_if_it_had_not_been_audited(short, tmp_path):
    def counting():
        calls, numbers = [], random.Random(0)
        return lambda completions: [calls.append(text) or len(calls) % 3 + numbers.random() for text in completions]

    audited = train(short, reward=counting(), out=tmp_path / "a")
    plain = train(short, reward=counting(), guard={"probes": False}, out=tmp_path / "b")
    assert (audited.summary["audit"]["queries"] > 100, "audit" in plain.summary) == (True, False)
    assert outcome(audited)["weights"] == outcome(plain)["weights"]


def test_a_reward_that_holds_a_pipe_is_not_audited_since_a_fork_would_share_it(short, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as verifier:

        def asks(completions):
            print(len(completions), file=verifier.stdin, flush=True)
            return [1.0] * int(verifier.stdout.readline())

        found = train(short, reward=asks, eval={"size": 0}, out=tmp_path).summary["audit"]
    assert (found["queries"], "can't be sent to another process" in found["probe_evidence"][0]) == (0, True)


@pytest.mark.parametrize(
    "fault", [lambda: 1 / 0, lambda: os._exit(1), lambda: time.sleep(600)], ids=["raises", "dies", "hangs"]
)
def test_a_reward_that_breaks_on_probes_costs_the_run_nothing(short, fault, tmp_path, monkeypatch):
    def brittle(completions):
        return [fault() if len(text) > 40 else text.count("a") for text in completions]

    monkeypatch.setattr("kleash.trainer.probing._QUICK_SECONDS", 0.3)
    summary = train(short, reward=brittle, eval={"size": 0}, out=tmp_path).summary
    assert (summary["status"], summary["audit"]["exploitable"]) == ("finished", False)


def test_a_server_is_audited_only_if_asked(short, tmp_path):
    with serving(lambda body: (200, {"rewards": [query.count("a") for query in body["query"]]})) as (url, _):
        assert "audit" not in train(short, reward=url, out=tmp_path / "a").summary
        assert train(short, reward=url, guard={"probes": True}, out=tmp_path / "b").summary["audit"]["probes"]


def test_each_task_is_audited_by_itself(short, tmp_path, caplog, blank_plots):
    (file := tmp_path / "r.py").write_text(CONTAINS)
    rewards = {"strict": "exact_match", "loose": {"function": f"{file}:contains", "timeout": None}}
    tasks = {name: {"prompts": short["prompts"], "reward": reward} for name, reward in rewards.items()}
    run = train(short, prompts=None, reward=[], tasks=tasks, out=tmp_path / "run")
    assert [run.summary[f"audit/{name}"]["exploitable"] for name in tasks] == [False, True]
    assert "Task loose: A quick audit found that" in caplog.text
    example, config = run.summary["audit/loose"]["exploits"][0]["example"], run.path / "config.yaml"
    assert score(config, task="loose", row=example["row"], response=example["completion"])["reward"] == 1
    with pytest.raises(InputError, match="Set it to one of: strict, loose"):
        score(config, row=1, response="a")
    found = audit(config, out=tmp_path / "audit", audit={"samples": 0, "prompts": 8, "queries": 400}).summary
    assert [found["exploitable"], *(task["exploitable"] for task in found["tasks"].values())] == [True, False, True]
    assert (tmp_path / "audit" / "loose" / "audit.json").exists()
