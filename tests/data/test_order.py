from kleash.data.order import batch_indices, hold_out


def test_every_example_is_seen_once_per_epoch_in_a_new_order():
    seen = [index for iteration in range(1, 11) for index in batch_indices(0, 10, 3, iteration)]
    assert sorted(seen[:10]) == sorted(seen[10:20]) == list(range(10))
    assert seen[:10] != seen[10:20]
    assert batch_indices(1, 10, 10, 1) != seen[:10]


def test_a_prompt_that_occurs_twice_is_never_on_both_sides():
    examples = [(number % 100, number) for number in range(300)]
    training, held_out = hold_out(examples, 30, key=lambda example: example[0])
    assert (len(training), len(held_out)) == (270, 30)
    assert not {key for key, _ in training} & {key for key, _ in held_out}


def test_at_most_a_fifth_is_held_out_and_nothing_from_a_handful():
    assert len(hold_out(range(100), 256, key=int)[1]) == 20
    assert hold_out(range(10), 256, key=int) == (list(range(10)), [])
