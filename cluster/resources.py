"""What `auto` comes to for shard size, threads and Ray's reservations."""

import math
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from ..config.errors import InputError
from ..config.train import TrainSettings

_FEWEST_SHARDS = 4  # so that a run can be scaled up after its start
_SMALLEST_SHARD = 16  # unless workers would idle: a decoding step for fewer rows takes nearly as long
_LARGEST_SHARD = 64
_LEARNER_ON_A_SHARED_GPU = 0.6  # above half, so that Ray never puts two learners on one
# Workers and the learner take turns on the same cores, so each reserves only half of one.
AUTO_CPUS = 0.5


@dataclass(frozen=True)
class Node:
    id: str
    cores: float
    gpus: float
    name: str = "this machine"
    memory: float | None = None
    gpu_memory: float | None = None  # of its smallest GPU


def local_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def local_node(gpus: float) -> Node:
    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return Node("", local_cores(), gpus, memory=memory, gpu_memory=local_gpu_memory() if gpus else None)


def local_gpu_memory() -> float | None:
    """Asked of the driver's own tool, since asking torch would claim some of it."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        return min(map(float, subprocess.check_output(command, timeout=20).split())) * 2**20
    return None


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
    smallest = min(_SMALLEST_SHARD, math.ceil(rollout.batch_size / (shards if rollout.workers == "auto" else workers)))
    auto = {
        "shard_size": min(max(math.ceil(rollout.batch_size / shards), smallest), _LARGEST_SHARD),
        "threads": max(min(int(sum(cores)) // (workers * share), per_node), 1),
    }
    rollout = rollout.model_copy(update={key: value for key, value in auto.items() if getattr(rollout, key) == "auto"})
    if learner.threads == "auto":
        on_a_node = math.ceil(learner.replicas / len(cores))
        learner = learner.model_copy(update={"threads": max(per_node // (share * on_a_node), 1)})
    return settings.model_copy(update={"rollout": rollout, "learner": learner})


def auto_workers(settings: TrainSettings, nodes: Sequence[Node], device: str) -> int:
    """As many as the nodes have cores or GPUs for, and no more than there are shards."""
    rollout = settings.rollout
    if device == "cuda":
        free = sum(node.gpus for node in nodes) - settings.learner.replicas
        fitting = int(free / (1 if rollout.gpus in ("auto", 0) else float(rollout.gpus)))
    else:
        cores_each = max(int(rollout.threads), 0 if rollout.cpus == "auto" else rollout.cpus)
        fitting = sum(max(int(node.cores // cores_each), 1) for node in nodes if node.cores)
    return max(min(fitting, shard_count(settings)), 1)


def worker_count(settings: TrainSettings, nodes: Sequence[Node], device: str) -> int:
    wanted = settings.rollout.workers
    return auto_workers(settings, nodes, device) if wanted == "auto" else wanted


class GpuShares(NamedTuple):
    learner: float
    other: float  # a worker, or a service


def gpu_shares(settings: TrainSettings, nodes: Sequence[Node], device: str) -> GpuShares:
    """Each learner gets a GPU, and the other actors divide the rest. If none is left, they sit beside the learners."""
    if device != "cuda":
        return GpuShares(0, 0)
    gpus, learners, asked = int(sum(node.gpus for node in nodes)), settings.learner.replicas, settings.learner.gpus
    if asked == 0:
        learners = 0
    if gpus < learners:
        raise InputError(f"learner.replicas={learners}, but the cluster has {gpus} GPUs, and each needs its own.")
    others = max(worker_count(settings, nodes, device) + settings.service_replicas, 1)
    learner = (1 if gpus > learners else _LEARNER_ON_A_SHARED_GPU) if asked == "auto" else asked
    devices, room = (gpus - learners, 1) if gpus > learners else (gpus, max(1 - learner, 0.01))
    return GpuShares(learner, max(math.floor(round(100 * room / math.ceil(others / devices), 6)), 1) / 100)
