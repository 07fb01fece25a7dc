"""Two learners do the maths of one."""

import re
from dataclasses import asdict
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch

from kleash.config.train import PPOSettings
from kleash.data.layouts import Demonstration, Pair
from kleash.learner.dpo import DPO
from kleash.learner.parallel import balanced
from kleash.learner.reward_model import RewardModelTraining
from kleash.learner.sft import SFT
from kleash.learner.supervised import SupervisedSpec
from kleash.models.source import find_model
from support.learners import as_one_of, as_sides, dtypes_in_use, gradients_and_update, made_up_batch, state_bytes
from support.models import save_bert, save_causal
from support.ranks import on_two_ranks
from support.runs import changed, plan_of

UNEVEN = [1, 3, 20, 2, 9, 1]
# Small microbatches give the learners different numbers of them. The clip and the early exit both come into play.
BASE = {"learner.microbatch_tokens": 12, "kl.placement": "loss"}
BASE |= {"ppo": {"entropy_coef": 0.1, "max_grad_norm": 0.1, "epochs": 4, "max_approx_kl": 0.25, "adam_eps": 1e-3}}
CASES = {
    "plain": ({}, UNEVEN, 1),
    "lora": ({"lora.rank": 2, "learner.gradient_checkpointing": True}, UNEVEN, 1),
    "rate found": ({"ppo.lr": "auto"}, UNEVEN, 1),
    "one learner has no rows": ({"ppo.minibatches": 3}, [5, 2, 4], 1),
    "shared critic": ({"ppo": {"critic": "shared", "importance_cap": 1.5}}, UNEVEN, 1),
    "grpo": ({"ppo.advantage": "grpo", "rollout.samples_per_prompt": 2}, UNEVEN, 2),
    **{
        name: ({"algorithm": name, "rollout.samples_per_prompt": 2}, UNEVEN, 2) for name in ("dr_grpo", "gspo", "cispo")
    },
    "own functions": (
        {
            "ppo": {
                "loss": lambda logprobs, advantages: -logprobs.mean() * logprobs * advantages,
                "advantage": lambda rewards: rewards,
            }
        },
        UNEVEN,
        2,
    ),
}
TEXTS = [("abc" * (1 + n % 3), "defgh"[: 1 + n], "hgf"[: 1 + n % 2]) for n in range(5)]
PAIRS = [Pair(prompt=prompt, chosen=prompt + good, rejected=prompt + bad) for prompt, good, bad in TEXTS]
SUPERVISED = {
    "sft": [Demonstration(prompt, good) for prompt, good, _ in TEXTS],
    **{"reward model": PAIRS, "untied head, one pair": PAIRS[:1], "encoder": PAIRS, "dpo": PAIRS},
}
IN_BF16 = {  # each has its settings, and its model
    "bf16": ({}, "gpt2", {}),
    "bf16 lora": ({**CASES["lora"][0], "ppo.critic": "shared"}, "qwen3", {}),
    "bf16 experts": ({"ppo.critic": "shared"}, "mixtral", {"num_key_value_heads": 2, "num_local_experts": 2}),
}
QUICK = {*IN_BF16, "plain", "lora", "one learner has no rows", "shared critic", "gspo", "sft", "reward model", "dpo"}
QUICK |= {"rate found"}


def each_of(cases):
    return pytest.mark.parametrize(
        "case", [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in cases]
    )


def figures(step):
    return {name: value for name, value in asdict(step).items() if value is not None}


@pytest.fixture(scope="module")
def results(request, task, tmp_path_factory):
    """Of the selected tests' cases alone, as each takes seconds."""
    tests = [test for test in request.session.items if test.path == request.path and "case" in test.fixturenames]
    selected = {"plain", *(test.callspec.params["case"] for test in tests)}
    with patch.object(PPOSettings, "usual_lrs", (0.05, 0.05)):  # so that `auto` has to halve it
        work = {
            name: (plan_of(changed(task, BASE), changes).learner, made_up_batch(lengths, samples))
            for name, (changes, lengths, samples) in CASES.items()
        }
    untied = find_model(str(save_causal(tmp_path_factory.mktemp("untied"), "llama")))
    model, engine = work["plain"][0].model, work["plain"][0].engine
    tasks = [SFT(model, 64), RewardModelTraining(model, 64, 0.1, 0.5, 0), RewardModelTraining(untied, 64, 0.1, 0.5, 0)]
    tasks.append(RewardModelTraining(find_model(str(save_bert(tmp_path_factory.mktemp("bert")))), 64, 0.1, 0, 0))
    tasks.append(DPO(model, 64, 0.5, "sigmoid"))
    for name, objective in zip(SUPERVISED, tasks, strict=True):
        samples = [sample for row in SUPERVISED[name] for sample in objective.encoder()(row)[0]]
        work[name] = SupervisedSpec(engine, objective), as_sides(samples) if name == "dpo" else samples
    for name, (changes, family, options) in IN_BF16.items():
        folder = save_causal(tmp_path_factory.mktemp(family), family, **options)
        # Each response runs alone, so that one learner rounds the same sums as two.
        plan = plan_of(changed(task, BASE), changes | {"model": str(folder), "learner.microbatch_tokens": 1})
        work[name] = plan.learner, made_up_batch(UNEVEN)
    work = {name: job for name, job in work.items() if name in selected}

    def result(name, *place):
        learner = as_one_of(work[name][0], *place, "bf16" if name in IN_BF16 else "fp32")
        seen = dtypes_in_use(learner)
        return *gradients_and_update(learner, work[name][1]), seen

    runs = [(name, shards) for name, shards in product(work, (False, True)) if shards or name not in IN_BF16]
    ranks = on_two_ranks(
        lambda rank: {(name, shards): result(name, rank, 2, shards) for name, shards in runs},
        tmp_path_factory.mktemp("ranks"),
    )
    return ranks, {name: result(name, 0, 1, False) for name in work}


@pytest.mark.parametrize("shards", [False, True], ids=["replicated", "sharded"])
@each_of(CASES)
def test_two_learners_have_the_gradients_steps_and_weights_of_one(results, case, shards):
    ranks, alone = results
    expected_gradients, expected, expected_weights, _ = alone[case]
    for gradients, update, weights, _ in (rank[case, shards] for rank in ranks):
        torch.testing.assert_close(gradients, expected_gradients, atol=2e-6, rtol=1e-4)
        assert list(map(figures, update.steps)) == [
            pytest.approx(figures(step), rel=1e-3, abs=1e-5) for step in expected.steps
        ]
        torch.testing.assert_close(weights, expected_weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shards", [False, True], ids=["replicated", "sharded"])
@each_of(SUPERVISED)
def test_two_learners_do_the_supervised_step_of_one(results, case, shards):
    ranks, alone = results
    expected_gradients, expected, expected_weights, _ = alone[case]
    for gradients, metrics, weights, _ in (rank[case, shards] for rank in ranks):
        torch.testing.assert_close(gradients, expected_gradients, atol=2e-6, rtol=1e-4)
        assert metrics == pytest.approx(expected, rel=1e-4, abs=1e-6)  # DPO's margin is a gap of long fp32 sums
        torch.testing.assert_close(weights, expected_weights, atol=2e-5, rtol=0)


@each_of(IN_BF16)
def test_sharded_learners_gather_matrices_in_bf16_and_round_nothing_that_one_learner_does_not(results, case):
    ranks, alone = results
    expected_gradients, expected, _, held_alone = alone[case]
    matrices = {name for name in held_alone if re.search(r"(attn|mlp)\..*(proj|attn|fc)(\..*weight)?$", name)}
    assert matrices
    for gradients, update, weights, held in (rank[case, True] for rank in ranks):
        assert held == held_alone | dict.fromkeys(matrices, torch.bfloat16)
        torch.testing.assert_close(gradients, expected_gradients, atol=2e-6, rtol=1e-4)
        assert figures(update.steps[0]) == pytest.approx(figures(expected.steps[0]), rel=1e-4, abs=1e-6)
        assert {tensor.dtype for tensor in (*gradients.values(), *weights.values())} == {torch.float32}


def test_the_cases_clip_and_leave_their_epochs_early(results):
    steps = results[1]["plain"][1].steps
    assert (len(steps) < 8, steps[0].grad_norm > 0.1) == (True, True)


@pytest.mark.parametrize("seed", range(20))
def test_every_row_goes_to_one_learner_and_tokens_are_shared_evenly(seed):
    rng = np.random.default_rng(seed)
    tokens, count = rng.integers(1, 50, size=rng.integers(1, 30)), int(rng.integers(1, 6))
    shares = [tokens[rows] for rows in balanced(tokens, count)]
    assert (len(shares), np.concatenate(shares).tolist()) == (count, tokens.tolist())
    assert all(abs(share.sum() - tokens.sum() / count) <= tokens.max() for share in shares)


@pytest.mark.slow
def test_each_of_two_sharded_learners_holds_about_half_of_distilgpt2s_state(task, tmp_path):
    spec, batch = (
        plan_of(task, {"model": "distilbert/distilgpt2", "ppo.epochs": 1}).learner,
        made_up_batch([2, 3, 2, 1]),
    )
    halves = on_two_ranks(lambda rank: state_bytes(as_one_of(spec, rank, 2, True), batch), tmp_path)
    one = state_bytes(as_one_of(spec, 0, 1, False), batch)
    print(f"one learner: {one / 2**20:.0f} MiB; each of two: {[round(half / 2**20) for half in halves]}")
    assert max(halves) <= 0.6 * one
