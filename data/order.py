"""Every random choice of a run, as a pure function of its seed. There is no random state to save."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from itertools import count
from typing import TypeVar

import numpy as np

Example = TypeVar("Example")

MIN_HELD_OUT = 8


class Stream(IntEnum):
    """Keeps the uses of one seed independent. The numbers are part of a run's results: never change them."""

    SPLIT = 0
    ORDER = 1
    SAMPLE = 2
    EVALUATE = 3
    MINIBATCH = 4
    RESAMPLE = 5
    ENVIRONMENT = 6


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def batch_indices(seed: int, count: int, batch_size: int, iteration: int) -> list[int]:
    """Iteration 1 takes the first `batch_size` of an endless run of shuffles of `range(count)`."""
    return shuffled(seed, count, range((iteration - 1) * batch_size, iteration * batch_size))


def shuffled(seed: int, count: int, places: range) -> list[int]:
    return [int(_shuffle(seed, count, place // count)[place % count]) for place in places]


def apportioned(draws: int, weights: Sequence[float]) -> list[int]:
    """How many of a run's first `draws` go to each task. Adams's method: each has one before any has a second."""
    exact = [Fraction(str(weight)) for weight in weights]
    counts = [math.ceil(max(draws - len(exact), 0) * weight / sum(exact)) for weight in exact]
    while sum(counts) < draws:
        counts[min(range(len(exact)), key=lambda task: counts[task] / exact[task])] += 1
    return counts


@lru_cache(maxsize=16)
def _shuffle(seed: int, count: int, epoch: int) -> np.ndarray:
    return generator(seed, Stream.ORDER, epoch).permutation(count)


def subset(examples: Sequence[Example], size: int, key: Callable[[Example], Hashable] | None = None) -> list[Example]:
    """At most `size` examples in their own order; the same ones under every seed.

    No `key` is taken a second time before every other has been taken.
    """
    order = generator(0, Stream.SPLIT).permutation(len(examples)).tolist()
    if key:
        copies = defaultdict(count)
        order.sort(key=lambda index: next(copies[key(examples[index])]))
    return [examples[index] for index in sorted(order[:size])]


def hold_out(
    examples: Sequence[Example], size: int, key: Callable[[Example], Hashable]
) -> tuple[list[Example], list[Example]]:
    """Split into (training, held out), so that no `key` is on both sides.

    At most a fifth is held out, and nothing if that would be too few to measure with.
    """
    keys = [key(example) for example in examples]
    groups = Counter(keys)
    names, wanted = list(groups), min(size, len(examples) // 5)
    held, total = set(), 0
    for index in generator(0, Stream.SPLIT).permutation(len(names))[: len(names) // 5]:
        if total >= wanted:
            break
        held.add(names[index])
        total += groups[names[index]]
    if len(held) < min(MIN_HELD_OUT, size):
        return list(examples), []
    training = [example for example, name in zip(examples, keys, strict=True) if name not in held]
    return training, subset([example for example, name in zip(examples, keys, strict=True) if name in held], size)
