"""The command line and the environment that a worker's vLLM is started with."""

import math
import os
import sys
from pathlib import Path

import torch

from ...models.compute import Compute
from ...models.footprint import footprint
from ...storage.bundles import cache_folder
from ..sampler import SamplerSpec

_UNLIMITED_TOKENS = 32768  # where rollout.kv_cache_tokens sets no limit: vLLM must be given one
_LEAST_CACHE_BYTES = 2**26  # it comes in blocks, and one of them is never used
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "VLLM_API_KEY")  # it has its own packages, and the socket needs no key
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # else it finds its address by way of a public DNS server
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_SERVER_DEV_MODE": "1",  # the routes that reload weights, and sleep
    "VLLM_MAX_STOP_STRINGS": "1024",
}


def launch(spec: SamplerSpec, compute: Compute, model: Path) -> tuple[list[str], dict[str, str]]:
    program, cache_bytes = spec.rollout.vllm.program(), _cache_bytes(spec, compute)
    command = [program, "serve", str(model), "--max-model-len=auto", *spec.rollout.vllm.args]
    command += [
        f"--dtype={str(compute.dtype).removeprefix('torch.')}",
        "--generation-config=vllm",  # not the model's, which may have a top_p or a penalty
        "--logprobs-mode=processed_logprobs",  # after temperature
        f"--kv-cache-memory-bytes={cache_bytes}",
        "--gpu-memory-utilization=0.01",  # beside a cache of a given size, only how much must be free at its start
        "--disable-uvicorn-access-log",
    ]
    switches = {
        '--hf-overrides={"head_dtype": "float32"}': compute.uses_bf16,  # as the learner's head sums
        "--trust-remote-code": spec.model.trust_remote_code,
        "--enable-sleep-mode": spec.shares_gpu and compute.is_gpu,
        "--enforce-eager": not compute.is_gpu,
        "--no-enable-chunked-prefill": not compute.is_gpu,  # there it dies when it cuts a seeded request's prompt
    }
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED} | _VARIABLES
    environment["PATH"] = os.pathsep.join([str(Path(program).parent), *os.get_exec_path()])  # for its build tools
    environment.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "vllm"))  # its TMPDIR ends with it
    if not compute.is_gpu:
        environment |= {
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": str(torch.get_num_threads()),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # else every worker's would take the same cores
            "VLLM_CPU_KVCACHE_SPACE": str(math.ceil(cache_bytes / 2**30)),
        }
    return command + [switch for switch, is_on in switches.items() if is_on], environment


def _cache_bytes(spec: SamplerSpec, compute: Compute) -> int:
    """On a GPU, rollout.kv_cache_tokens has been sized to fit beside the learner and the frozen models."""
    tokens = limit if isinstance(limit := spec.rollout.kv_cache_tokens, int) else _UNLIMITED_TOKENS
    return max(tokens * footprint(spec.model).cached * compute.dtype.itemsize, _LEAST_CACHE_BYTES)
