"""The addition task: `a+b=` for a and b below 50, a tiny model to learn it, and its datasets."""

import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from ..storage.files import write_file

OPERANDS = 50
HELD_OUT = 400
LETTERS = "0123456789+="
END = "<end>"

Problem = tuple[int, int]
Mistake = Literal["random", "near", "garbled"]


@dataclass(frozen=True)
class Problems:
    training: list[Problem]
    held_out: list[Problem]


def split_problems(seed: int) -> Problems:
    problems = [(a, b) for a, b in product(range(OPERANDS), repeat=2)]
    random.Random(seed).shuffle(problems)
    return Problems(problems[HELD_OUT:], problems[:HELD_OUT])


def save_untrained_model(folder: Path, seed: int) -> Path:
    """With one token per character."""
    vocabulary = {token: index for index, token in enumerate([*LETTERS, END])}
    characters = Tokenizer(models.BPE(vocabulary, merges=[]))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token=END, pad_token=END)
    return save_untrained_gpt2(folder, tokenizer, 16, seed)


def save_untrained_gpt2(folder: Path, tokenizer: PreTrainedTokenizerFast, positions: int, seed: int) -> Path:
    """An ordinary Hugging Face folder: 2 layers, 64 wide."""
    tokenizer.save_pretrained(folder)
    sizes: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "n_positions": positions,
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
    }
    config = GPT2Config(**sizes, bos_token_id=None, initializer_range=0.1)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def questions(problems: Iterable[Problem]) -> list[dict[str, str]]:
    """These serve as prompts and as demonstrations."""
    return [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a, b in problems]


def pairs(problems: Iterable[Problem], mistake: Mistake, rng: random.Random) -> list[dict[str, str]]:
    """The right sum against any other that could occur, one that is off by one, or a text with a slip in it."""

    def wrong(total: int) -> str:
        options = map(str, (abs(total - 1), total + 1) if mistake == "near" else range(2 * OPERANDS - 1))
        if mistake == "garbled":
            right, other = str(total), rng.choice(LETTERS)
            options = ["=", right[:-1] or "+", right + other, right[:-1] + other, rng.choice(LETTERS) + right[1:]]
        return rng.choice([option for option in options if option != str(total)])

    return [{"prompt": f"{a}+{b}=", "chosen": str(a + b), "rejected": wrong(a + b)} for a, b in problems]


def save_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    write_file(path, "".join(json.dumps(row) + "\n" for row in rows))
    return path
