"""`make bench`: kleash against TRL, in turn, on the same work. Run nothing else beside it."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import workloads
from job import Job, reaches_goal
from measuring import Measurement, matmul_rate, measure, peer_python

from kleash.cluster.allocator import TUNED

PEERS = {"ppo": "trl==1.12.0", "grpo": "trl"}


@dataclass(frozen=True)
class Entrant:
    job: Job
    peer: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def run(self, folder: Path) -> Measurement:
        python = peer_python(self.peer, PEERS[self.peer]) if self.peer else Path(sys.executable)
        return measure(python, f"trl_{self.peer}.py" if self.peer else "ours.py", self.job, folder, self.environment)


def ours(job: Job, **settings: object) -> Entrant:
    """In one process, it gets the allocator settings that the `kleash` command gives itself."""
    environment = TUNED if settings.get("rollout.workers") == 0 else {}
    return Entrant(replace(job, settings={**job.settings, **settings}), environment=environment)


def peer(job: Job, name: str) -> dict[str, Entrant]:
    ask = [peer_python(name, PEERS[name]), "-c", "from importlib.metadata import version; print(version('trl'))"]
    title = f"TRL {subprocess.check_output(ask, text=True).strip()}"
    return {title: Entrant(job, name), f"{title}, our allocator settings": Entrant(job, name, TUNED)}


def race(title: str, entrants: Mapping[str, Entrant], folder: Path, repeats: int) -> None:
    """The first entrant is the yardstick."""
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
        rollout, update = (median(run.per_iteration(phase) for run in runs) for phase in ("rollout", "update"))
        print(
            f"| {name} | {len(runs)} | {usual:.1f} | {min(seconds[name]):.1f}–{max(seconds[name]):.1f} | {rollout:.1f} "
            f"| {update:.1f} | {median(run.peak_gib for run in runs):.2f} | {flops / 1e12:.2f} "
            f"| {flops / rate / usual:.0%} | {median(next(iter(seconds.values()))) / usual:.2f}× |",
            flush=True,
        )


def w1(folder: Path, options: argparse.Namespace) -> None:
    job = workloads.w1(folder)
    entrants = {
        **peer(job, "ppo"),
        "kleash": ours(job),
        "kleash, one process": ours(job, **{"rollout.workers": 0}),
        "kleash, shared critic": ours(job, **{"ppo.critic": "shared"}),
    }
    race("W1", entrants, folder, options.repeats)


def grpo(folder: Path, options: argparse.Namespace) -> None:
    job = workloads.grpo(folder)
    race("GRPO", {**peer(job, "grpo"), "kleash": ours(job)}, folder, options.repeats)


def growth(folder: Path, options: argparse.Namespace) -> None:
    job = replace(workloads.w1(folder), batch_size=16, epochs=1, settings={"ppo.critic": "shared"})
    entrants = {
        "16 responses of 24 tokens": ours(job),
        "160 responses": ours(replace(job, batch_size=160)),
        "240 tokens": ours(replace(job, new_tokens=240)),
    }
    race("Ten times the work, with a shared critic and one epoch", entrants, folder, options.repeats)


def sentiment(folder: Path, options: argparse.Namespace) -> None:
    job = workloads.sentiment(options.prompts)
    # TRL's PPO clips no gradients. Adam's ε would make our clipped ones the smaller steps, at the same rate.
    entrants = {"kleash": ours(job, **{"ppo.critic": "shared", "ppo.max_grad_norm": None}), "TRL": Entrant(job, "ppo")}
    print("\nThe sentiment example, until a held-out reward of 0.85 at a KL of 8 at most.\n")
    print("| | Reached | Seconds | Iterations | Reward | KL |\n" + "|---" * 6 + "|")
    for name, entrant in entrants.items():
        result = entrant.run(folder)
        last = result.iterations[-1]
        print(
            f"| {name} | {'yes' if reaches_goal(last['reward'], last['kl']) else 'no'} "
            f"| {result.training_seconds():.0f} | {len(result.iterations)} | {last['reward']:.3f} | {last['kl']:.1f} |",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (w1, grpo, growth, sentiment)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompts", type=Path, help="for sentiment, in place of the example's own")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
