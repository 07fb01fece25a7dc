"""Whole runs of an agent: a random model that often calls its tools."""

import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from kleash.api import InputError, RunError, audit, load_run, report, resume, sample, train
from kleash.config.algorithms import ALGORITHMS
from kleash.config.loading import load_settings
from kleash.models.compute import Compute
from kleash.models.source import find_model
from kleash.rewards.classifier import ModelScorer
from kleash.rewards.protocol import ScoringBatch
from kleash.rollout_workers.engine.pool_runner import PoolRunner
from kleash.trainer.online.settings import TrainSettings
from support.fake_cuda import fake_cuda
from support.models import plain_log_probs, save_bert, save_causal
from support.quick_tools import quick_tools
from support.responses import columns_of
from support.runs import changed, curves, plan_of, shard_of, trajectories, weights_hash
from support.scoring import serving


@pytest.fixture(scope="module", autouse=True)
def quick():
    with quick_tools():
        yield


@pytest.fixture(scope="module")
def finished(agent_task, tmp_path_factory):
    return train(agent_task, out=tmp_path_factory.mktemp("run"), iterations=4, judge="exact_match")


@pytest.fixture
def stand_ins(monkeypatch):
    with fake_cuda(monkeypatch):
        yield


def has_past(group):
    return group[0].past is not None


@pytest.mark.parametrize("way", ["cache", "small cache", "gpu"])
def test_later_turns_go_on_from_the_cache_and_have_the_log_probs_of_a_whole_pass(agent_task, monkeypatch, request, way):
    if way == "gpu":
        request.getfixturevalue("stand_ins")
    plan = plan_of(agent_task, {"rollout.kv_cache_tokens": 256 if way == "small cache" else None})
    worker, read, original = plan.worker.build(Compute()), [], PoolRunner._read
    monkeypatch.setattr(
        PoolRunner, "_read", lambda pool, groups: read.extend(map(has_past, groups)) or original(pool, groups)
    )
    episodes = worker.run(shard_of(plan, 32))
    worker.close()
    later_turns = sum(response.episode.turns - 1 for response in episodes)
    reused = sum(read)
    assert 0 < reused < later_turns if way == "small cache" else reused == later_turns > 5
    model = AutoModelForCausalLM.from_pretrained(agent_task["model"])
    for row in episodes.to_table().to_pylist():
        whole = plain_log_probs(model, row["prompt_ids"], row["completion_ids"]).detach().numpy() * row["action_mask"]
        assert row["logprobs"] == pytest.approx(whole, abs=1e-4)
        assert row["ref_logprobs"] == pytest.approx(whole, abs=1e-4)


def test_a_run_records_its_turns_calls_and_endings(finished):
    rows, line = trajectories(finished).slice(0, 16).to_pydict(), finished.metrics[0]
    assert line["rollout/turns"] == np.mean(rows["turns"]) > 1
    assert line["tools/roll/calls"] == np.mean(rows["calls/roll"]) > 0
    assert line["rollout/length"] == np.mean(list(map(sum, rows["action_mask"])))
    assert sum(share for tag, share in line.items() if tag.startswith("rollout/ended/")) == 1
    assert rows["reward"] == pytest.approx(np.add(rows["reward/environment"], rows["reward/likes_a"]))
    assert rows["accuracy"] == [float(reply.strip() == "a") for reply in rows["reply"]]
    assert line["ppo/logprob_gap"] < 1e-5 < line["time/tools"]
    assert not [name for name in rows if name.startswith("unstored")]
    assert "tool bump: c" in report(finished).read_text()
    assert b"assistant: " in curves(finished.path)["eval/samples"][0][1]


def test_a_resumed_run_has_the_same_weights_and_a_new_judge_scores_the_stored_episodes(agent_task, finished, tmp_path):
    run = train(agent_task, out=tmp_path, iterations=2)
    with pytest.raises(InputError, match="can't gain or lose its tools"):
        resume(run, tools=None)
    resume(run, iterations=4, judge=lambda completions: list(map(len, completions)))
    assert weights_hash(run) == weights_hash(finished)
    stored = trajectories(run, "evaluations").to_pydict()
    assert stored["judge"] == [len(json.loads(text)) for text in stored["messages"]]


def test_sample_plays_an_episode_with_the_runs_tools(finished):
    transcripts = sample(finished, "bcb", samples=64, temperature=3)
    assert any("\ntool roll: " in text for text in transcripts)
    assert all(text.startswith(("user: a\nassistant: ", "user: b\nassistant: ")) for text in transcripts)


def test_every_kind_of_scorer_gets_the_whole_conversation(agent_task, tmp_path):
    def counts(environments, prompts, completions):
        assert all(prompt[-1]["content"][-1] in "ab" for prompt in prompts)
        return [environment.count / 4 for environment in environments]

    def answer(body):
        grade = {"choices": [{"message": {"content": "Grade: 5"}}]}
        return 200, {"rewards": [0] * len(body["query"])} if "query" in body else grade

    with serving(answer) as (url, requests):
        rewards = [counts, {"url": url}, {"rubric": "Good?", "endpoint": url}, {"model": save_bert(tmp_path / "b")}]
        plan = plan_of(agent_task, {"reward": rewards})
        worker = plan.worker.build(Compute())
        episodes = worker.run(shard_of(plan, 16))
        worker.close()
    assert columns_of(episodes)["reward/counts"] == columns_of(episodes)["reward/environment"]
    assert any("<t>" in query for query in requests[0]["body"]["query"])
    graded = [json.loads(request["body"]["messages"][1]["content"])["response"] for request in requests[1:]]
    assert sorted(map(json.dumps, graded)) == sorted(columns_of(episodes)["messages"])
    assert np.isfinite(episodes.scores()["reward/b"]).all()


def test_an_environment_passed_in_python_needs_no_prompts_and_its_fault_leaves_a_checkpoint(tiny, tmp_path):
    broken = tmp_path / "broken"

    class Game:
        def reset(self, seed):
            return f"{seed % 100}:"

        def step(self, text):
            assert not Path(broken).exists()
            return " ", text.count("a"), False

    rollout = {"workers": 0, "batch_size": 8, "max_new_tokens": 3, "max_turns": 2, "threads": 1}
    settings = {"model": tiny, "environment": {"factory": Game, "mode": "dialogue"}, "rollout": rollout, "eval.size": 8}
    settings["learner"] = {"threads": 1}
    with pytest.raises(RunError, match="The environment failed in 3 tries"):
        train(**settings, out=tmp_path / "run", iterations=3, callbacks=[lambda _: broken.touch()])
    assert (tmp_path / "run" / "checkpoints" / "000001").exists()
    broken.unlink()
    with pytest.raises(InputError, match="must be passed again"):
        resume(tmp_path / "run")
    run = resume(tmp_path / "run", environment={"factory": Game})
    evaluations = trajectories(run, "evaluations").to_pydict()["opening"]
    assert evaluations[:8] == evaluations[8:]
    assert len(set(evaluations)) > 4
    assert load_run(run).summary["status"] == "finished"


def test_an_environment_holds_out_prompts_or_if_they_are_alike_rows(agent_task):
    for prompts, column in ((100, "prompt"), (1, "id")):
        rows = [{"id": n, "prompt": f"a{n % prompts}"} for n in range(400)]
        found = load_settings(TrainSettings, agent_task, {"prompts": rows, "eval.size": 64}).load_prompts()
        seen, held = ({rows[index][column] for index, _ in part.prompts} for part in (found.training, found.evaluation))
        assert held and not held & seen


def test_a_scorer_finds_an_environments_files_and_a_changed_environment_is_played_again(tiny, tmp_path):
    code = """
import os, tempfile
class Desk:
    def reset(self):
        self.folder = tempfile.mkdtemp()
    def step(self, text):
        return "", 0, True
    def close(self):
        os.rmdir(self.folder)
"""
    (file := tmp_path / "desk.py").write_text(code)
    environment = {"factory": f"{file}:Desk", "mode": "dialogue"}
    settings = {"model": tiny, "prompts": ["a"], "environment": environment, "rollout": {"workers": 0, "batch_size": 2}}
    plan = plan_of(settings, {"reward": lambda environments: [Path(env.folder).exists() for env in environments]})
    with closing(plan.worker.build(Compute())) as worker:
        assert worker.run(shard_of(plan, 2)).scores()["reward/lambda"].tolist() == [1, 1]
    settings = changed(settings, {"rollout": {"threads": 1, "max_new_tokens": 3}, "learner.threads": 1})
    run = train(settings, iterations=1, out=tmp_path / "run")
    file.write_text(code.replace('"", 0,', '"", 5,'))
    assert resume(run, iterations=2, prompts=["a"]).summary["start"]["reward"] == 5


def test_a_reward_model_whose_template_drops_calls_reads_the_transcript(agent_task, tmp_path):
    folder = save_causal(tmp_path, chat=True, loader=AutoModelForSequenceClassification, num_labels=1)
    scorer = ModelScorer(find_model(str(folder)), None, False, Compute())
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "a", "arguments": {}}}]}
    batch = ScoringBatch([[{"role": "user", "content": "a"}]], ["abc"], [], [], [])
    assert scorer.score(replace(batch, messages=[[call]])).values == scorer.score(batch).values


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        *({"algorithm": name} for name in ALGORITHMS),
        {"lora.rank": 8, "ppo.lr": 3e-2},
        {"ppo.critic": "shared", "rollout.top_k": 8, "ppo.overlong_tokens": 2},
        {"guard.action": "rollback", "judge": "exact_match", "rollout.max_staleness": 1},
    ],
    ids=str,
)
def test_every_algorithm_learns_to_call_the_tool_that_pays(agent_task, tmp_path, changes):
    sizes = {"iterations": 12, "rollout.batch_size": 64, "rollout.shard_size": 64, "eval.size": 16, "eval.every": 6}
    run = train(changed(agent_task, changes), **sizes, out=tmp_path, reward=[])
    assert run.metrics[-1]["tools/bump/calls"] > run.metrics[0]["tools/bump/calls"] + 0.3


def test_the_audit_takes_an_agent(agent_task, tmp_path):
    summary = audit(agent_task, out=tmp_path, audit={"prompts": 8, "samples": 4}, judge="exact_match").summary
    assert summary["best_of_n"][-1]["reward"] > summary["best_of_n"][0]["reward"]
