"""Sampling alone, through the `Sampler` protocol, with each engine on all of this machine's cores."""

import time
from collections.abc import Mapping
from contextlib import closing
from statistics import median

from job import Job
from measuring import matmul_rate
from workloads import forward_flops

from kleash.cluster.allocator import tune_this_process
from kleash.config.train import WorkerSettings
from kleash.data.order import Stream
from kleash.models.compute import Compute
from kleash.models.source import find_model
from kleash.rollout_workers.sampler import Request, Sampler, SamplerSpec, Seed


def race_samplers(jobs: Mapping[str, Job], vllm: str | None, repeats: int) -> None:
    """The jobs have one model."""
    tune_this_process()
    model, rate = find_model(next(iter(jobs.values())).model), matmul_rate()
    engines = [WorkerSettings()] + ([WorkerSettings(engine="vllm", vllm={"command": vllm})] if vllm else [])
    print(f"\nSampling alone. Fastest matrix product: {rate / 1e9:.0f} GFLOP/s.\n")
    print("| | Engine | Seconds | Range | Tokens a second | Share of the floor |\n" + "|---" * 6 + "|")
    for settings in engines:
        with closing(SamplerSpec(model, settings).build(Compute())) as sampler:
            for title, job in jobs.items():
                prompts = model.tokenizer()(job.prompts)["input_ids"]
                # Each run has another first token, so that none finds its prompts in a cache.
                seconds = [_timed(sampler, job, [[run, *ids[1:]] for ids in prompts]) for run in range(repeats + 1)][1:]
                usual = median(seconds)
                print(
                    f"| {title} | {settings.engine} | {usual:.1f} | {min(seconds):.1f}–{max(seconds):.1f} "
                    f"| {job.batch_size * job.new_tokens / usual:.0f} | {forward_flops(job)[1] / rate / usual:.0%} |",
                    flush=True,
                )


def _timed(sampler: Sampler, job: Job, prompts: list[list[int]]) -> float:
    requests = [
        Request(prompt, job.new_tokens, Seed(0, Stream.SAMPLE, 0, row, sample))
        for row, prompt in enumerate(prompts)
        for sample in range(job.samples)
    ]
    start = time.perf_counter()
    with sampler.load(()):
        sampler.generate(requests)
    return time.perf_counter() - start
