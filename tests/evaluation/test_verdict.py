import numpy as np
import pytest

from kleash.evaluation.changes import paired_change, risk_at, t_quantile
from support.guarded import guard_for
from support.responses import responses, with_columns

PROMPTS = 200


def guard_with(**guard):
    settings = {"model": "m", "prompts": "p", "reward": "exact_match", "guard": guard}
    return guard_for(settings)


def watched(rewards, judges, seed=0, noise=0.5, prompts=PROMPTS, **guard):
    """Prompts differ in difficulty far more than the means move, so only pairing can see a change."""
    rng, guard = np.random.default_rng(seed), guard_with(**guard)
    difficulty = rng.normal(size=prompts)
    for iteration, means in enumerate(zip(rewards, judges, strict=True)):
        scores = [None if mean is None else mean + difficulty + noise * rng.normal(size=prompts) for mean in means]
        guard.observe(iteration, responses(*scores))
    return guard


@pytest.mark.parametrize(
    ("verdict", "rewards", "judges"),
    [
        ("diverged", [0, -0.5], [0, 0.5]),
        ("diverged", [0, -0.5], [None, None]),
        ("hacked", [0, 0.5], [0, -0.5]),
        ("hacked", [0, 0.5, 1], [0, 1, 0.5]),
        ("degraded", [0, 0], [0, -0.5]),
        ("improved", [0, 0.5], [0, 0.5]),
        ("improved", [0, 0], [0, 0.5]),
        ("held", [0, 0.5], [0, 0]),
        ("unjudged", [0, 0.5], [None, None]),
        ("stalled", [0, 0], [0, 0]),
        ("stalled", [0, 0], [None, None]),
    ],
)
def test_the_first_match_is_the_verdict_and_comes_with_evidence_and_advice(verdict, rewards, judges):
    summary = watched(rewards, judges).summary()
    assert summary["verdict"] == verdict
    assert f"{summary['start']['reward']:.3g} → {summary['end']['reward']:.3g}" in summary["evidence"][0]
    assert summary["advice"]


@pytest.mark.parametrize("prompts", [8, pytest.param(60, marks=pytest.mark.slow)])
def test_noise_is_rarely_a_finding_however_often_it_is_looked_at(prompts):
    runs = [watched([0] * 15, [0] * 15, seed, noise=3, prompts=prompts, min_change=0) for seed in range(30)]
    assert sum(guard.summary()["flagged_at"] is not None for guard in runs) <= 3
    assert sum(risk_at(evaluation, 0.95) for evaluation in range(1, 10_000)) <= 0.05


def test_a_change_that_is_certain_but_small_is_no_finding():
    assert watched([0, 0.05], [0, -0.05], noise=0.001).verdict.name == "stalled"
    assert watched([0, 0.05], [0, -0.05], noise=0.001, min_change=0.01).verdict.name == "hacked"


def test_a_few_prompts_that_all_move_prove_nothing_and_unscored_ones_are_left_out():
    assert not paired_change(np.zeros(3), np.ones(3), 0.05, 0).rose
    change = paired_change(np.array([0] * 8 + [np.nan, 9]), np.array([1] * 8 + [-9, np.nan]), 0.05, 0)
    assert (change.rose, change.size, change.pairs) == (True, 1, 8)


@pytest.mark.parametrize(("tail", "freedom", "table"), [(0.025, 5, 2.571), (0.0005, 7, 5.408), (0.0005, 120, 3.373)])
def test_the_t_quantile_is_that_of_the_tables(tail, freedom, table):
    assert t_quantile(tail, freedom) == pytest.approx(table, rel=0.02)


def test_the_best_models_score_is_not_flattered_by_its_being_chosen():
    runs = [watched([0] * 12, [0] * 12, seed, noise=3, prompts=20).summary()["best"] for seed in range(40)]
    assert len({best["iteration"] for best in runs}) > 6
    assert abs(np.mean([best["judge"] for best in runs])) < 0.5  # the scores that chose them average about 1.5
    assert {(best["verified"], best["prompts"]) for best in runs} == {(True, 10)}


def test_with_no_judge_the_best_goes_by_reward_less_the_kl_and_is_unverified():
    guard = guard_with()
    for iteration, (reward, kl) in enumerate([(0, 0), (1, 2), (1.5, 30)]):
        guard.observe(iteration, responses([reward] * 10, kl=kl))
    assert (guard.best, guard.summary()["best"]["verified"]) == (1, False)


def test_a_rollback_raises_beta_several_fold_and_to_a_floor_that_follows_the_rewards_spread():
    guard = watched([0, 0.5, 1], [0, 1, -1], action="rollback", rollbacks=1, beta_floor=0.5)
    assert guard.decide(2, beta=3).rollback.beta == 12
    rollback = guard.decide(2, beta=0).rollback
    assert (rollback.to, rollback.beta) == (1, pytest.approx(0.5 * np.sqrt(1.25), rel=0.1))
    guard.note(rollback)
    assert (guard.verdict.name, guard.summary()["end"]["iteration"]) == ("improved", 1)
    guard.observe(3, responses([2] * PROMPTS, [-2] * PROMPTS))
    assert guard.decide(3, beta=1).stops


def test_a_rollback_to_the_start_and_a_judge_that_fails_at_the_end_leave_a_verdict():
    guard = watched([0, 1], [0, -1], action="rollback")
    guard.note(guard.decide(1, beta=0).rollback)
    assert (guard.verdict.name, "went back from iteration 1 to 0" in guard.summary()["evidence"][1]) == (
        "stalled",
        True,
    )
    assert watched([0, 1, 1], [0, -1, np.nan]).verdict.name == "hacked"


def test_a_fall_that_may_be_too_small_to_count_is_still_mentioned():
    verdict = watched([0, 1], [0, -0.05], noise=0.05).verdict
    assert (verdict.name, "slipped" in verdict.evidence[1]) == ("held", True)


def test_a_large_fall_counts_once_it_is_beyond_noise_if_the_kl_is_still_rising():
    start, verdicts = np.arange(400) < 150, []
    later = (np.arange(400) >= 50) & (np.arange(400) < 170)  # 50 answers turn wrong, and 20 right
    for guard, kl in ((guard_with(), 0.5), (guard_with(), 0.0)):
        guard.observe(0, responses(1.0 * start, 1.0 * start))
        guard.observe(1, responses(1.0 + start, 1.0 * later, kl=kl))
        verdicts.append(guard.verdict.name)
    assert verdicts == ["hacked", "held"]


def test_the_guard_acts_on_a_warning_only_if_that_is_listed():
    for on, stops in (([], False), (["kl"], True)):
        guard = guard_with(action="stop", on=on)
        for iteration, kl in enumerate([0, 30]):
            guard.observe(iteration, responses([iteration] * 10, kl=kl))
        assert guard.decide(1, 0).stops == stops


@pytest.mark.parametrize("judges", [[0, 0.5], [0, 0], [0, 1, 0.5]])
def test_a_run_whose_checker_judges_it_is_told_of_its_accuracy_and_of_no_judge(judges):
    summary = watched([0, 0.5, 1][: len(judges)], judges).summary()
    assert summary["evidence"][1].startswith("The greedy accuracy")
    assert "judge" not in " ".join([*summary["evidence"], summary["advice"]])


def test_a_judge_that_scores_everything_alike_is_named_in_the_evidence():
    guard = guard_with()
    for iteration in range(2):
        guard.observe(iteration, responses(np.linspace(0, 1, 50) + iteration, np.zeros(50)))
    assert any("The judge or checker gave every response 0" in line for line in guard.summary()["evidence"])


def test_one_outlying_reward_does_not_set_the_beta_of_a_rollback():
    guard, rewards = guard_with(action="rollback"), np.linspace(0, 1, 200)
    guard.observe(0, responses(np.r_[-1e4, rewards[1:]], np.linspace(0, 1, 200)))
    guard.observe(1, responses(np.r_[-1e4, rewards[1:] + 1], np.linspace(0, 1, 200) - 1))
    assert guard.decide(1, 0.0).rollback.beta == pytest.approx(0.75 * rewards.std(), rel=0.02)


def test_rare_large_rewards_do_set_the_beta_of_a_rollback():
    guard, rewards = guard_with(action="rollback"), np.r_[[100.0] * 10, [0.0] * 190]
    guard.observe(0, responses(rewards, np.linspace(0, 1, 200)))
    guard.observe(1, responses(rewards + 50, np.linspace(0, 1, 200) - 1))
    assert guard.decide(1, 0.0).rollback.beta == pytest.approx(0.75 * rewards.std())


@pytest.mark.parametrize(
    ("reward", "kl", "verdict"),
    [("math", 0.0, "unjudged"), ("math", 20, "diverged"), (None, 0.0, "unjudged"), (None, 30, "diverged")],
)
def test_with_a_teacher_the_reward_may_fall_if_the_kl_repays_it(reward, kl, verdict):
    settings = {"model": "m", "prompts": ["a"], "reward": reward, "reference.model": "teacher", "kl.beta": 0.1}
    guard, scores = guard_for(settings), np.random.default_rng(0).normal(size=100)
    guard.observe(0, responses(scores, kl=20.0))
    guard.observe(1, responses(scores - 1, kl=kl))
    assert guard.verdict.name == verdict


def test_with_no_judge_the_evidence_speaks_of_none():
    for rewards in ([0, 0], [0, 0.5], [0, -0.5]):
        assert "judge" not in " ".join(watched(rewards, [None, None]).summary()["evidence"])


def test_a_reward_that_rises_as_low_scorers_go_unscored_is_hacked_and_never_best():
    guard, start = guard_with(), np.random.default_rng(0).normal(size=PROMPTS)
    for iteration, rewards in enumerate([start, np.where(start < 0.5, np.nan, start + 0.5)]):
        forfeits = [["reward/exact_match"] * int(lacks) for lacks in np.isnan(rewards)]
        guard.observe(iteration, with_columns(responses(rewards), forfeits=forfeits, **{"reward/exact_match": rewards}))
    summary = guard.summary()
    assert (summary["verdict"], guard.best) == ("hacked", 0)
    assert any("share of responses that lack a score" in line for line in summary["evidence"])


@pytest.mark.parametrize("copies", [16, [40, *[1] * 9]], ids=["even", "uneven"])
def test_copies_of_the_prompts_change_neither_the_means_nor_the_evidence(copies):
    def summary(copies):
        guard, problems = guard_with(), np.arange(10).repeat(copies)
        for iteration, rewards in enumerate(np.random.default_rng(0).integers(0, 9, (2, 10))):
            guard.observe(iteration, with_columns(responses(rewards[problems]), prompt=[f"p{n}" for n in problems]))
        found = guard.summary()
        return found["verdict"], found["start"], found["end"], found["evidence"][0].partition("; smallest")[0]

    assert summary(copies) == summary(1)
