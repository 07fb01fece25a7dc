import pytest

from kleash.cluster.deadlines import NO_WORK, Deadlines
from kleash.cluster.resources import Node, auto_workers, gpu_share, resolved
from kleash.config.loading import load_settings
from kleash.config.train import ClusterSettings, TrainSettings


def settings(**rollout):
    return load_settings(TrainSettings, {"model": "m", "prompts": "p", "reward": "exact_match", "rollout": rollout})


def nodes(*cores, gpus=0):
    return [Node(str(number), count, gpus) for number, count in enumerate(cores)]


@pytest.mark.parametrize(
    ("rollout", "cores", "expected"),
    [
        ({"workers": 0}, [8], (8, 8, 8)),
        ({"workers": 2}, [8], (8, 4, 8)),
        ({"workers": 16}, [8], (2, 1, 8)),
        ({"workers": 2, "max_staleness": 1}, [8], (8, 2, 4)),
        ({"workers": 2}, [0, 8, 8, 8], (8, 8, 8)),
        ({"workers": 2, "shard_size": 5, "threads": 3}, [8], (5, 3, 8)),
    ],
)
def test_auto_gives_each_phase_all_the_cores_once_and_for_all(rollout, cores, expected):
    fixed = resolved(settings(**rollout), nodes(*cores))
    assert (fixed.rollout.shard_size, fixed.rollout.threads, fixed.learner.threads) == expected
    assert resolved(fixed, nodes(64)) == fixed


def test_auto_workers_follow_the_nodes_up_to_the_number_of_shards():
    fixed = settings(workers="auto", threads=2, shard_size=4)
    assert [auto_workers(fixed, nodes(*cores), "cpu") for cores in ([0], [0, 4], [4, 6], [64])] == [1, 2, 5, 8]


def test_gpus_are_shared_only_when_there_are_too_few():
    assert [gpu_share(3, nodes(8, gpus=gpus)) for gpus in (1, 2, 4)] == [0.33, 0.5, 1]


def test_deadlines_follow_observed_times_and_grow_with_each_overrun():
    deadlines = Deadlines(ClusterSettings(min_deadline=30, max_wait=1800), scorer_limits=300)
    assert (deadlines.allowed("shard", 0), deadlines.allowed(NO_WORK, 0)) == (1800, 30)
    deadlines.observe("shard", 0.1)
    assert deadlines.allowed("shard", 0) == 30
    deadlines.observe("shard", 100)
    assert [deadlines.allowed("shard", overruns) for overruns in (0, 1)] == [1000, 2300]
