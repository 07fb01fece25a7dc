"""`make bench`: kleash against TRL or another commit, in turn, on the same work. Run nothing else beside it."""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median

import workloads
from commits import check_out
from entrants import Entrant, at_commit, ours, peer_title
from job import Job
from measuring import Measurement, matmul_rate
from sampling import race_samplers

from kleash.cluster.allocator import TUNED


def peer(job: Job, name: str, also_tuned: bool) -> dict[str, Entrant]:
    title = peer_title(name)
    tuned = {f"{title}, our allocator settings": Entrant(job, name, TUNED)} if also_tuned else {}
    return {title: Entrant(job, name), **tuned}


def with_yardsticks(
    entrants: dict[str, Entrant], options: argparse.Namespace, trl: str | None = None
) -> dict[str, Entrant]:
    """With --against, each entrant follows its twin from that commit. Else TRL goes first, on the first one's job."""
    if not options.against:
        return {**(peer(next(iter(entrants.values())).job, trl, options.tuned_trl) if trl else {}), **entrants}
    paired = {}
    for name, entrant in entrants.items():
        twin = f"{name}, at {options.against}"
        paired |= {twin: replace(at_commit(entrant, options.source), yardstick=twin)}
        paired |= {name: replace(entrant, yardstick=twin)}
    return paired


def race(title: str, entrants: Mapping[str, Entrant], folder: Path, repeats: int) -> None:
    """The first entrant is the yardstick of those that name none."""
    results: dict[str, list[Measurement]] = {name: [] for name in entrants}
    rate = 0.0
    for repeat in range(repeats):
        for name, entrant in entrants.items():
            if repeat and entrant.peer and entrant.environment:  # no ratio rests on it, so it runs once
                continue
            rate = max(rate, matmul_rate())
            results[name].append(result := entrant.run(folder))
            print(f"  {name}: {result.per_iteration():.1f} s, {result.peak_gib:.2f} GiB", file=sys.stderr)
            job = entrant.job
            work = {(line["steps"], line["tokens"]) for line in result.iterations}
            if work != {(job.epochs * job.minibatches, job.batch_size * job.new_tokens)}:
                sys.exit(f"{name} did other work than the job's: (optimiser steps, tokens) were {work}.")
    print(f"\n{title}. Fastest matrix product: {rate / 1e9:.0f} GFLOP/s.\n")
    print("| | Runs | Seconds | Range | Rollout | Update | Peak GiB | TFLOP | Share of the floor | Speed-up |")
    print("|---" * 10 + "|")
    seconds = {name: [run.per_iteration() for run in runs] for name, runs in results.items()}
    for name, runs in results.items():
        usual, flops = median(seconds[name]), workloads.needed_flops(entrants[name].job)
        yardstick = median(seconds[entrants[name].yardstick or next(iter(entrants))])
        rollout, update = (median(run.per_iteration(phase) for run in runs) for phase in ("rollout", "update"))
        print(
            f"| {name} | {len(runs)} | {usual:.1f} | {min(seconds[name]):.1f}–{max(seconds[name]):.1f} | {rollout:.1f} "
            f"| {update:.1f} | {median(run.peak_gib for run in runs):.2f} | {flops / 1e12:.2f} "
            f"| {flops / rate / usual:.0%} | {yardstick / usual:.2f}× |",
            flush=True,
        )


def w1(folder: Path, options: argparse.Namespace) -> None:
    job = workloads.w1(folder)
    entrants = {
        "kleash": ours(job),
        "kleash, one process": ours(job, **{"rollout.workers": 0}),
        "kleash, shared critic": ours(job, **{"ppo.critic": "shared"}),
    }
    race("W1", with_yardsticks(entrants, options, "ppo"), folder, options.repeats)


def grpo(folder: Path, options: argparse.Namespace) -> None:
    job = workloads.grpo(folder)
    race("GRPO", with_yardsticks({"kleash": ours(job)}, options, "grpo"), folder, options.repeats)


def c1(folder: Path, options: argparse.Namespace) -> None:
    job = workloads.c1(folder)
    _chat("C1", job, {"kleash, three groups in four tied": ours(workloads.sparse(job))}, folder, options)


def c2(folder: Path, options: argparse.Namespace) -> None:
    _chat("C2", workloads.c2(folder), {}, folder, options)


def _chat(title: str, job: Job, further: dict[str, Entrant], folder: Path, options: argparse.Namespace) -> None:
    entrants = {"kleash": ours(job), "kleash, one process": ours(job, **{"rollout.workers": 0}), **further}
    race(title, with_yardsticks(entrants, options, "grpo"), folder, options.repeats)


def sampling(folder: Path, options: argparse.Namespace) -> None:
    race_samplers({"C1": workloads.c1(folder), "C2": workloads.c2(folder)}, options.vllm, options.repeats)


def growth(folder: Path, options: argparse.Namespace) -> None:
    job = replace(workloads.c1(folder), batch_size=16, new_tokens=32)
    entrants = {"16 responses of 32 tokens": ours(job), "of 320 tokens": ours(replace(job, new_tokens=320))}
    race("C1's model, at ten times the length", with_yardsticks(entrants, options), folder, options.repeats)


def main() -> None:
    parts = {part.__name__: part for part in (c1, c2, w1, grpo, growth, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="compare with this commit of kleash, in place of TRL")
    parser.add_argument("--vllm", metavar="COMMAND", default=shutil.which("vllm"), help="for sampling, as the peer")
    parser.add_argument("--tuned-trl", action="store_true", help="also run TRL with kleash's allocator settings")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        options.source = check_out(options.against, Path(folder, "commit")) if options.against else None
        for name in options.parts or parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
