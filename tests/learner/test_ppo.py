import math

import numpy as np
import pytest
import torch

from kleash.learner.advantages import gae, token_rewards
from kleash.models.compute import Compute
from kleash.rollout_workers.stages import ReferenceSpec, with_totals
from kleash.trainer.workers import scorers_of
from support.learners import made_up_batch
from support.models import random_sequences, samples_of
from support.responses import columns_of, of_columns, with_columns
from support.runs import changed, plan_of, shard_of


def make_learner(task, changes=None):
    return plan_of(task, changes).learner.build(Compute())


def batch(learner, lengths, rewards):
    prompts, responses = random_sequences(0, [2 + n % 3 for n in range(len(lengths))]), random_sequences(1, lengths)
    logprobs = [part.tolist() for part in learner.policy.log_probs(samples_of(prompts, responses), 1.0).split(lengths)]
    columns = {"prompt_ids": prompts, "completion_ids": responses, "logprobs": logprobs, "reward": rewards}
    columns["ref_logprobs"] = [[value - 0.1 * n for value in row] for n, row in enumerate(logprobs)]
    return of_columns({**columns, "row": range(len(lengths)), "kl": [0.0] * len(lengths)})


def parameters(learner):
    return [*learner.policy.model.parameters(), *learner.critic.parameters()]


def gradients(learner, trajectories):
    torch.manual_seed(0)
    torch.nn.init.normal_(learner.critic.head.weight, std=0.1)
    learner.backward(learner.prepare(trajectories))
    return [parameter.grad for parameter in parameters(learner)]


@pytest.mark.parametrize("placement", ["reward", "loss"])
@pytest.mark.parametrize(("rows", "minibatches"), [(9, 2), (9, 8), (1, 2)])
def test_odd_batches_and_constant_rewards_leave_finite_weights(task, rows, minibatches, placement):
    learner = make_learner(
        task, {"ppo": {"minibatches": minibatches, "whiten_rewards": True}, "kl.placement": placement}
    )
    update = learner.update(1, batch(learner, [1] * rows, [0.7] * rows))
    assert len(update.steps) == 2 * min(rows, minibatches)
    assert all(step.applied for step in update.steps)
    assert all(parameter.isfinite().all() for parameter in parameters(learner))


@pytest.mark.parametrize(
    "change", [{"microbatch_tokens": 1}, {"microbatch_tokens": 10}, {"gradient_checkpointing": True}]
)
def test_memory_settings_change_no_gradient(task, change):
    terms = {"kl.placement": "loss", "ppo.entropy_coef": 0.1}
    whole, other = make_learner(task, terms), make_learner(task, {**terms, "learner": change})
    trajectories = batch(whole, [1, 3, 20], [1.0, -1.0, 0.5])
    torch.testing.assert_close(gradients(other, trajectories), gradients(whole, trajectories), atol=1e-6, rtol=1e-4)


def test_gradient_checkpointing_keeps_fewer_activations(task):
    def kept_bytes(checkpointing):
        learner, sizes = make_learner(task, {"learner.gradient_checkpointing": checkpointing}), []
        experience = learner.prepare(batch(learner, [20, 20], [0.0, 1.0]))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            learner.backward(experience)
        return sum(sizes)

    assert kept_bytes(True) < kept_bytes(False) / 2


def test_the_update_does_no_work_on_padding(task):
    learner, seen = make_learner(task), []
    trajectories = batch(learner, [1, 3, 20], [1.0, -1.0, 0.5])
    for trunk in (learner.policy.model.transformer, learner.critic.trunk):
        trunk.h[0].mlp.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[:-1].numel()))
    learner.backward(learner.prepare(trajectories))
    assert seen == [sum(response.tokens - 1 for response in trajectories)] * 3


def test_an_update_that_is_not_finite_is_never_applied_and_leaves_no_trace(task):
    learner, untouched = make_learner(task, {"kl.target": 1}), make_learner(task, {"kl.target": 1})
    sound, overflowing = batch(learner, [2, 3], [1.0, 0.0]), batch(learner, [2, 3], [1e300, 0.0])
    assert not any(step.applied for step in learner.update(1, overflowing).steps)
    assert learner.update(2, sound) == untouched.update(2, sound)
    assert all(map(torch.equal, parameters(learner), parameters(untouched)))


def test_epochs_end_early_once_the_policy_has_moved_too_far(task):
    learner = make_learner(task, {"ppo": {"epochs": 10, "max_approx_kl": 0.01}})
    *before, last = learner.update(1, batch(learner, [4] * 8, [0.0, 1.0] * 4)).steps
    assert len(before) < 19
    assert max(step.approx_kl for step in before) <= 0.01 < last.approx_kl


def test_returns_are_taken_before_advantages_are_whitened(task):
    learner = make_learner(task, {"kl.beta": 0, "ppo": {"lam": 1, "center_rewards": False, "whiten_rewards": False}})
    targets = learner.prepare(batch(learner, [1, 2], [10.0, 40.0])).targets
    assert targets.returns.tolist() == [10, 40, 40]
    assert targets.advantages.tolist() == pytest.approx([-math.sqrt(2), math.sqrt(0.5), math.sqrt(0.5)])


def test_a_sampler_that_differs_is_corrected_by_truncated_importance_weights(task):
    learner = make_learner(task, {"ppo": {"importance_cap": 2, "whiten_advantages": False, "lam": 1}, "kl.beta": 0})
    exact = batch(learner, [1, 1, 1], [1.0, -1.0, 0.5])
    shifted = [row.logprobs - math.log(weight) for row, weight in zip(exact, [0.5, 1.5, 8], strict=True)]
    drifted = with_columns(exact, logprobs=shifted)

    def policy_gradient(trajectories, row):
        learner.policy.zero_grad()
        learner.backward(learner.prepare(trajectories)[row : row + 1])
        return learner.policy.model.transformer.ln_f.bias.grad

    for row, weight in enumerate([0.5, 1.5, 2]):
        torch.testing.assert_close(policy_gradient(drifted, row), weight * policy_gradient(exact, row))
    update = learner.update(1, drifted)
    assert (update.truncated, update.logprob_gap) == pytest.approx((1 / 3, math.log(2 * 1.5 * 8) / 3))


@pytest.mark.parametrize("placement", ["reward", "loss"])
def test_the_kl_that_is_penalised_is_the_learners_and_not_a_stale_samplers(task, placement):
    learner = make_learner(task, {"rollout.max_staleness": 1, "kl": {"beta": 1, "placement": placement}})
    fresh = batch(learner, [1, 3, 2], [1.0, -1.0, 0.5])
    shifted = [response.logprobs - 0.3 * response.row for response in fresh]
    stale = with_columns(fresh, logprobs=shifted)
    expected, actual = (learner.prepare(trajectories).targets for trajectories in (fresh, stale))
    for name in ("advantages", "returns", "later_kl"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name))


def test_a_shared_critic_takes_its_values_from_the_sampler_and_leaves_the_policys_gradient_alone(task):
    plan = plan_of(task, {"ppo.critic": "shared"})
    learner, worker, passes = plan.learner.build(Compute()), plan.worker.build(Compute()), []
    torch.nn.init.normal_(learner.policy.value_head.weight)
    sampled = with_totals(worker.run(shard_of(plan), list(learner.publish())), scorers_of(plan.worker))
    learner.policy.model.transformer.register_forward_hook(lambda *_: passes.append(1))
    experience = learner.prepare(sampled)
    assert not passes
    _, values = learner.policy(experience.samples, 1.0)
    torch.testing.assert_close(values, experience.targets.old_values, atol=1e-4, rtol=0)
    values.sum().backward()
    assert all(parameter.grad is None for parameter in learner.policy.model.parameters())


def test_the_responses_to_one_prompt_stay_together_in_a_minibatch(task):
    experience = make_learner(task).prepare(made_up_batch([2] * 24, samples=4))
    orders = [
        [experience.groups[rows].tolist() for rows in experience.minibatches(2, np.random.default_rng(n), None)]
        for n in range(2)
    ]
    assert orders[0] != orders[1]
    assert all(groups == np.repeat(groups[::4], 4).tolist() for groups in orders[0])


def test_grpo_divides_the_kl_term_as_it_does_the_advantages_and_never_by_zero(task):
    settings = changed(task, {"rollout.samples_per_prompt": 4, "kl.placement": "loss", "ppo.whiten_advantages": False})
    varied = made_up_batch([2] * 12, samples=4)
    grpo, rloo = (make_learner(settings, {"ppo.advantage": name}).prepare(varied).targets for name in ("grpo", "rloo"))
    torch.testing.assert_close(grpo.advantages / grpo.kl_weights, rloo.advantages / rloo.kl_weights)
    flat = with_columns(varied, reward=[1.0] * 12)
    learner = make_learner(settings, {"ppo": {"advantage": "grpo", "whiten_advantages": True}})
    assert learner.prepare(flat).targets.kl_weights.tolist() == pytest.approx([0.05] * 24)


@pytest.mark.parametrize("placement", ["reward", "loss"])
def test_context_tokens_have_no_loss_kl_value_or_gae_step(task, placement):
    changes = {
        "kl": {"beta": 0.5, "placement": placement},
        "ppo": {"lam": 0.5, "gamma": 0.9, "whiten_advantages": False, "whiten_rewards": False},
    }
    plan, masks = plan_of(task, changes), [[1, 0, 0, 1, 1, 0], [1, 1], [1, 0, 1]]
    is_action, made_up = np.concatenate(masks) == 1, made_up_batch([6, 2, 3])
    reference = ReferenceSpec(plan.worker.model, 1.0, None).build(Compute())
    episodes = reference.annotate(None, with_columns(made_up, action_mask=masks))
    log_ratio = np.concatenate([episode.logprobs - episode.ref_logprobs for episode in episodes])
    assert ((np.concatenate(columns_of(episodes)["ref_logprobs"]) != 0) == is_action).all()
    assert [episode.kl for episode in episodes] == pytest.approx([part.sum() for part in np.split(log_ratio, [3, 5])])

    learner = plan.learner.build(Compute())
    episodes = with_columns(episodes)  # its log-probs rounded to fp32, as those of `other` will be
    found = gradients(learner, episodes)
    targets = learner.prepare(episodes).targets
    every_value = learner.critic(made_up).detach()
    torch.testing.assert_close(targets.old_values, every_value[is_action])
    scores, lengths = torch.tensor(episodes.rewards() - episodes.rewards().mean()), torch.tensor([3, 2, 2])
    rewards = token_rewards(scores.float(), torch.tensor(log_ratio).float(), lengths, 0.5 * (placement == "reward"))
    torch.testing.assert_close(targets.advantages, gae(rewards, targets.old_values, lengths, 0.9, 0.5)[0])

    spoilt = [
        [value if mask else math.nan for value, mask in zip(*pair, strict=True)]
        for pair in zip(columns_of(episodes)["logprobs"], masks, strict=True)
    ]
    other = with_columns(episodes, logprobs=spoilt)
    torch.testing.assert_close(gradients(plan.learner.build(Compute()), other), found, atol=0, rtol=0)
