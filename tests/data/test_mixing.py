from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from kleash.config.loading import load_settings
from kleash.data.order import apportioned
from kleash.data.prompts import mixed_batch
from kleash.trainer.online.settings import TrainSettings


@given(st.lists(st.floats(0.001, 1000), min_size=1, max_size=5), st.integers(0, 10**7))
def test_each_draw_goes_to_one_task_and_none_strays_from_its_share(weights, draws):
    before, after = apportioned(draws, weights), apportioned(draws + 1, weights)
    assert sorted(new - old for old, new in zip(before, after, strict=True)) == [0] * (len(weights) - 1) + [1]
    assert all(
        abs(n - draws * weight / sum(weights)) <= len(weights) for n, weight in zip(before, weights, strict=True)
    )


def test_batches_of_one_prompt_keep_the_shares_and_each_task_has_its_own_epochs():
    tasks = {"few": {"prompts": list("abc"), "weight": 0.3}, "many": {"prompts": list("defghij"), "weight": 0.7}}
    tasks = {name: task | {"reward": "math"} for name, task in tasks.items()}
    settings = load_settings(TrainSettings, {"model": "gpt2", "tasks": tasks, "eval.size": 0})
    prompts = settings.load_tasks()

    def drawn(seed):
        batches = (mixed_batch(prompts, settings.weights, seed, iteration, 1, 1) for iteration in range(1, 51))
        return "".join(request.prompt for batch in batches for its in batch.values() for request in its)

    assert all(Counter(drawn(0)[at : at + 10]) == Counter("abcdefghij") for at in range(0, 50, 10))
    assert drawn(0)[:10] != drawn(0)[10:20]
    assert drawn(0) != drawn(1)
