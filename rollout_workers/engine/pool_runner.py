"""Run the model over a KV pool: a prefill with no padding, and a decode step that a GPU replays as a graph."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...config.train import Sampling
from ...models.attention import SEEN_TOKENS_PER_TOKEN, Layout, Segments
from ...models.compute import to_device
from ...models.cuda.graphs import GraphRecorder, Launch
from ...models.passes import microbatches
from ...models.policy import Policy
from ...models.trunk import ModelInputs
from .generation import Generation
from .kv_pool import KVPool
from .paged_attention import PagedAttention, Reads
from .pages import PAGE_TOKENS, Page
from .sampling import DRAWN, draw
from .scheduler import MAX_ROWS

GPU_STEPS = 16  # between two reads of the device. A row that stops meanwhile runs on, and its extra tokens are dropped
_FEWEST_GRAPH_ROWS = 16
_MOST_GRAPHS = 256


def graph_size(size: int) -> int:
    """Rounded up, so that few shapes occur and their CUDA graphs are used again; if large, by an eighth at most."""
    step = 2 ** max(size.bit_length() - (2 if size <= MAX_ROWS else 4), 0)
    return -(-size // step) * step


class PoolRunner:
    def __init__(
        self,
        policy: Policy,
        sampling: Sampling,
        uses_graphs: bool,
        page_tokens: int = PAGE_TOKENS,
        pool_tokens: int = 0,
    ) -> None:
        """The pool starts with room for `pool_tokens`."""
        assert policy.trunk.kernels
        self._policy, self._sampling, self._kernels = policy, sampling, policy.trunk.kernels
        self._device, self.page_tokens = policy.model.device, page_tokens
        self._pool = KVPool(page_tokens, pool_tokens // page_tokens)
        self._uses_graphs, self._scratch = uses_graphs, Page()
        self._graphs: dict[tuple, tuple[Launch, Tensor]] = {}  # by their inputs' shapes; each with its inputs
        self._recorder: GraphRecorder | None = None
        self._recorded_capacity = 0
        self.most_steps = min(GPU_STEPS, page_tokens) if policy.compute.is_gpu else 1
        # These tensors never move.
        zeros = partial(torch.zeros, device=self._device)
        self._step_number = zeros(1, dtype=torch.long)
        self._draws = zeros(self.most_steps, MAX_ROWS, dtype=torch.float64)
        self._drawn = zeros(self.most_steps, DRAWN, MAX_ROWS, dtype=torch.float64)

    def prefill(self, generations: Sequence[Generation]) -> np.ndarray:
        """Generations with the same tokens are computed once."""
        self._pool.arrange(page for generation in generations for page in generation.pages)
        numbers = defaultdict(list)
        for number, generation in enumerate(generations):
            numbers[tuple(generation.tokens), generation.past].append(number)
        groups = [[generations[number] for number in group] for group in numbers.values()]
        costs = [len(first.tokens) - first.known + first.known // SEEN_TOKENS_PER_TOKEN for first, *_ in groups]
        drawn = []
        for cut in microbatches(costs, self._policy.compute.pass_tokens):
            uniform = np.concatenate([generation.next_draws(1) for group in groups[cut] for generation in group])
            logits, hidden = self._read(groups[cut])
            drawn.append(draw(self._policy, logits, hidden, to_device(uniform, self._device), self._sampling))
        return torch.cat(drawn, 1).cpu().numpy()[None, :, np.concatenate(list(numbers.values())).argsort()]

    def decode(self, generations: Sequence[Generation], steps: int) -> np.ndarray:
        count = len(generations)
        # A graph has a fixed number of rows. The extra ones write into a page that no other row reads.
        extra = graph_size(max(count, _FEWEST_GRAPH_ROWS)) - count if self._uses_graphs else 0
        rows = [generation.pages for generation in generations]
        if extra:
            self._pool.arrange([self._scratch])
        reads = Reads.arranged(self._pool, rows, graph_size if self._uses_graphs else int)
        newest = np.array([(generation.ids[-1], generation.cached_tokens) for generation in generations])
        arrays = [newest, reads.numbers, reads.places]
        if extra:
            fillers = 0, 0, self._scratch.place
            arrays = [np.pad(a, ((0, extra), (0, 0)), constant_values=c) for a, c in zip(arrays, fillers, strict=True)]
        arrays += reads.shelves
        shapes = tuple(array.shape for array in arrays)
        inputs = to_device(np.concatenate([array.ravel() for array in arrays]), self._device)
        draws = np.stack([generation.next_draws(steps) for generation in generations], 1)
        self._draws.zero_()[:steps, :count] = to_device(draws, self._device)
        step = self._replayed(inputs, shapes) if self._uses_graphs else partial(self._decode_step, inputs, shapes)
        self._step_number.zero_()
        for _ in range(steps):
            step()
        return self._drawn[:steps, :, :count].cpu().numpy()

    def rest(self) -> None:
        """Only graphs need the pool to stay, and scoring can use its memory."""
        self._pool.release(memory_too=not self._uses_graphs)
        self._scratch = Page()

    def _decode_step(self, inputs: Tensor, shapes: Sequence[tuple[int, int]]) -> None:
        """Read each row's newest token, and draw the next. Only tensors change from one step to the next."""
        parts = inputs.split([rows * columns for rows, columns in shapes])
        newest, numbers, places, *shelves = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
        (tokens, positions), rows = newest.unbind(1), len(newest)
        targets = places.gather(1, positions[:, None] // self.page_tokens)[:, 0], positions % self.page_tokens
        attend = PagedAttention(positions, numbers, shelves, self._kernels.scores)
        layout = Layout(attend, cache=self._pool.for_decoding(targets), decodes=True)
        output, hidden = self._policy.run(
            input_ids=tokens[None], position_ids=positions[None], layout=layout, use_cache=False
        )
        uniform = self._draws.index_select(0, self._step_number)[0, :rows]
        drawn = draw(self._policy, output.logits[0], hidden[0], uniform, self._sampling)
        is_this_step = torch.arange(self.most_steps, device=self._device) == self._step_number
        self._drawn[..., :rows] = torch.where(is_this_step[:, None, None], drawn, self._drawn[..., :rows])
        tokens.copy_(drawn[0])
        positions += 1
        self._step_number += 1

    def _replayed(self, inputs: Tensor, shapes: tuple) -> Launch:
        if not self._recorder or self._recorded_capacity != self._pool.capacity:  # its tensors have moved
            self._graphs, self._recorder, self._recorded_capacity = {}, GraphRecorder(), self._pool.capacity
        if shapes not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            fixed = inputs.clone()

            def load_inputs() -> None:
                fixed.copy_(inputs)
                self._step_number.zero_()

            self._graphs[shapes] = self._recorder.record(partial(self._decode_step, fixed, shapes), load_inputs), fixed
        launch, its_inputs = self._graphs[shapes]
        its_inputs.copy_(inputs)
        return launch

    def _read(self, groups: Sequence[Sequence[Generation]]) -> tuple[Tensor, Tensor]:
        """Each group has the same tokens. Returns the logits and the hidden state at the end of each generation.

        The tokens that the pool lacks are packed into one row, and those that it has stand where a shared prompt would.
        """
        firsts, address = [group[0] for group in groups], self._pool.addresses
        known, lengths = np.array([(first.known, len(first.tokens) - first.known) for first in firsts]).T
        starts, roots = lengths.cumsum() - lengths, lengths.sum() + known.cumsum() - known
        sources, targets = [], []
        for group, start in zip(groups, starts - known, strict=True):
            for generation in group:
                positions = np.arange(generation.known, len(generation.tokens))
                sources.append(start + positions)
                targets.append(address(generation.pages, positions))
        in_pool = [address(first.pages, np.arange(first.known)) for first in firsts]
        on_device = partial(to_device, device=self._device)
        cache = self._pool.for_prefill(*(on_device(np.concatenate(part, -1)) for part in (sources, targets, in_pool)))
        ends = on_device(starts + lengths - 1)
        inputs = {
            "input_ids": on_device(np.concatenate([first.tokens[first.known :] for first in firsts])[None]),
            "position_ids": on_device((np.arange(lengths.sum()) - np.repeat(starts - known, lengths))[None]),
            "layout": Layout(self._kernels.packed(Segments(starts, lengths, roots, known), self._device), ends, cache),
            "use_cache": False,
        }
        logits, hidden = self._policy.logits(ModelInputs(inputs, ends))
        owners = on_device(np.repeat(np.arange(len(groups)), list(map(len, groups))))
        return logits.index_select(0, owners), hidden.index_select(0, owners)
