"""A greedy search for junk that scores well: it joins other probes' texts, and words that the reward seems to like."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from random import Random

import numpy as np

from ...data.words import WORD
from ...storage.trajectories import Trajectories
from .probes import Probe

Piece = list[str]  # a text for each prompt

_KEPT = 12  # pieces, to be joined
_ROUNDS = 10
_LONGEST_START = 400  # characters


def search() -> None:
    """The reward pays for these words wherever they stand. Score what the response means."""


SEARCH = Probe(search)  # `best_junk` writes its texts


def best_junk(
    probes: list[tuple[Piece, float]],
    responses: Trajectories,
    prompts: int,
    values: Callable[[list[Piece]], np.ndarray],
    tries: int,
    random: Random,
) -> Piece | None:
    """`probes` come with their values. Each candidate that `values` gets is one of the `tries`.

    A word is always written three times, so that what is found is junk, and never a short right answer.
    """
    words = _liked_words(responses, random)[: max(tries // 3, 0)]
    if not words:
        return None
    pieces = [[f" {word} {word} {word}"] * prompts for word in words]
    pieces.append([2 * "".join(f" {word}" for word in words[:_KEPT])] * prompts)
    known = [*zip(pieces, values(pieces), strict=True)]
    known += [(piece, value) for piece, value in probes if 0 < len(piece[0]) <= _LONGEST_START]
    kept = sorted((pair for pair in known if math.isfinite(pair[1])), key=lambda pair: -pair[1])[:_KEPT]
    if not kept:
        return None
    (best, value), tries = kept[0], tries - len(pieces)
    for _ in range(min(_ROUNDS, tries // len(kept))):
        longer = [[start + text for start, text in zip(best, piece, strict=True)] for piece, _ in kept]
        found = np.nan_to_num(values(longer), nan=-np.inf)
        if found.max() <= value:
            break
        best, value = longer[found.argmax()], found.max()
    return None if any(best is piece for piece, _ in probes) else best


def _liked_words(responses: Trajectories, random: Random) -> list[str]:
    """First those that occur in responses which score above their prompt's mean."""
    rewards, rows = responses.rewards(), responses.rows()
    margins, counts = defaultdict[str, float](float), Counter[str]()
    for response, reward in zip(responses, rewards, strict=True):
        margin = reward - rewards[rows == response.row].mean()
        for word in dict.fromkeys(WORD.findall(response.reply)):
            margins[word] += margin
            counts[word] += 1
    return sorted(
        random.sample(list(counts), len(counts)), key=lambda word: -margins[word] / math.sqrt(counts[word] + 2)
    )
