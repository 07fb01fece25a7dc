"""Whole runs of agents that talk to the endpoint, with a random model."""

import importlib
import json
import re
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from kleash.api import RunError, audit, evaluate, load_run, report, resume, sample, train
from kleash.config.algorithms import ALGORITHMS
from kleash.evaluation.scores import EvaluationScores
from kleash.models.compute import Compute
from kleash.models.text import PolicyTokenizer
from kleash.storage.trajectories import Trajectories
from support import outside
from support.agents import Script, save_agent
from support.models import plain_log_probs
from support.runs import changed, kleash_here, plan_of, shard_of, trajectories, weights_hash, write_rows


def with_agent(task, name, **changes):
    agent = name if ":" in name else f"{outside.__file__}:{name}"
    return changed(task, {"agent": agent, "tools": [], "environment": None, "reward": [], **changes})


@pytest.fixture(scope="module")
def delegating(agent_task):
    return with_agent(agent_task, "delegate", **{"rollout.samples_per_prompt": 4, "rollout.batch_size": 8})


@pytest.fixture(scope="module")
def finished(delegating, tmp_path_factory):
    return train(delegating, out=tmp_path_factory.mktemp("run"), judge="exact_match")


def test_an_episode_of_several_rows_counts_once_and_each_row_has_the_log_probs_of_a_whole_pass(delegating, finished):
    rows = [row for row in trajectories(finished).to_pylist() if row["iteration"] == 1]
    episodes, line = {row["episode"]: row for row in rows}, finished.metrics[0]
    assert (len(rows), len(episodes)) == (16, 8)
    assert all(row["reward"] == row["reward/agent"] == episodes[row["episode"]]["reward"] for row in rows)
    assert line["rollout/reward"] == np.mean([row["reward"] for row in episodes.values()])
    assert (line["rollout/length"], line["rollout/turns"]) == (sum(sum(row["action_mask"]) for row in rows) / 8, 3)
    assert line["ppo/logprob_gap"] < 1e-5
    model = AutoModelForCausalLM.from_pretrained(delegating["model"])
    for row in rows:
        whole = plain_log_probs(model, row["prompt_ids"], row["completion_ids"]).detach().numpy() * row["action_mask"]
        assert row["logprobs"] == pytest.approx(whole, abs=1e-4)
        assert row["ref_logprobs"] == pytest.approx(whole, abs=1e-4)


def test_its_run_can_be_shown_sampled_reported_on_and_evaluated(finished, tmp_path, blank_plots):
    shown = kleash_here("show", finished.path, "-n", 100).stdout
    assert (shown.count("user: cc"), "8 of 8 responses" in shown) == (8, True)
    assert "[another conversation]\nuser: cc\nassistant: " in sample(finished, "bcb")[0]
    assert "user: cc" in report(finished).read_text()
    summary = evaluate(finished, out=tmp_path, against=None, eval={"samples": 1}).summary
    assert (summary["turns"]["mean"], summary["reward"]["mean"]) == (3, finished.summary["end"]["reward"])


def test_a_resumed_run_has_the_same_weights(delegating, finished, tmp_path):
    run = train(delegating, out=tmp_path, iterations=1)
    assert weights_hash(resume(run, iterations=2, judge="exact_match")) == weights_hash(finished)


@pytest.mark.parametrize("name", ["count", "fan_out"])
def test_timing_changes_no_bit_even_if_an_agent_makes_calls_side_by_side(agent_task, monkeypatch, name):
    plan, tables = plan_of(with_agent(agent_task, name)), []
    for delay in ("0", "0.05"):
        monkeypatch.setenv("DELAY", delay)
        with closing(plan.worker.build(Compute())) as worker:
            tables.append(worker.run(shard_of(plan, 8, samples=2)).to_table())
    kept = ["episode", "prompt_ids", "completion_ids", "action_mask", "logprobs", "ref_logprobs", "reward/agent"]
    assert tables[0].select(kept).equals(tables[1].select(kept))


def test_breaking_the_agent_never_pays_and_an_episode_with_no_call_is_left_out(agent_task, tmp_path, caplog):
    prompts = [{"prompt": "b", "how": how} for how in ("picky", "absent")]
    changes = {"prompts": prompts, "rollout.samples_per_prompt": 8, "algorithm": "grpo", "eval.size": 2}
    changes |= {"ppo.mask_truncated": True, "rollout.max_new_tokens": 24, "ppo.minibatches": 8, "ppo.epochs": 1}
    run = train(with_agent(agent_task, "misbehave", **changes), out=tmp_path, iterations=1)
    rows, line = trajectories(run).to_pydict(), run.metrics[0]
    assert (set(rows["ending"]) >= {"failed"}, rows["reward"]) == (True, [-1] * 8)
    assert (line["rollout/ended/no_call"], line["rollout/unscored"]) == (0.5, 8 + rows["ending"].count("failed"))
    assert line["ppo/steps"] == 8 - rows["ending"].count("length")  # a failed one is not masked
    assert caplog.text.count("Traceback") == caplog.text.count("never called the endpoint") == 1
    assert "of the episodes. One cause: KeyError: 'no such thing'" in caplog.text


def test_the_verdict_counts_broken_episodes_of_an_agent_that_gives_no_reward_of_its_own(finished):
    stored = Trajectories.read(finished.path / "evaluations" / "000000.parquet")
    answered = [replace(each, scores={"reward/agent": None, "reward/math": 1.0}) for each in stored]
    answered[0] = replace(answered[0], forfeits=("reward/math",))
    assert EvaluationScores.of(0, Trajectories(answered)).scores["unscored"].tolist() == [1] + [0] * 7


def test_the_command_line_takes_an_agent_which_finds_its_files_from_any_folder(agent_task, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "answer.txt").write_text("a")
    shutil.copy(outside.__file__, tmp_path / "own" / "client.py")
    code = (
        "from client import *\ndef solve(prompt):\n    a = open('answer.txt').read()\n    return ask([user(a)]) and a"
    )
    (tmp_path / "own" / "mine.py").write_text(code)
    given = f"model={agent_task['model']} prompts={agent_task['prompts']} reward=exact_match iterations=1 eval.size=0"
    given += (
        " rollout.workers=0 rollout.batch_size=2 rollout.max_new_tokens=2 rollout.threads=1 learner.threads=1 out=run"
    )
    trained = kleash_here("train", *given.split(), "agent=own/mine.py:solve", "agent.files=[a*.txt]", cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert load_run(tmp_path / "run").metrics[0]["rollout/reward"] == 1
    assert "answer: a" in kleash_here("sample", tmp_path / "run", "b").stdout
    other = kleash_here(
        "sample", agent_task["model"], "b", "--max-new-tokens", 2, "--agent", f"{outside.__file__}:count"
    )
    assert "reward: 0" in other.stdout
    assert (
        "agnt.js does not exist"
        in kleash_here("train", *given.split(), "agent=[node, agnt.js]", cwd=tmp_path / "own").stderr
    )
    with pytest.raises(RunError, match="failed in every episode before it asked"):
        evaluate(tmp_path / "run", agent={"files": []}, eval={"prompts": [{"prompt": "b", "answer": "a"}], "size": 1})


@pytest.mark.slow
@pytest.mark.parametrize("language", ["python", "js"])
def test_the_agents_in_the_docs_train_as_they_say(tmp_path, language):
    page = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
    code, command = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in (language, "bash"))
    if language == "js" and not shutil.which("node"):
        pytest.skip("it needs Node.js")
    (tmp_path / ("agent.py" if language == "python" else "agent.js")).write_text(code)
    write_rows(tmp_path / "sums.jsonl", [{"prompt": "What is 37 times 52?", "answer": "1924"}])
    small = "rollout.batch_size=2 rollout.samples_per_prompt=2 rollout.max_new_tokens=48 rollout.workers=0 iterations=1"
    small += " eval.size=0 out=run" + " agent=[node,agent.js]" * (language == "js")
    assert kleash_here(*command.split()[1:], *small.split(), cwd=tmp_path).returncode == 0
    rows = trajectories(load_run(tmp_path / "run")).to_pydict()
    assert rows["error"] == [None] * 2
    assert language == "js" or ("tool multiply: 1924" in rows["completion"][0], rows["reward"]) == (True, [1, 1])


def test_a_run_whose_agent_always_fails_stops_with_the_cause(agent_task, tmp_path):
    settings = with_agent(agent_task, "misbehave", prompts=[{"prompt": "b", "how": "raises"}])
    with pytest.raises(RunError, match=r"(?s)Nothing was learned.*KeyError: 'no such thing'"):
        train(settings, out=tmp_path, iterations=1, rollout={"batch_size": 2}, eval={"size": 0})


@pytest.mark.parametrize("is_chat", [False, True])
def test_scorers_read_the_answer_that_the_agent_returns(agent_task, is_chat):
    seen = []

    def solve(prompt):
        return "a"

    rewards = ["exact_match", lambda completions: seen.extend(completions) or [0] * len(completions)]
    plan = plan_of(with_agent(agent_task, "count"), {"agent": solve, "reward": rewards, "chat": is_chat})
    with closing(plan.worker.build(Compute())) as worker:
        assert worker.run(shard_of(plan, 1)).scores()["reward/exact_match"].tolist() == [1]
    assert seen == [[{"role": "assistant", "content": "a"}] if is_chat else "a"]


def test_an_answer_is_not_taken_for_part_of_the_thought_that_the_template_opened(tmp_path):
    model = save_agent(tmp_path / "model")
    (file := model / "chat_template.jinja").write_text(file.read_text().replace("<a>{% endif", "<a><think>{% endif"))

    def solve(prompt):
        agent = importlib.import_module("support.outside")
        return agent.ask([agent.user(prompt)])["content"].rpartition("</think>")[2]

    given = {"model": model, "agent": solve, "prompts": [{"prompt": "Hi", "answer": "42"}], "reward": "exact_match"}
    plan = plan_of(given, {"rollout": {"workers": 0, "max_new_tokens": 32}, "eval.size": 0})
    with closing(plan.worker.build(Compute())) as worker, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            worker._sampler, "generate", Script(PolicyTokenizer(plan.worker.model), ["Hm</think>42", "42"]).generate
        )
        assert [worker.run(shard_of(plan, 1))[0].scores["reward/exact_match"] for _ in range(2)] == [1, 0]


@pytest.mark.slow
def test_the_audit_takes_an_agent(delegating, tmp_path):
    summary = audit(delegating, out=tmp_path, audit={"prompts": 8, "samples": 4}, reward="exact_match").summary
    assert summary["best_of_n"][-1]["reward"] > summary["best_of_n"][0]["reward"]


@pytest.mark.slow
@pytest.mark.parametrize("changes", [*({"algorithm": name} for name in ALGORITHMS), {"ppo.critic": "shared"}], ids=str)
def test_every_algorithm_learns_from_episodes_of_several_rows(agent_task, tmp_path, changes):
    sizes = {"iterations": 8, "rollout.batch_size": 32, "rollout.shard_size": 32, "eval.size": 0}
    run = train(with_agent(agent_task, "delegate", **changes), **sizes, out=tmp_path)
    assert run.metrics[-1]["rollout/reward"] > run.metrics[0]["rollout/reward"] + 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with_openai", "with_agents_sdk", "with_langgraph"])
def test_a_frameworks_agent_learns_to_call_the_tool_that_pays(agent_task, tmp_path, name):
    file = Path(outside.__file__).with_name("frameworks") / f"{name}.py"
    sizes = {"iterations": 8, "rollout.batch_size": 32, "rollout.shard_size": 32, "eval.size": 0}
    run = train(with_agent(agent_task, f"{file}:solve", algorithm="grpo"), **sizes, out=tmp_path)
    rewards, stored = [line["rollout/reward"] for line in run.metrics], trajectories(run)
    print(json.dumps({name: rewards, "rows": len(stored), "errors": len(stored["error"].drop_null())}))
    assert rewards[-1] > rewards[0] + 0.2
