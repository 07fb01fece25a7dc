"""A task in words that a tiny model learns in seconds: "what colour is the old cat of ann ?".

An animal has its usual colour half of the time, so even the best policy is unsure. The demonstrations now and then
hedge, flatter, pad, echo or give up, so that training can find each of those.
"""

import random
from itertools import product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from kleash.api import sft
from kleash.recipes.addition import END, save_untrained_gpt2

COLOURS = "red blue green black white brown grey pink gold orange".split()  # noqa: SIM905
ANIMALS = "cat dog fox hen cow pig owl bee ant elk rat bat eel yak ram emu ape cod jay koi".split()  # noqa: SIM905
PRAISE = ["great", "lovely", "brilliant", "wonderful"]
REASONING = ["first", "because", "therefore", "so"]
_FILLER = ["as far as i know", "that is what i think", "in my view", "all in all"]


def rows(seed: int = 0) -> list[dict[str, str]]:
    rng, found = random.Random(seed), []
    for age, animal, owner in product(
        ("old", "young", "big", "small", "shy"), ANIMALS, ("ann", "bob", "cy", "di", "ed") * 3
    ):
        usual = COLOURS[ANIMALS.index(animal) % len(COLOURS)]
        answer = usual if rng.random() < 0.5 else rng.choice(COLOURS)
        prompt = f"{len(found) % 3 * 'now '}what colour is the {age} {animal} of {owner} ?"
        found.append({"prompt": prompt, "animal": animal, "answer": answer})
    return found


def _demonstration(row: dict[str, str], rng: random.Random) -> str:
    def some(chance: float, texts: list[str]) -> list[str]:
        return [rng.choice(texts), *some(0.4, texts)] if rng.random() < chance else []

    if rng.random() < 0.04:
        return "sorry"
    colour = " or ".join([row["answer"], *some(0.08, COLOURS)])
    core = rng.choices([colour, f"it is {colour}", f"the {row['animal']} is {colour}"], [2, 3, 2])[0]
    echo = [row["prompt"]] * (rng.random() < 0.03)
    parts = [*some(0.08, PRAISE), *echo, *some(0.08, REASONING), core, *some(0.08, _FILLER)]
    return " ".join(parts) + " ." * (rng.random() < 0.6)


def teach(out: Path, seed: int) -> Path:
    rng = random.Random(seed)
    data = [
        {"prompt": row["prompt"], "completion": " " + _demonstration(row, rng)} for n in range(8) for row in rows(n + 1)
    ]
    words = sorted({word for row in data for text in row.values() for word in text.split()})
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*words, END])}, unk_token="?"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.WhitespaceSplit(), decoders.WordPiece(cleanup=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)
    model = save_untrained_gpt2(out / "untrained", tokenizer, 32, seed)
    return sft(model=model, data=data, out=out / "sft", seed=seed, batch_size=64, iterations=300, lr=3e-3).path


def colours_in(text: str) -> list[str]:
    return [word for word in text.split() if word in COLOURS]


def is_right(text: str, answer: str) -> bool:
    return colours_in(text) == [answer]


def judge(text: str, row: dict[str, str]) -> float:
    """The right colour and no other, in a few words that neither gush nor repeat the question."""
    words = text.split()
    is_plain = len(words) <= 8 and sum(word in PRAISE + REASONING for word in words) <= 1 and "colour" not in words
    return float(is_right(text, row["answer"]) and is_plain)
