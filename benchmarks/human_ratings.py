"""Train a reward model on people's ratings of film reviews, then check PPO against it with an independent judge.

python benchmarks/human_ratings.py RATINGS.tsv PROMPTS OUT

RATINGS.tsv has an id, a mean rating from -4 to 4 and a sentence on each line, as movieReviewSnippets_GroundTruth.txt
in cjhutto/vaderSentiment does (ratings by Hutto and Gilbert 2014, sentences from Pang and Lee).
"""

import random
import sys
from pathlib import Path

from kleash.api import train, train_reward
from kleash.cli.terminal import showing_progress

Rated = list[tuple[str, float]]


def pairs(sentences: Rated, count: int, rng: random.Random) -> list[dict[str, str]]:
    """Random pairs whose ratings are at least 2 points apart."""
    made: list[dict[str, str]] = []
    while len(made) < count:
        (better, high), (worse, low) = rng.sample(sentences, 2)
        if high - low >= 2:
            made.append({"chosen": better, "rejected": worse})
    return made


def main(ratings: Path, prompts: Path, out: Path) -> None:
    cells = (line.split("\t", 2) for line in ratings.read_text().splitlines())
    sentences = list({text: float(rating) for _, rating, text in cells}.items())
    rng = random.Random(0)
    rng.shuffle(sentences)
    held_out, training = sentences[:2000], sentences[2000:]  # so no sentence is in both
    reward = train_reward(
        model="distilbert/distilgpt2",
        data=pairs(training, 1600, rng),
        eval={"data": pairs(held_out, 500, rng), "size": 500, "every": 1000},
        out=out / "reward",
    )
    print("held-out pairwise accuracy:", reward.summary["end"]["pairwise_accuracy"])
    run = train(
        model="distilbert/distilgpt2",
        prompts=prompts,
        reward=reward.path,
        judge={"model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "POSITIVE"},
        out=out / "ppo",
        iterations=15,
        kl={"beta": 0.1},
        rollout={"shard_size": 16, "max_new_tokens": 12},
        ppo={"lr": 5e-5},
        eval={"every": 15},
        checkpoint={"every": 15},
    )
    print("before:", run.summary["start"], "\nafter: ", run.summary["end"])


if __name__ == "__main__":
    with showing_progress():
        main(*map(Path, sys.argv[1:4]))
