"""What the nodes have, and what each actor reserves of it."""

import math
import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..config.cluster import Replicas
from ..config.errors import InputError
from ..config.sections import CPU_PASS_TOKENS, Auto
from ..config.train import WorkerSettings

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
    has_bf16: bool = True  # on all its GPUs
    why_no_gpus: str | None = None  # if Ray counts some there that torch can't use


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
    return Node("", local_cores(), gpus, memory=memory, **(local_gpus() if gpus else {}))


def free_memory() -> float:
    """What this machine has to spare, within this process's container."""
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    with suppress(OSError, ValueError, KeyError):
        used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))  # cached files would give way
        free = min(free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return max(free, 0)


def local_gpus() -> dict[str, Any]:
    """A `Node`'s fields about its GPUs, or none. The driver's own tool is asked, since torch would claim memory."""
    command = ["nvidia-smi", "--query-gpu=memory.total,compute_cap", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        lines = subprocess.check_output(command, timeout=20, text=True).splitlines()
        mebibytes, capability = map(min, zip(*(map(float, line.split(",")) for line in lines), strict=True))
        return {"gpu_memory": mebibytes * 2**20, "has_bf16": capability >= 8}
    return {}


@dataclass(frozen=True)
class Demand:
    """The actors that a job asks for. What is `auto` here is settled once the machines are known."""

    uses_ray: bool
    learner: Replicas | None
    microbatch_tokens: int | Auto
    compile: bool | Auto
    workers: WorkerSettings | None = None
    services: int = 0  # actors that run frozen models apart from the workers
    batch_size: int = 1  # responses
    group_size: int = 1
    staleness: int = 0

    @property
    def pass_tokens(self) -> int:
        return CPU_PASS_TOKENS if self.microbatch_tokens == "auto" else self.microbatch_tokens

    @property
    def shards(self) -> int:
        """How many can run at once."""
        return math.ceil(self.batch_size / int(self.workers.shard_size)) * (self.staleness + 1) if self.workers else 0

    @property
    def learners_on_gpus(self) -> int:
        return self.learner.replicas if self.learner and self.learner.gpus != 0 else 0


def spare_gpus(demand: Demand, nodes: Sequence[Node]) -> int:
    """Those that are left for rollout workers once each learner and each service has one."""
    return int(sum(node.gpus for node in nodes)) - demand.learners_on_gpus - demand.services


def auto_workers(demand: Demand, nodes: Sequence[Node], device: str) -> int:
    """As many as the nodes have cores or GPUs for, and no more than there are shards."""
    workers = demand.workers
    assert workers
    if device == "cuda":
        fitting = int(spare_gpus(demand, nodes) / (1 if workers.gpus in ("auto", 0) else float(workers.gpus)))
    else:
        cores_each = max(int(workers.threads), 0 if workers.cpus == "auto" else workers.cpus)
        fitting = sum(max(int(node.cores // cores_each), 1) for node in nodes if node.cores)
    return max(min(fitting, demand.shards), 1)


def worker_count(demand: Demand, nodes: Sequence[Node], device: str) -> int:
    wanted = demand.workers.workers if demand.workers else 0
    return wanted if isinstance(wanted, int) else auto_workers(demand, nodes, device)


class GpuShares(NamedTuple):
    learner: float
    other: float  # a worker, or a service


def gpu_shares(demand: Demand, nodes: Sequence[Node], device: str) -> GpuShares:
    """Each learner gets a GPU, and the other actors divide the rest. If none is left, they sit beside the learners."""
    if device != "cuda":
        return GpuShares(0, 0)
    gpus, learners = int(sum(node.gpus for node in nodes)), demand.learners_on_gpus
    if gpus < learners:
        raise InputError(f"learner.replicas={learners}, but the cluster has {gpus} GPUs, and each needs its own.")
    others, asked = (
        max(worker_count(demand, nodes, device) + demand.services, 1),
        demand.learner and demand.learner.gpus,
    )
    whole = gpus > learners or not demand.workers
    learner = (1 if whole else _LEARNER_ON_A_SHARED_GPU) if asked == "auto" else asked or 0
    devices, room = (gpus - learners, 1) if gpus > learners else (gpus, max(1 - learner, 0.01))
    return GpuShares(learner, max(math.floor(round(100 * room / math.ceil(others / devices), 6)), 1) / 100)
