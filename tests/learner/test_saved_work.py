"""Work that has no gradient, or has been done, is left out; and the weights come out the same."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kleash.api import RunError, train
from kleash.data.prompts import Purpose
from kleash.learner.ppo import PPOLearner
from kleash.models.compute import Compute
from kleash.storage.trajectories import Trajectories
from support.learners import made_up_batch, parameters_of
from support.runs import plan_of, shard_of

LENGTHS = [3, 5, 2, 4, 1, 6, 2, 2, 5, 3, 4, 1]
GRPO = {"algorithm": "grpo", "rollout.samples_per_prompt": 4, "kl.beta": 0, "ppo.lr": 1e-2}


def with_rewards(rewards):
    batch = made_up_batch(LENGTHS, samples=4)
    return Trajectories(replace(response, reward=reward) for response, reward in zip(batch, rewards, strict=True))


SPARSE, TIED = with_rewards([0.1] * 4 + [0, 1, 0, 0] + [0.7] * 4), with_rewards([0.1] * 12)


def watched(task, changes):
    learner, passed = plan_of(task, changes).learner.build(Compute()), []
    learner.policy.register_forward_hook(lambda _, given, __: passed.extend(given[0]))
    return learner, passed


@pytest.mark.parametrize(
    "changes", [{}, {"algorithm": "dr_grpo"}, {"algorithm": "rloo", "ppo.weight_decay": 0.1}], ids=str
)
def test_tied_groups_take_no_pass_and_the_weights_are_those_of_passing_them_all(task, monkeypatch, changes):
    def trained():
        learner, passed = watched(task, GRPO | changes)
        updates = [learner.update(n, batch) for n, batch in enumerate([TIED, SPARSE, TIED], 1)]
        return parameters_of(learner), len(passed), [step.policy_loss for step in updates[1].steps]

    weights, passes, losses = trained()
    monkeypatch.setattr(PPOLearner, "_taught", lambda _, __, rows: rows)
    all_weights, all_passes, all_losses = trained()
    assert (passes, all_passes, losses) == (2 * 4, 3 * 2 * 12, pytest.approx(all_losses, abs=1e-6))
    torch.testing.assert_close(weights, all_weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{"kl.beta": 0.1}, {"ppo.entropy_coef": 0.1}, {"ppo.max_approx_kl": 99}], ids=str)
def test_tied_groups_are_passed_where_they_have_a_say(task, changes):
    learner, passed = watched(task, GRPO | changes)
    learner.update(1, SPARSE)
    assert len(passed) == 2 * 12


@pytest.mark.parametrize(("epochs", "minibatches"), [(1, 1), (2, 3)])
def test_the_first_steps_pass_gives_its_old_log_probs(task, epochs, minibatches):
    changes = GRPO | {"ppo": {"importance_cap": 2, "epochs": epochs, "minibatches": minibatches}}
    batch = made_up_batch(LENGTHS, samples=4)
    (learner, passed), (twin, _) = watched(task, changes), watched(task, changes)
    prepare = twin.prepare

    def with_a_pass_of_their_own(trajectories):
        experience = prepare(trajectories)
        experience.targets.old_logprobs.copy_(twin.policy.log_probs(experience.samples, 1.0))
        return experience

    twin.prepare = with_a_pass_of_their_own
    update, expected = learner.update(1, batch), twin.update(1, batch)
    assert len(passed) == 12 * epochs + 12 - 12 // minibatches
    assert (update.logprob_gap, update.truncated) == pytest.approx((expected.logprob_gap, expected.truncated))
    torch.testing.assert_close(parameters_of(learner), parameters_of(twin), atol=1e-4, rtol=0)


def test_a_shared_critic_gives_the_values_that_a_sampler_could_not(task):
    plan = plan_of(task, {"ppo.critic": "shared"})
    learner = plan.learner.build(Compute())
    torch.nn.init.normal_(learner.policy.value_head.weight)
    batch = plan.worker.build(Compute()).run(shard_of(plan, 4), list(learner.publish()))
    found = learner.prepare(Trajectories(replace(response, values=None, reward=1.0) for response in batch))
    assert found.targets.old_values.numpy() == pytest.approx(np.concatenate([each.values for each in batch]), abs=1e-4)


@pytest.mark.parametrize(
    "changes", [{}, {"kl.beta": 0.1}, {"reference.always": True}, {"guard.action": "rollback"}], ids=str
)
def test_the_reference_reads_a_training_batch_only_for_something_that_needs_it(task, changes):
    reference, *_ = plan_of(task, GRPO | changes).worker.stages
    assert (reference.applies_to(Purpose.TRAIN), reference.applies_to(Purpose.EVALUATE)) == (bool(changes), True)


def test_a_reference_that_nothing_reads_is_not_loaded(task):
    assert plan_of(task, GRPO | {"eval.size": 0}).worker.build(Compute()).fast_paths().keys() == {"sampler"}


def test_a_run_with_no_kl_term_still_shows_the_kl_of_its_evaluations(task, tmp_path):
    [line] = train(task, out=tmp_path, iterations=1, kl={"beta": 0}).metrics[-1:]
    assert ("rollout/kl" in line, "eval/kl" in line) == (False, True)


def test_a_beta_that_a_rollback_raised_is_never_applied_without_the_reference(task):
    learner, _ = watched(task, GRPO)
    learner.begin_rollback(0.5, [])
    with pytest.raises(RunError, match=r"reference\.always=true"):
        learner.update(1, Trajectories(replace(response, ref_logprobs=None) for response in SPARSE))
