"""RLHF from start to end: SFT, a reward model from people's ratings, and PPO with the KL leash and without.

python examples/rlhf.py [RATINGS.tsv]

A chat model learns to review a film kindly, in one sentence with a given word. Run it again to resume. The sentences
are Pang and Lee's, and the ratings Hutto and Gilbert's (2014, MIT licence). Without an argument, they are downloaded.
"""

import json
import logging
import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import permutations
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from kleash.api import Run, evaluate, resume, sft, train, train_reward

RATINGS = (
    "https://raw.githubusercontent.com/cjhutto/vaderSentiment/f2df519bfb73b00043750950f966707b822ac9bd"
    "/additional_resources/hutto_ICWSM_2014/movieReviewSnippets_GroundTruth.txt"
)
MODEL, OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("runs/rlhf")


def main(ratings: str) -> None:
    data = write_data(ratings)
    tuned = stage(sft, "sft", model=MODEL, data=data["reviews"], lora={"rank": 16}, lr=1e-3)
    reward = stage(train_reward, "reward", model="sentence-transformers/all-MiniLM-L6-v2", data=data["pairs"])
    for name, beta in (("leash", 0.3), ("no-leash", 0)):
        run = stage(
            train,
            name,
            model=tuned.path,
            prompts=data["prompts"],
            reward=reward.path,
            judge=f"{__file__}:is_kind_and_has_the_word",
            iterations=20,
            kl={"beta": beta},
            lora={"rank": 16},
            rollout={"max_new_tokens": 16},
            ppo={"critic": "shared"},
            eval={"prompts": data["held-out"], "samples": 2},
        )
        gain = evaluate(run).summary["difference"]["judge"]
        print(
            "{}: {}. The judge's gain is {mean:+.2f} ({low:+.2f} to {high:+.2f}).".format(
                name, run.summary["verdict"], **gain
            )
        )


def stage(command: Callable[..., Run], name: str, **settings: Any) -> Run:
    return resume(OUT / name) if (OUT / name).exists() else command(out=OUT / name, **settings)


def is_kind_and_has_the_word(completions: list[str], word: list[str]) -> list[float]:
    """The judge, which is never trained on. People rated only kindness, so the reward model ignores the word."""
    rows = zip(completions, word, classifier()(completions), strict=True)
    return [float(asked in words_of(text) and mark["label"] == "POSITIVE") for text, asked, mark in rows]


@cache
def classifier() -> Any:
    from transformers import pipeline

    return pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", device="cpu")


def words_of(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{5,}", text.lower()))


def ask(word: str) -> dict[str, str]:
    return {"prompt": f'Review a film in one sentence, with the word "{word}".', "word": word}


def write_data(ratings: str) -> dict[str, Path]:
    """Each line has an id, a mean rating from -4 to 4, and a sentence. No stage trains on a held-out prompt."""
    rating, with_word = {}, defaultdict(list)
    for line in filter(str.strip, ratings.splitlines()):
        _, mean, *sentence = line.split()
        if len(sentence) <= 14 and (text := " ".join(sentence)) not in rating:
            rating[text] = float(mean)
            for word in words_of(text):
                with_word[word].append(text)
    rng = random.Random(0)
    words = sorted(word for word, texts in with_word.items() if len(texts) >= 3)
    rng.shuffle(words)
    held_out, prompts, pairs = list(map(ask, words[:128])), list(map(ask, words[128:])), []
    for row in prompts:
        apart = [
            (one, other) for one, other in permutations(with_word[row["word"]], 2) if rating[one] - rating[other] >= 2
        ]
        pairs += [row | {"chosen": one, "rejected": other} for one, other in rng.sample(apart, min(len(apart), 6))]
    short = ((text, sorted(words_of(text) - set(words[:128]))) for text in rating if len(text.split()) <= 9)
    reviews = [ask(rng.choice(usable)) | {"completion": text} for text, usable in short if usable]
    OUT.mkdir(parents=True, exist_ok=True)
    tables = {"reviews": reviews, "pairs": pairs, "prompts": prompts, "held-out": held_out}
    for name, rows in tables.items():
        (OUT / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {name: OUT / f"{name}.jsonl" for name in tables}


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kleash").setLevel(logging.INFO)  # show progress
    main((Path(sys.argv[1]).read_bytes() if sys.argv[1:] else urlopen(RATINGS).read()).decode("utf-8-sig"))
