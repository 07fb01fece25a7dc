"""Cut a batch into forward passes of bounded size, so that each prompt is read once."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import numpy as np

from ..storage.meter import counted
from ..storage.samples import Sample
from .attention import SEEN_TOKENS_PER_TOKEN
from .trunk import Trunk

_WORTH_A_PASS = 1 / 4  # of a pass's tokens: what reading an opening apart must save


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


class Passes:
    """A batch's passes in one process. A prompt is read once, and so are the tokens that all prompts open with."""

    def __init__(self, samples: Sequence[Sample], budget: int, together: int, trunk: Trunk | None) -> None:
        self._samples, self._together, self._trunk = samples, together, trunk if trunk and trunk.holds_prompts else None
        tokens, saved = token_costs(samples, bool(trunk and trunk.shares_prompts), together)
        # A prompt's last token stays with its rows, since its output is wanted.
        shortest = min(len(sample.prompt) for sample in samples) - 1
        starts = np.stack([sample.prompt[: max(shortest, 0)] for sample in samples])
        alike, repeats = int((starts == starts[0]).all(0).cumprod().sum()), np.count_nonzero(saved[1:] == 0)
        self._opening = alike if self._trunk and alike * repeats >= budget * _WORTH_A_PASS else 0
        copies = self._opening // SEEN_TOKENS_PER_TOKEN if trunk and trunk.kernels and trunk.kernels.copies_keys else 0
        tokens = tokens - self._opening + together * copies
        self._runs = list(grouped_passes(tokens, np.maximum(saved - self._opening, 0), budget))

    def __iter__(self) -> Iterator[slice]:
        """Each pass's samples. Its backward pass, if any, must be over before the next is asked for."""
        with self._holding(self._samples[0].prompt[: self._opening], 0):
            for cuts in counted(self._runs, len(self._runs)):
                prompt = self._samples[cuts[0].start * self._together].prompt
                with self._holding(prompt[: -1 if len(cuts) > 1 else 0], self._opening):
                    for cut in counted(cuts, len(cuts)):
                        yield slice(cut.start * self._together, cut.stop * self._together)

    def _holding(self, opening: np.ndarray, held: int) -> AbstractContextManager[None]:
        return self._trunk.holding(opening) if self._trunk and len(opening) > held else nullcontext()
