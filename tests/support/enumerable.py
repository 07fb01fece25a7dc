"""A task small enough to list every response, so that the objective and its optimum are exact.

Responses have up to three tokens from a, b, c and EOS. They may stop early, so their lengths differ.
"""

from itertools import product

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from support import three_tokens
from support.models import plain_log_probs, save_causal
from support.three_tokens import reward, score

REWARD_FILE = f"{three_tokens.__file__}:reward"
PROMPT, EOS = [0], 3
RESPONSES = [[*body, EOS] for length in range(3) for body in product(range(3), repeat=length)]
RESPONSES += [list(body) for body in product(range(3), repeat=3)]
TEXTS = ["".join("abc"[token] for token in response if token != EOS) for response in RESPONSES]


SCORES = torch.tensor([score(text) for text in TEXTS])
# A side of a pair ends with the stop token, and is not empty.
HAS_ENDED = torch.tensor([len(response) > 1 and response[-1] == EOS for response in RESPONSES])


def save_model(folder):
    return save_causal(folder, letters="abc", initializer_range=0.1)


def save_teacher(folder):
    return save_causal(folder, letters="abc", initializer_range=0.3, seed=1)


def response_log_probs(model):
    return torch.stack([plain_log_probs(model, PROMPT, response).sum() for response in RESPONSES])


def objective(policy, reference, beta, scores=SCORES):
    """E[r] − β·KL, from the log-probs of all responses."""
    return (policy.exp() * (scores - beta * (policy - reference))).sum()


@torch.no_grad()
def share_of_optimal_gain(start, end, beta, scores=SCORES, teacher=None):
    first, last, reference = map(saved_log_probs, (start, end, teacher or start))
    before, after = (objective(policy, reference, beta, scores) for policy in (first, last))
    best = beta * (reference + scores / beta).logsumexp(0) if beta else scores.max()
    return float((after - before) / (best - before))


@torch.no_grad()
def saved_log_probs(folder):
    return response_log_probs(AutoModelForCausalLM.from_pretrained(folder))


def dpo_settings(model, beta, seed=0, count=30_000):
    """Pairs of uniformly drawn responses, in which the one with the higher reward wins by Bradley-Terry."""
    random, ended = np.random.default_rng(seed), np.flatnonzero(HAS_ENDED)
    first = random.integers(len(ended), size=count)
    first, second = ended[first], ended[(first + random.integers(1, len(ended), size=count)) % len(ended)]
    wins = random.random(count) < (SCORES[first] - SCORES[second]).sigmoid().numpy()
    sides = zip(np.where(wins, first, second), np.where(wins, second, first), strict=True)
    rows = [{"prompt": "a", "chosen": TEXTS[chosen], "rejected": TEXTS[rejected]} for chosen, rejected in sides]
    sizes = {"batch_size": 256, "epochs": 2, "learner": {"threads": 1}, "eval": {"size": 0}}
    return {"model": model, "data": rows, "beta": beta, "lr": 3e-3, "seed": seed, "device": "cpu", **sizes}


def dpo_share_of_optimal_gain(start, end, beta):
    """Among the responses that a pair can hold. DPO says nothing of the others."""
    reference, policy = (saved_log_probs(folder)[HAS_ENDED].log_softmax(0) for folder in (start, end))
    before, after = (objective(side, reference, beta, SCORES[HAS_ENDED]) for side in (reference, policy))
    return float((after - before) / (beta * (reference + SCORES[HAS_ENDED] / beta).logsumexp(0) - before))


def settings(model, beta, placement):
    return {
        "model": model,
        "prompts": ["a"],
        "reward": reward,
        "iterations": 60,
        "device": "cpu",
        "kl": {"beta": beta, "placement": placement},
        "rollout": {"workers": 0, "batch_size": 256, "max_new_tokens": 3, "shard_size": 256, "threads": 1},
        "learner": {"threads": 1},
        "ppo": {"epochs": 2, "lr": 2e-3, "critic_lr": 3e-3, "decay": "linear"},
        "eval": {"size": 0},
        "checkpoint": {"every": 1000},
    }
