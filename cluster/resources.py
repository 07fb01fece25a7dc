"""What `auto` comes to for shard size, threads and Ray's reservations."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..config.train import TrainSettings

_FEWEST_SHARDS = 4  # so that a run can be scaled up after its start
_LARGEST_SHARD = 64
# Workers and the learner take turns on the same cores, so each reserves only half of one.
AUTO_CPUS = 0.5


@dataclass(frozen=True)
class Node:
    id: str
    cores: float
    gpus: float


def local_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def shard_count(settings: TrainSettings) -> int:
    """How many shards can run at once."""
    rollout = settings.rollout
    return math.ceil(rollout.batch_size / int(rollout.shard_size)) * (rollout.max_staleness + 1)


def resolved(settings: TrainSettings, nodes: Sequence[Node]) -> TrainSettings:
    """Fix the settings that change rounding. They are stored with the run, and outlast any scaling."""
    rollout, learner = settings.rollout, settings.learner
    cores = [node.cores for node in nodes if node.cores] or [1]
    per_node = max(int(min(cores)), 1)
    workers = max(int(sum(cores)) if rollout.workers == "auto" else rollout.workers, 1)
    # With overlap both phases run at once, so on a single node they split its cores.
    share = 2 if rollout.max_staleness and rollout.workers and len(cores) == 1 else 1
    shards = max(workers * (4 if rollout.workers == "auto" else 1), _FEWEST_SHARDS)
    auto = {
        "shard_size": min(math.ceil(rollout.batch_size / shards), _LARGEST_SHARD),
        "threads": max(min(int(sum(cores)) // (workers * share), per_node), 1),
    }
    rollout = rollout.model_copy(update={key: value for key, value in auto.items() if getattr(rollout, key) == "auto"})
    if learner.threads == "auto":
        learner = learner.model_copy(update={"threads": max(per_node // share, 1)})
    return settings.model_copy(update={"rollout": rollout, "learner": learner})


def auto_workers(settings: TrainSettings, nodes: Sequence[Node], device: str) -> int:
    """As many as the nodes have cores or GPUs for, and no more than there are shards."""
    rollout = settings.rollout
    if device == "cuda":
        fitting = (
            int(sum(node.gpus for node in nodes) / (1 if rollout.gpus in ("auto", 0) else float(rollout.gpus))) - 1
        )
    else:
        cores_each = max(int(rollout.threads), 0 if rollout.cpus == "auto" else rollout.cpus)
        fitting = sum(max(int(node.cores // cores_each), 1) for node in nodes if node.cores)
    return max(min(fitting, shard_count(settings)), 1)


def gpu_share(actors: int, nodes: Sequence[Node]) -> float:
    """A whole GPU for each actor if there are enough, else equal parts of one."""
    return math.floor(100 / math.ceil(actors / max(sum(node.gpus for node in nodes), 1))) / 100
