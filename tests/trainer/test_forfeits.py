"""Going unscored never pays, and what is not a response's fault never costs it."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kleash.api import train
from kleash.rollout_workers.stages import with_totals
from kleash.storage.trajectories import Trajectories
from kleash.storage.trajectory import Ending
from kleash.trainer.forfeits import with_forfeits
from support.responses import of_columns
from support.runs import changed, kleash_here, trajectories


def settled(texts, rows, *functions, environment=False, edit=lambda response: response):
    """Each function takes a row and a text."""
    parts = {f"reward/{number}": function for number, function in enumerate(functions)}
    settings = SimpleNamespace(weight=1.0, is_checker=False)
    scorers = [SimpleNamespace(column=name, settings=settings, environment=environment) for name in parts]

    def scored(response):
        lacking = [name for name in parts if name not in response.scores]
        scores = {name: parts[name](response.row, response.completion_text) for name in lacking}
        return replace(response, scores={**response.scores, **scores})

    def score(responses):
        return with_totals(Trajectories(map(scored, responses)), scorers)

    responses = Trajectories(map(edit, of_columns({"row": rows, "prompt_index": rows, "completion": texts})))
    return with_forfeits(score(responses), scorers, lambda _, asked: score(asked))


def length(_, text):
    return len(text)


@pytest.mark.parametrize("rows", [[0, 0, 0], [0, 1, 2]])
@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_response_that_dodges_a_penalty_gets_the_worst_reward(rows, missing):
    batch = settled(["a", "bbb", "xxxxx"], rows, lambda _, text: missing if "x" in text else -5, length)
    assert batch.rewards().tolist() == [-4, -2, -4]
    assert [response.is_unscored for response in batch] == [False, False, True]


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_reward_that_gives_1_or_nothing_is_learned_from(missing):
    batch = settled(["a", "x", "b"], [0, 1, 2], lambda _, text: missing if "x" in text else 1)
    assert batch.rewards().tolist() == [1, 0, 1]


@pytest.mark.parametrize("cause", ["outage", "response"])
def test_a_judges_missing_scores_count_against_a_run_only_if_its_responses_cause_them(task, tmp_path, cause):
    def judge(prompts, completions, trainer_state):
        texts = prompts if cause == "outage" else completions
        return [math.nan if trainer_state.global_step and sum(text.encode()) % 2 else 1.0 for text in texts]

    run = train(changed(task, {"ppo.lr": 1e-9, "iterations": 2, "eval.size": 64}), judge=judge, out=tmp_path)
    assert run.summary["verdict"] == ("stalled" if cause == "outage" else "degraded")
    assert ("no score from judge" in kleash_here("show", run.path, "--eval", "-n", 64).stdout) == (cause == "response")
    assert (["judge"] in trajectories(run, "evaluations")["forfeits"].to_pylist()) == (cause == "response")


@pytest.mark.parametrize("rows", [[0, 0, 1, 1], [0, 2, 1, 3]])
def test_none_for_a_whole_prompt_means_that_the_part_does_not_apply(rows):
    batch = settled(["a", "bb", "ccc", "dddd"], rows, lambda row, _: None if row % 2 else -5, length)
    assert batch.rewards().tolist() == [-4, -3, 3, 4]
    assert not any(response.is_unscored for response in batch)


def test_a_whole_group_that_dodges_is_told_from_a_prompt_to_which_the_part_does_not_apply():
    batch = settled(["a", "bb", "xxx", "xxxx"], [0, 0, 1, 1], lambda _, text: None if "x" in text else -5, length)
    assert batch.rewards().tolist() == [-4, -3, -4, -4]


@pytest.mark.parametrize(("later", "last"), [(math.nan, math.nan), (7.0, 7.0)])
def test_an_outage_is_no_fault_of_the_response(later, last):
    replies = iter([1.0, 2.0, math.nan])
    batch = settled(["a", "b", "c"], [0, 1, 2], lambda *_: next(replies, later))
    np.testing.assert_equal(batch.rewards(), [1, 2, last])
    assert not any(response.is_forfeit for response in batch)


def test_a_none_for_a_group_that_ties_is_not_replaced_by_what_other_company_would_earn():
    replies = iter([1.0, 2.0, None, None])
    batch = settled(["a", "b", "c", "c"], [0, 0, 1, 1], lambda *_: next(replies, 7.0))
    np.testing.assert_equal(batch.rewards(), [1, 2, math.nan, math.nan])


def test_an_episode_that_loses_its_environment_gets_the_worst_reward():
    def ended(response):
        ending = Ending.LOST if "x" in response.completion_text else Ending.ANSWER
        return replace(response, episode=SimpleNamespace(ending=ending, error=None))

    batch = settled(["a", "bb", "xxx"], [0, 1, 2], length, environment=True, edit=ended)
    assert batch.rewards().tolist() == [1, 2, 0]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-9, 9), st.booleans()), min_size=2, max_size=12))
def test_no_response_that_dodges_beats_one_that_was_scored(cases):
    texts = [f"{score}{' ' * dodges}" for _, score, dodges in cases]
    dodged = np.array([dodges for *_, dodges in cases])
    batch = settled(texts, [row for row, *_ in cases], lambda _, text: None if " " in text else int(text), length)
    if not dodged.all():
        assert (batch.rewards()[dodged] <= batch.rewards()[~dodged].min()).all()


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("grpo", marks=pytest.mark.slow)])
def test_a_policy_does_not_learn_to_go_unscored(task, tmp_path, algorithm):
    def fine(completions):
        return [None if "a" in text else -2.0 for text in completions]

    def size(completions):
        return [len(text) / 10 for text in completions]

    sizes = {"rollout": {"batch_size": 32, "shard_size": 32}, "iterations": 10, "eval.size": 0, "checkpoint.every": 10}
    run = train(changed(task, sizes), algorithm=algorithm, reward=[fine, size], out=tmp_path)
    dodges = ["a" in text for text in trajectories(run)["completion"].to_pylist()]
    assert sum(dodges[-96:]) <= sum(dodges[:96]) > 0
    assert sum(line["rollout/unscored"] for line in run.metrics) == sum(dodges)
