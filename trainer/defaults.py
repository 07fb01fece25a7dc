"""The defaults that depend on the machines. They change rounding, so they are fixed once and stored with the run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..cluster.resources import Demand, Node, spare_gpus
from ..config.sections import CPU_PASS_TOKENS
from .needs import Needs
from .sizing import lay_out

_CPU_WORKERS = 2
_FEWEST_SHARDS = 4  # so that a run can be scaled up after its start
_SMALLEST_SHARD = 16  # unless workers would idle: a decoding step for fewer rows takes nearly as long
_LARGEST_CPU_SHARD = 64
_SMALLEST_SHARD_OF_ONE_GPU, _LARGEST_GPU_SHARD = 256, 1024
_GPU_MICROBATCHES = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1024, 512)
_UNKNOWN_GPU_MICROBATCH = 2048  # also what the KV pool must leave room for
_USABLE = 0.85  # of a GPU's memory: the rest is for fragments, and for what the estimates miss
_LEAST_POOL_SHARE = 0.05  # of a GPU's memory
_TOKENS_THAT_REPAY_COMPILING = 5_000_000


def sized(demand: Demand, needs: Callable[[], Needs], nodes: Sequence[Node], device: str) -> Demand:
    """With nothing left at `auto`. The `needs` take a while to work out, and only a GPU is sized by them."""
    demand = with_workers_and_threads(demand, nodes, device)
    if device != "cuda":
        return _with_memory(replace(demand, compile=demand.compile is True), CPU_PASS_TOKENS, None)
    needed = needs()
    if demand.compile == "auto":
        is_long = needed.learner is not None and needed.learner.total_tokens >= _TOKENS_THAT_REPAY_COMPILING
        demand = replace(demand, compile=is_long and not (demand.learner and demand.learner.fsdp))
    workers = needed.workers
    pool_tokens = workers.pool_tokens(demand) if workers and demand.workers else 0
    if not any(node.gpu_memory for node in nodes) or not any(node.cores for node in nodes):
        return _with_memory(demand, _UNKNOWN_GPU_MICROBATCH, pool_tokens)

    def fits(microbatch: int, pool_tokens: int, role: str | None = None) -> bool:
        places = lay_out(_with_memory(demand, microbatch, pool_tokens), needed, nodes)
        gpus = [place for place in places if place.is_gpu and role in (None, *(need.role for need in place.residents))]
        return all(place.needs <= _USABLE * place.has for place in gpus if place.has)

    if workers:  # a small pool saves little and slows sampling a lot, so below `least` the microbatch gives way
        least = (
            _LEAST_POOL_SHARE * min(node.gpu_memory for node in nodes if node.gpu_memory) / workers.kv_bytes_per_token
        )
        while pool_tokens * 3 // 4 > least and not fits(_UNKNOWN_GPU_MICROBATCH, pool_tokens, "rollout worker"):
            pool_tokens = pool_tokens * 3 // 4
    microbatch = next((tokens for tokens in _GPU_MICROBATCHES if fits(tokens, pool_tokens)), _GPU_MICROBATCHES[-1])
    return _with_memory(demand, microbatch, pool_tokens)


def with_workers_and_threads(demand: Demand, nodes: Sequence[Node], device: str) -> Demand:
    cores = [node.cores for node in nodes if node.cores] or [1]
    # With overlap both phases run at once, so on a single node they split its cores.
    share = 2 if demand.staleness and demand.uses_ray and len(cores) == 1 else 1
    if learner := demand.learner:
        threads = max(int(min(cores)) // (share * math.ceil(learner.replicas / len(cores))), 1)
        demand = replace(demand, learner=learner.filled(threads=threads))
    if not (rollout := demand.workers):
        return demand
    is_elastic, on_gpus = rollout.workers == "auto", device == "cuda" and rollout.gpus != 0
    spare = spare_gpus(demand, nodes)
    if rollout.workers is None:
        shard_size = _SMALLEST_SHARD if rollout.shard_size == "auto" else rollout.shard_size
        fitting = max(min(spare, math.ceil(demand.batch_size / shard_size)), 1)
        rollout = rollout.model_copy(update={"workers": fitting if on_gpus else _CPU_WORKERS})
    workers = max(rollout.workers if isinstance(rollout.workers, int) else spare if on_gpus else int(sum(cores)), 1)
    size = (_gpu_shard_size if on_gpus else _cpu_shard_size)(demand.batch_size, workers, is_elastic)
    threads = max(min(int(sum(cores)) // (workers * share), int(min(cores))), 1)
    return replace(demand, workers=rollout.filled(shard_size=size, threads=threads).in_whole_groups(demand.group_size))


def _cpu_shard_size(batch_size: int, workers: int, is_elastic: bool) -> int:
    shards = max(workers * (4 if is_elastic else 1), _FEWEST_SHARDS)
    smallest = min(_SMALLEST_SHARD, math.ceil(batch_size / (shards if is_elastic else workers)))
    return min(max(math.ceil(batch_size / shards), smallest), _LARGEST_CPU_SHARD)


def _gpu_shard_size(batch_size: int, workers: int, is_elastic: bool) -> int:
    """A GPU decodes hundreds of rows about as fast as one, so each worker gets one large shard."""
    size = math.ceil(batch_size / (workers * math.ceil(batch_size / workers / _LARGEST_GPU_SHARD)))
    if is_elastic:  # workers that join later need shards too
        size = min(size, max(math.ceil(batch_size / _FEWEST_SHARDS), _LARGEST_CPU_SHARD))
    elif workers == 1:  # the batch is one shard anyway, and evaluations are cut at the same size
        size = max(size, _SMALLEST_SHARD_OF_ONE_GPU)
    return size


def _with_memory(demand: Demand, microbatch_tokens: int, pool_tokens: int | None) -> Demand:
    given, workers = demand.microbatch_tokens, demand.workers and demand.workers.filled(kv_cache_tokens=pool_tokens)
    return replace(demand, microbatch_tokens=microbatch_tokens if given == "auto" else given, workers=workers)
