"""Which state is the best for several tasks at once."""

from dataclasses import replace

import numpy as np
import pytest

from kleash.evaluation.tasks import Guards
from kleash.storage.trajectories import Trajectories
from support.guarded import guard_for
from support.responses import responses

NOISE = np.random.default_rng(0).normal(size=64)


def evaluation(**judges):
    """The task `large` counts in thousands."""
    scores = {task: (NOISE + judge) * (1000 if task == "large" else 1) for task, judge in judges.items()}
    return Trajectories(replace(each, task=task) for task, its in scores.items() for each in responses(its, its))


def guards():
    settings = {"model": "gpt2", "prompts": ["a"], "reward": "math"}
    return Guards({task: guard_for(settings) for task in ("large", "small")}, {"large": 1, "small": 1})


@pytest.mark.parametrize(
    ("large", "small", "best"),
    [(1, 0, 1), (-0.01, 1, 1), (0.01, -0.05, 0), (50, -1, 0)],
    ids=["one gains", "a wobble is outweighed", "units don't decide", "no gain makes up for harm"],
)
def test_the_best_state_is_the_same_whether_it_is_chosen_at_once_or_from_files(tmp_path, large, small, best):
    live, files = guards(), {}
    for iteration, found in enumerate([evaluation(large=0, small=0), evaluation(large=large, small=small)]):
        live.observe(iteration, found)
        files[iteration] = tmp_path / f"{iteration}.parquet"
        files[iteration].write_bytes(found.to_parquet())
    assert live.summary()["best"]["iteration"] == guards().candidates(files, [])[0] == best
