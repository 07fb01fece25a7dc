"""Episodes against the exact answer, on a dialogue that is small enough to list."""

from itertools import product

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from kleash.api import train
from kleash.models.compute import Compute
from support import enumerable, two_turns
from support.enumerable import EOS, PROMPT
from support.learners import parameters_of
from support.models import plain_log_probs
from support.responses import of_columns
from support.runs import changed, plan_of

TURNS = {"": [EOS]} | {a: ["abc".index(a), EOS] for a in "abc"}
TURNS |= {a + b: ["abc".index(a), "abc".index(b)] for a, b in product("abc", repeat=2)}
TEXTS = list(product(TURNS, repeat=2))
PARTS = [(TURNS[one], list(map("abc".index, two_turns.observation(one))), TURNS[two]) for one, two in TEXTS]
IDS = [[*one, *seen, *two] for one, seen, two in PARTS]
MASKS = [[1] * len(one) + [0] * len(seen) + [1] * len(two) for one, seen, two in PARTS]
SCORES = torch.tensor([two_turns.score(*texts) for texts in TEXTS])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return enumerable.save_model(tmp_path_factory.mktemp("two-turns"))


def token_log_probs(model):
    return [plain_log_probs(model, PROMPT, ids) * torch.tensor(mask) for ids, mask in zip(IDS, MASKS, strict=True)]


def log_probs(model):
    return torch.stack([row.sum() for row in token_log_probs(model)])


each_estimator = pytest.mark.parametrize(
    ("ppo", "placement"),
    [
        ({"lam": 1, "critic": "shared"}, "loss"),
        pytest.param({"lam": 1}, "reward", marks=pytest.mark.slow),
        pytest.param({"advantage": "rloo"}, "reward", marks=pytest.mark.slow),
    ],
    ids=str,
)


@each_estimator
def test_the_expected_gradient_is_the_exact_one_whatever_the_columns_hold_for_context(model, ppo, placement):
    changes = {"ppo": ppo, "rollout.samples_per_prompt": 2}
    learner = plan_of(enumerable.settings(model, 0.5, placement), changes).learner.build(Compute())
    reference, policy = AutoModelForCausalLM.from_pretrained(model), learner.policy.model
    torch.manual_seed(0)
    with torch.no_grad(), learner.policy.trunk.own_attention():
        for parameter in parameters_of(learner).values():
            parameter.add_(0.05 * torch.randn_like(parameter))
        columns = {
            name: [row.masked_fill(row == 0, junk).tolist() for row in token_log_probs(source)]
            for name, source, junk in (("logprobs", policy, -9.0), ("ref_logprobs", reference, -1.0))
        }
    columns["values"] = [[0.1 * at if is_action else 50.0 for at, is_action in enumerate(mask)] for mask in MASKS]
    columns |= {"completion_ids": IDS, "action_mask": MASKS, "reward": SCORES.tolist(), "row": list(range(len(IDS)))}
    columns = {name: cells + (cells if name == "row" else cells[:1] * len(cells)) for name, cells in columns.items()}
    columns |= {"prompt_ids": [PROMPT] * 2 * len(IDS), "finished": [True] * 2 * len(IDS)}
    experience = learner.prepare(of_columns(columns))

    with learner.policy.trunk.own_attention():
        episodes = log_probs(policy)
    assert episodes.exp().sum().item() == pytest.approx(1)
    objective = enumerable.objective(episodes, log_probs(reference).detach(), 0.5, SCORES)
    exact = torch.cat([part.flatten() for part in torch.autograd.grad(objective, list(policy.parameters()))])
    expected = torch.zeros_like(exact)
    for row, mask in enumerate(MASKS):
        policy.zero_grad()
        learner.backward(experience.select(np.array([row])))
        gradient = torch.cat([parameter.grad.flatten() for parameter in policy.parameters()])
        expected -= episodes[row].detach().exp() * sum(mask) * gradient
    assert (expected / expected.norm() - exact / exact.norm()).norm() < 1e-4


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "the later row first"])
@each_estimator
def test_the_expected_gradient_is_the_exact_one_if_the_second_turn_is_a_row_of_its_own(model, ppo, placement, order):
    changes = {"ppo": ppo, "rollout.samples_per_prompt": 2}
    learner = plan_of(enumerable.settings(model, 0.5, placement), changes).learner.build(Compute())
    reference, policy = AutoModelForCausalLM.from_pretrained(model), learner.policy.model
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in parameters_of(learner).values():
            parameter.add_(0.05 * torch.randn_like(parameter))
    rows = [row for one, seen, two in PARTS for row in [(PROMPT, one), ([*PROMPT, *seen], two)][::order]]
    with learner.policy.trunk.own_attention():
        ours, theirs = ([plain_log_probs(source, *row) for row in rows] for source in (policy, reference))
    columns = {"prompt_ids": [prompt for prompt, _ in rows], "completion_ids": [ids for _, ids in rows]}
    columns |= {"logprobs": [row.tolist() for row in ours], "ref_logprobs": [row.tolist() for row in theirs]}
    columns |= {"values": [[0.1 * at for at in range(len(ids))] for _, ids in rows]}
    columns |= {"reward": SCORES.repeat_interleave(2).tolist()}
    columns = {name: cells + cells[:2] * len(IDS) for name, cells in columns.items()}  # each one's rival in its group
    numbers = np.arange(2 * len(IDS)).repeat(2)
    experience = learner.prepare(of_columns(columns | {"episode": numbers, "row": numbers % len(IDS)}))

    episodes, start = (torch.stack([row.sum() for row in each]).view(-1, 2).sum(1) for each in (ours, theirs))
    objective = enumerable.objective(episodes, start.detach(), 0.5, SCORES)
    exact = torch.cat([part.flatten() for part in torch.autograd.grad(objective, list(policy.parameters()))])
    expected = torch.zeros_like(exact)
    for number, mask in enumerate(MASKS):
        policy.zero_grad()
        learner.backward(experience.select(np.flatnonzero(numbers == number)))
        gradient = torch.cat([parameter.grad.flatten() for parameter in policy.parameters()])
        expected -= episodes[number].detach().exp() * sum(mask) * gradient
    assert (expected / expected.norm() - exact / exact.norm()).norm() < 1e-4
    for minibatch in experience.minibatches(3, np.random.default_rng(0)):
        assert set(np.bincount(numbers[minibatch])) == {0, 2}


@pytest.mark.slow
def test_training_gains_95_percent_of_the_optimums_gain(model, tmp_path):
    beta = 0.2
    settings = enumerable.settings(model, beta, "reward")
    del settings["reward"]
    environment = {"factory": f"{two_turns.__file__}:TwoTurns", "mode": "dialogue"}
    run = train(changed(settings, {"rollout.max_new_tokens": 2}), environment=environment, out=tmp_path)
    with torch.no_grad():
        start, end = (log_probs(AutoModelForCausalLM.from_pretrained(path)) for path in (model, run.path / "final"))
    before, after = (enumerable.objective(policy, start, beta, SCORES) for policy in (start, end))
    share = float((after - before) / (beta * (start + SCORES / beta).logsumexp(0) - before))
    print(f"share of the optimum's gain: {share:.4f}")
    assert share >= 0.95
