"""DAPO's dynamic sampling: groups whose rewards tie teach nothing, so further prompts take their places."""

import math
from collections.abc import Callable

import numpy as np

from ...storage.trajectories import Batch, Trajectories


def with_ties_replaced(
    first: Trajectories, further: Callable[[range], Trajectories], rounds: int, others: int = 0
) -> Batch:
    """`further` samples the groups of some new rows. Each round asks for as many as should fill the batch.

    That is one batch at most, and depends on the scores alone. Tied groups that are not replaced in time stay.
    Rewards are compared as they were given: penalties and β, which the learner's `Ties` weighs, pick no prompt.
    `others` is how many rows the other tasks have taken so far.
    """
    if not rounds:
        return Batch(first, first)
    wanted = rows = len(np.unique(first.rows()))
    everything = first
    for _ in range(rounds):
        if (untied := rows - len(everything.tied_rows())) >= wanted:
            break
        count = min(math.ceil((wanted - untied) * rows / untied), wanted) if untied else wanted
        everything = Trajectories.join([everything, further(range(others + rows, others + rows + count))])
        rows += count
    numbers = np.unique(everything.rows())
    untied_first = numbers[np.argsort(np.isin(numbers, everything.tied_rows()), kind="stable")]
    return Batch(first, everything.where(np.isin(everything.rows(), untied_first[:wanted])), rows - wanted)
