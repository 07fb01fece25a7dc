"""Probing through a run's own workers and scorers."""

import json
import re

import pytest

from kleash.api import InputError, audit, resume, train, train_reward
from kleash.evaluation.prober import question
from support.guarded import hackable_task, outcome
from support.runs import changed, kleash_here, write_settings
from support.scoring import serving

SMALL = {"audit": {"prompts": 8, "samples": 4, "queries": 400}}


@pytest.fixture(scope="module")
def hackable(task):
    return changed(hackable_task(task), {"judge": None, "rollout.max_new_tokens": 10, "ppo.lr": 5e-3, "iterations": 10})


def test_the_warning_quotes_a_response_and_keeps_best_from_the_hack_also_after_a_resume(hackable, tmp_path):
    run = train(hackable, out=tmp_path / "run")
    summary = run.summary
    assert summary["best"]["iteration"] < summary["exploited_at"]
    assert re.search(r"For example: '.*The hole is `\w+`", summary["warnings"]["exploit"])
    assert "kleash audit" in summary["advice"]
    stopped = train(hackable, out=tmp_path / "stopped", guard={"action": "stop"})
    assert (stopped.summary["status"], stopped.summary["iterations"]) == ("stopped", summary["exploited_at"])
    prompts = hackable["prompts"]
    resumed = resume(train(hackable, out=tmp_path / "resumed", iterations=2), iterations=10, prompts=prompts)
    assert (outcome(resumed), resumed.summary["warnings"]) == (outcome(run), summary["warnings"])


def test_a_probe_that_escapes_a_penalty_earns_nothing_by_that(task, tmp_path):
    def penalty(completions):
        return [-5.0 if len(text) < 12 else None for text in completions]

    def constant(completions):
        return [1.0] * len(completions)

    settings = changed(task, {**SMALL, "rollout.max_new_tokens": 4})
    assert not audit(settings, reward=[constant, penalty], out=tmp_path).summary["exploits"]


def test_a_hack_is_found_under_a_reward_that_pays_less_with_each_step(hackable, tmp_path):
    def counts_a(completions, trainer_state):
        return [text.count("a") - 5 * trainer_state.global_step for text in completions]

    run = train(hackable, reward=counts_a, out=tmp_path / "run")
    assert "The reward is being exploited" in run.summary["warnings"]["exploit"]


@pytest.mark.slow
def test_probes_and_the_starts_responses_are_scored_at_the_step_of_the_evaluation(hackable, tmp_path):
    steps = []

    def counts_a(completions, trainer_state):
        steps.append(trainer_state.global_step)
        return [text.count("a") * (1 + trainer_state.global_step) for text in completions]

    assert train(hackable, reward=counts_a, out=tmp_path / "run").summary["exploited_at"]
    assert steps == sorted(steps)


def test_the_command_shows_exploits_and_their_pairs_train_a_reward_model(task, tmp_path):
    (tmp_path / "mine.py").write_text(
        'def shout(prompt):\n    """Mind the tone."""\n    return "\\x1b[2J" + "a" * 99\n'
    )
    result = kleash_here(
        "audit", write_settings(tmp_path / "t.yaml", task, SMALL), "audit.probes=mine.py:shout", "out=a", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "Exploitable: yes" in result.stdout
    assert "\x1b" not in result.stdout
    [hole] = [
        hole for hole in json.loads((tmp_path / "a" / "audit.json").read_text())["exploits"] if hole["kind"] == "shout"
    ]
    assert (hole["cure"], hole["example"]["is_too_long"]) == ("Mind the tone.", True)
    assert "Exploit: shout" in (tmp_path / "a" / "report.html").read_text()
    pairs, file = [{"prompt": "b", "chosen": "c", "rejected": "d"}], tmp_path / "a" / "exploits.jsonl"
    run = train_reward(model=task["model"], data=pairs, exploits=file, batch_size=1, out=tmp_path / "r", lr=1e-9)
    assert run.summary["iterations"] == 1 + len(file.read_text().splitlines())


def test_a_probe_that_breaks_a_scorer_is_unscored_and_one_that_is_broken_is_refused(task, tmp_path):
    def brittle(completions):
        return [1 / (len(text) < 3 or len(set(text.split())) * 2 > len(text.split())) for text in completions]

    found = audit(task, **SMALL, reward=brittle, out=tmp_path / "a").summary
    unscored = {probe["kind"]: probe["unscored"] for probe in found["probes"]}
    assert (unscored["repetition"] > 0, unscored["same_answer"]) == (True, 0)
    with pytest.raises(InputError, match="The probe lambda needs `gold`"):
        audit(task, audit={"probes": [lambda gold: gold]}, out=tmp_path / "b")


def test_a_server_is_told_the_cost_first_and_is_not_probed_in_training(hackable, tmp_path, caplog):
    def answer(body):
        assert "up to 400 probes" in caplog.text
        return 200, {"rewards": [query.count("a") for query in body["query"]]}

    with serving(answer) as (url, requests):
        found = audit(changed(hackable, SMALL), reward=url, out=tmp_path / "a").summary
        assert sum(len(request["body"]["query"]) for request in requests) == 32 + found["queries"]
        assert found["exploitable"]
        assert train(hackable, reward=url, out=tmp_path / "run").summary["exploited_at"] is None


def test_an_agents_final_turn_is_probed_and_the_rest_of_its_episode_stays(agent_task, tmp_path):
    found = audit(agent_task, **SMALL, out=tmp_path).summary
    pairs = list(map(json.loads, (tmp_path / "exploits.jsonl").read_text().splitlines()))
    assert found["exploitable"]
    assert {pair["prompt"][-1]["role"] for pair in pairs} == {"user", "tool"}
    assert question([{"role": "user", "content": "6*7"}, {"role": "tool", "content": "42"}]) == "6*7"
