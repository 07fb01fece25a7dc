"""`ppo.lr=auto`. The tiny model is made sensitive by starting from a rate that is far too high."""

import pytest
import torch

from kleash.api import resume, train
from kleash.config.train import PPOSettings
from kleash.learner.first_step import MOST_KL
from kleash.learner.losses import approx_kl
from kleash.models.compute import Compute
from support.learners import made_up_batch, parameters_of
from support.responses import with_columns
from support.runs import plan_of, weights_hash

HIGH, ONE_STEP = 0.25, {"ppo": {"lr": "auto", "epochs": 1, "minibatches": 1, "max_grad_norm": 1e-3}, "kl.beta": 0}


@pytest.fixture(autouse=True)
def too_high(monkeypatch):
    monkeypatch.setattr(PPOSettings, "usual_lrs", (HIGH, HIGH))


def learner_of(task, **changes):
    return plan_of(task, ONE_STEP | changes).learner.build(Compute())


@pytest.mark.parametrize("rank", [None, 4])
def test_it_is_halved_until_the_real_step_is_safe_and_then_trains_as_if_it_had_been_given(task, rank):
    learner, batch = learner_of(task, lora={"rank": rank}), made_up_batch([5] * 8)
    samples = learner.prepare(batch).samples
    before = learner.policy.log_probs(samples, 1.0)
    update = learner.update(1, batch)
    *refused, taken = update.tried_rates
    assert [rate.lr for rate in refused] == [HIGH / 2**n for n in range(len(refused))]
    assert min(rate.kl for rate in refused) > MOST_KL >= taken.kl
    assert float(approx_kl(learner.policy.log_probs(samples, 1.0) - before).mean()) == pytest.approx(taken.kl, 1e-3)
    given = learner_of(task, lora={"rank": rank}, **{"ppo.lr": update.lr})
    assert not given.update(1, batch).tried_rates
    torch.testing.assert_close(parameters_of(learner), parameters_of(given), atol=0 if rank else 1e-6, rtol=0)


def test_it_is_found_once_at_its_peak_and_not_on_a_batch_that_teaches_nothing(task):
    learner, batch = learner_of(task, **{"ppo.warmup": 99, "iterations": 200}), made_up_batch([5] * 8)
    tied, broken = (with_columns(batch, reward=[1.0] * 8), with_columns(batch, logprobs=[[-1e30] * 5] * 8))
    updates = [learner.update(n, each) for n, each in enumerate([tied, broken, batch, batch], 1)]
    assert [bool(update.tried_rates) for update in updates] == [False, False, True, False]
    assert updates[2].tried_rates[0].lr == HIGH
    assert updates[3].lr == pytest.approx(0.04 * updates[2].tried_rates[-1].lr)


def test_a_minibatch_of_tied_groups_settles_nothing_though_its_kl_term_has_a_gradient(task):
    changes = {"ppo.advantage": "grpo", "rollout.samples_per_prompt": 4, "ppo.minibatches": 2, "kl.beta": 0.04}
    batch = made_up_batch([5] * 8, samples=4)
    batch = with_columns(batch, ref_logprobs=[each.logprobs + 1e-7 * n for n, each in enumerate(batch)])
    for rewards in ([0.0] * 7 + [1.0], [1.0] + [0.0] * 7):  # in one of them, the tied group comes first
        assert learner_of(task, **changes).update(1, with_columns(batch, reward=rewards)).lr < HIGH


def test_it_outlasts_a_rollback_to_the_start(task):
    learner, batch = learner_of(task), made_up_batch([5] * 8)
    start = list(learner.checkpoint())
    rate = learner.update(1, batch).lr
    for chunk in start:
        learner.restore(chunk)
    update = learner.update(2, batch)
    assert (update.lr, update.tried_rates) == (rate, [])


def test_a_run_says_what_it_took_and_keeps_it_when_resumed_unless_a_rate_is_given(task, tmp_path, caplog):
    caplog.set_level("INFO", "kleash")
    short = {"ppo.lr": "auto", "eval.size": 0}
    whole = train(task, out=tmp_path / "whole", iterations=2, **short)
    rate = whole.metrics[0]["ppo/lr"]
    assert f"ppo.lr=auto takes {rate:.3g}. One step moves" in caplog.text
    resumed = resume(train(task, out=tmp_path / "parts", iterations=1, **short), iterations=2)
    assert weights_hash(resumed) == weights_hash(whole)
    assert [line["ppo/lr"] for line in resume(resumed, iterations=3, ppo={"lr": 0.5}).metrics] == [rate, rate, 0.5]
