"""The schedule and the pages, with a runner that has no model: its KV pool holds the tokens themselves."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from kleash.rollout_workers.engine.engine import Engine
from kleash.rollout_workers.engine.generation import Generation
from kleash.rollout_workers.engine.kv_pool import KVPool
from kleash.rollout_workers.engine.paged_attention import Reads
from kleash.rollout_workers.engine.pool_runner import graph_size
from kleash.rollout_workers.engine.sampling import DRAWN
from kleash.rollout_workers.engine.scheduler import MAX_ROWS

PAGE = 4


class Bookkeeper:
    def __init__(self, most_steps=1, rounded=int):
        self.page_tokens, self.most_steps, self._rounded, self.pool = PAGE, most_steps, rounded, KVPool(PAGE)
        self.row_steps = self.steps = self.prefilled = self.most_pages = self.most_rows = self.capacity = 0

    def prefill(self, generations):
        self.pool.arrange(page for generation in generations for page in generation.pages)
        for generation in generations:
            self._write(generation, generation.tokens, generation.known)
            self.prefilled += len(generation.tokens) - generation.known
        return self._drawn(generations, 1)

    def decode(self, generations, steps):
        assert 1 <= steps <= self.most_steps
        reads = Reads.arranged(self.pool, [generation.pages for generation in generations], self._rounded)
        shelved = np.concatenate([shelf.ravel() for shelf in reads.shelves])
        widths = [shelf.shape[1] for shelf in reads.shelves for _ in shelf]
        place_of_read, drawn = np.arange(len(widths)).repeat(widths), self._drawn(generations, steps)
        for row, generation in enumerate(generations):
            places, numbers = [page.place for page in generation.pages], reads.numbers[row, : len(generation.pages)]
            assert place_of_read[numbers].tolist() == reads.places[row, : len(places)].tolist() == places
            assert (shelved[numbers] - row * reads.places.shape[1]).tolist() == list(range(len(places)))
            self._write(generation, [*generation.tokens, *drawn[:-1, 0, row]], generation.cached_tokens)
        self.steps, self.row_steps = self.steps + steps, self.row_steps + steps * len(generations)
        return drawn

    def rest(self):
        self.pool.release(memory_too=True)

    def _write(self, generation, tokens, known):
        """Those after the first `known`. The row's pages must then hold them all."""
        addresses = torch.tensor(self.pool.addresses(generation.pages, np.arange(len(tokens))))
        states = torch.tensor(tokens[known:], dtype=torch.float32)[:, None, None]
        keys, _ = self.pool.for_decoding(addresses[:, known:])("layer", states, states)
        assert keys[addresses[0], 0, addresses[1], 0].tolist() == tokens

    def _drawn(self, generations, steps):
        self.most_rows, self.capacity = max(self.most_rows, len(generations)), max(self.capacity, self.pool.capacity)
        if len(generations) > 1:
            self.most_pages = max(self.most_pages, len({page for each in generations for page in each.pages}))
        tokens = np.stack([(100 * generation.next_draws(steps)).astype(int) for generation in generations], 1)
        return np.stack([tokens, -tokens, *[0 * tokens] * (DRAWN - 2)], 1).astype(float)


def stops(ids):
    return ids[-1] < 5


def writing(prefix, tokens, **options):
    return Generation(prefix, (np.array(tokens) + 0.5) / 100, stops, **options)


def expected_ids(request):
    tokens = (100 * request.draws).astype(int).tolist()
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token < 5), None)]


prefixes = st.builds(
    lambda alike, rest: [7] * alike + rest, st.integers(1, 20), st.lists(st.integers(0, 1), max_size=9)
)
requests = st.tuples(prefixes, st.lists(st.integers(0, 99), min_size=1, max_size=30), st.booleans())


@given(
    st.lists(st.lists(requests, max_size=11), min_size=1, max_size=6),
    st.sampled_from([None, 10, 100, 300]),
    st.sampled_from([(1, int), (16, graph_size)]),
)
def test_each_request_comes_back_once_and_its_pages_always_hold_its_own_tokens(arrivals, pool, device):
    runner, added, ended = Bookkeeper(*device), [], []
    engine, waiting = Engine(runner, pool), list(arrivals)
    while waiting or engine.is_busy:
        for prefix, written, goes_on in waiting.pop() if waiting else ():
            added.append(writing(prefix, written, may_go_on=goes_on))
            engine.add(added[-1])
        for generation in engine.step():
            ended.append(generation)
            if generation.may_go_on:
                added.append(writing([*generation.tokens, 1, 2], [9] * 6, past=generation.past))
                engine.add(added[-1])
    assert sorted(map(id, ended)) == sorted(map(id, added))
    for generation in ended:
        assert generation.ids == expected_ids(generation) == [-value for value in generation.logprobs]
        assert generation.stopped == stops(generation.ids)
    assert (not pool or runner.most_pages * PAGE <= pool, runner.pool.capacity) == (True, 0)


def test_a_prompt_is_stored_once_for_its_group_and_an_opening_once_for_all():
    runner, prompts = Bookkeeper(), [[7] * 400 + [group] * 40 + [9] for group in range(3)]
    Engine(runner).generate(writing(prompt, [50] * 4) for prompt in prompts for _ in range(8))
    assert (runner.most_pages * PAGE, runner.prefilled) == (400 + 3 * 40 + 24 * PAGE, 400 + 3 * 40 + 24)


def test_memory_follows_the_tokens_that_exist_and_not_the_longest_row():
    runner, lengths = Bookkeeper(), [400] + [4] * 63
    Engine(runner).generate(writing([row], [50] * (length - 1) + [0] * 999) for row, length in enumerate(lengths))
    assert runner.capacity * PAGE < sum(lengths)


def test_a_full_pool_is_refilled_as_rows_end_and_few_tokens_are_read_twice():
    runner, lengths = Bookkeeper(), np.random.default_rng(0).integers(8, 80, 96)
    Engine(runner, 8 * 80).generate(writing([row], [50] * length) for row, length in enumerate(lengths))
    assert (runner.row_steps / runner.steps > 12, runner.prefilled < lengths.sum() / 3) == (True, True)


def test_more_requests_than_rows_wait_their_turn():
    runner = Bookkeeper()
    responses = Engine(runner).generate(writing([1], [50, 50]) for _ in range(MAX_ROWS + 1))
    assert ([response.ids for response in responses], runner.most_rows) == ([[50, 50]] * (MAX_ROWS + 1), MAX_ROWS)


def test_graphs_come_in_few_sizes_and_a_large_one_wastes_an_eighth_at_most():
    assert all(size <= graph_size(size) <= (1.5 if size <= MAX_ROWS else 1.125) * size for size in range(1, 5000))
    assert {graph_size(rows) for rows in range(65, MAX_ROWS + 1)} == {96, 128, 192, 256, 384, MAX_ROWS}
