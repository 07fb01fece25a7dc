"""Cut a batch into forward passes of bounded size, so that each prompt is read once."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import numpy as np

from ..storage.samples import Sample
from .trunk import Trunk


def token_costs(samples: Sequence[Sample], share_prompts: bool, together: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """For each run of `together` samples: its tokens, and how many of them it saves by following the run before."""
    prompts = [sample.prompt.tobytes() for sample in samples]
    repeats = [False, *(share_prompts and one == other for one, other in pairwise(prompts))]
    saved = (np.array([len(sample.prompt) for sample in samples]) * repeats).reshape(-1, together)
    tokens = np.array([sample.tokens for sample in samples]).reshape(-1, together)
    return tokens.sum(1) - saved[:, 1:].sum(1), saved[:, 0]


def microbatches(tokens: Sequence[int] | np.ndarray, budget: int) -> Iterator[slice]:
    """Cut consecutive items into runs of at most `budget` tokens. A longer item runs alone."""
    start = total = 0
    for index, length in enumerate(tokens):
        if total and total + length > budget:
            yield slice(start, index)
            start, total = index, 0
        total += length
    if start < len(tokens):
        yield slice(start, len(tokens))


def grouped_passes(tokens: np.ndarray, saved: np.ndarray, budget: int) -> Iterator[list[slice]]:
    """From `token_costs`. Each list is one pass over whole groups, or the passes of a group that needs several.

    A group that runs alone has the whole budget for its responses, beside its prompt.
    """
    edges = [index for index in range(len(tokens)) if not (index and saved[index])] + [len(tokens)]
    costs = [tokens[start:stop].sum() - saved[start + 1 : stop].sum() for start, stop in pairwise(edges)]
    for groups in microbatches(costs, budget):
        start, stop = edges[groups.start], edges[groups.stop]
        if groups.stop - groups.start > 1 or stop - start == 1:
            yield [slice(start, stop)]
        else:
            cuts = microbatches(tokens[start:stop] - saved[start + 1], budget)
            yield [slice(start + cut.start, start + cut.stop) for cut in cuts]


def reading_once(trunk: Trunk | None, prompt: np.ndarray, passes: int) -> AbstractContextManager[None]:
    """Surrounds one list of `grouped_passes`."""
    return trunk.holding(prompt) if trunk and trunk.holds_prompts and passes > 1 and len(prompt) > 1 else nullcontext()
