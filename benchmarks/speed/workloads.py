"""The work that is timed, and the arithmetic that it needs."""

import os
import random
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from job import SOLVABLE, UNUSED_TOKEN, Job
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from kleash.models.parts import layers_of

MODEL, CHAT_MODEL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_NEVER_WRITTEN = {MODEL: UNUSED_TOKEN, CHAT_MODEL: "<empty_output>"}


def w1(folder: Path) -> Job:
    """distilgpt2 as all four models; 32 prompts of 8 to 32 tokens; 24 new tokens; 4 epochs of 2 minibatches."""
    prompts = _prompts([8 + round(24 * row / 31) for row in range(32)])
    return Job(_policy(folder), _reward_model(folder), prompts, 32, 24, epochs=4, minibatches=2, iterations=2)


def grpo(folder: Path) -> Job:
    """8 prompts of 128 tokens, 4 responses of 16 to each, and one optimiser step."""
    job = Job(_policy(folder), None, _prompts([128] * 8), 32, 16, epochs=1, minibatches=1, iterations=4, samples=4)
    return replace(job, settings={"ppo.advantage": "grpo"})


def c1(folder: Path) -> Job:
    """4 prompts as long as GSM8K's first questions in the chat template, and 8 responses of 128 tokens to each."""
    return _chat(folder, [24, 72, 32, 63, 41], 128, microbatch=4)


def c2(folder: Path) -> Job:
    """2 such prompts, which open with the same five worked examples, and 8 responses of 64 tokens to each."""
    return _chat(folder, [1064, 72, 32], 64, microbatch=2)


def sparse(job: Job) -> Job:
    """Only the first prompt's responses get a reward."""
    first, *others = job.prompts
    return replace(job, prompts=[first[: first.rindex(" ")] + SOLVABLE, *others], function="rarely")


def _chat(folder: Path, lengths: list[int], new_tokens: int, microbatch: int) -> Job:
    """GRPO with no KL term and one optimiser step. The first length is of what all prompts open with.

    `microbatch` is the size at which TRL's passes are fastest.
    """
    opening, *questions = _prompts(lengths, CHAT_MODEL)
    prompts = [opening + question for question in questions]
    job = Job(_policy(folder, CHAT_MODEL), None, prompts, 8 * len(prompts), new_tokens, 1, 1, iterations=2)
    return replace(job, samples=8, lr=1e-6, beta=0, microbatch=microbatch, settings={"algorithm": "grpo", "kl.beta": 0})


def needed_flops(job: Job) -> float:
    """The matrix products of one iteration: no padding, the head at responses only, and no token twice."""
    trunk, policy = forward_flops(job)
    has_own_critic = job.samples == 1 and job.settings.get("ppo.critic") != "shared"
    critic = trunk if has_own_critic else 0
    sampling_and_scoring = (2 if job.beta else 1) * policy + critic + (trunk if job.reward else 0)
    trained = forward_flops(replace(job, prompts=job.prompts[:1], batch_size=job.samples))[1]
    return sampling_and_scoring + 3 * job.epochs * (trained if job.function == "rarely" else policy + critic)


def forward_flops(job: Job) -> tuple[float, float]:
    """Of one pass over a batch: without the head, and with it."""
    config, tokenizer = AutoConfig.from_pretrained(job.model), AutoTokenizer.from_pretrained(job.model)
    with torch.device("meta"):
        layers = layers_of(AutoModelForCausalLM.from_config(config))
    weights = sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.ndim == 2)
    prompts, new = tokenizer(job.prompts)["input_ids"], job.new_tokens
    lengths, opening = np.array(list(map(len, prompts))), len(os.path.commonprefix(prompts))  # noqa: RUF071
    tokens = opening / job.batch_size + np.mean((lengths - opening) / job.samples + new - 1)
    pairs = np.mean((lengths**2 - opening**2) / 2 / job.samples + new * (lengths + new / 2))
    pairs += opening**2 / 2 / job.batch_size
    trunk = job.batch_size * float(2 * weights * tokens + 4 * len(layers) * config.hidden_size * pairs)
    return trunk, trunk + job.batch_size * 2 * config.hidden_size * config.vocab_size * new


def _prompts(lengths: list[int], model: str = MODEL) -> list[str]:
    """Texts of exactly these many tokens."""
    tokenizer, rng = AutoTokenizer.from_pretrained(model), random.Random(0)
    words = [tokenizer.decode(token) for token in range(1000, 3000)]
    words = [word for word in words if re.fullmatch(" [a-z]+", word) and len(tokenizer.encode(word)) == 1]
    return ["".join(rng.choices(words, k=length)) for length in lengths]


def _policy(folder: Path, name: str = MODEL) -> str:
    """With a stop token that it never writes and no template, so that every trainer makes the same tokens."""
    if not (path := folder / Path(name).name).exists():
        tokenizer = AutoTokenizer.from_pretrained(name, eos_token=_NEVER_WRITTEN[name], pad_token=_NEVER_WRITTEN[name])
        tokenizer.chat_template = None
        model = AutoModelForCausalLM.from_pretrained(name, eos_token_id=tokenizer.eos_token_id, dtype=torch.float32)
        model.generation_config.eos_token_id = tokenizer.eos_token_id
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)
    return str(path)


def _reward_model(folder: Path) -> str:
    """Its head is random: the time doesn't depend on what it likes."""
    if not (path := folder / "reward").exists():
        torch.manual_seed(0)
        AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).save_pretrained(path)
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(path)
    return str(path)
