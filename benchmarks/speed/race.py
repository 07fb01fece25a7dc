"""`make bench-race`: examples/sums.yaml in kleash and in TRL, in turn. Run nothing else beside it.

It writes docs/race.json and its plot. Finished runs are kept in runs/race, so a second call only adds what is missing.
Delete that folder after a change.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from itertools import accumulate
from pathlib import Path
from typing import Any

from entrants import PEERS
from measuring import ROOT, peer_python
from race_plot import RESULTS, plot

from kleash.api import load_run
from kleash.config.loading import load_settings
from kleash.trainer.online.settings import TrainSettings

RECIPE, OUT = ROOT / "examples" / "sums.yaml", ROOT / "runs" / "race"
RATE_FACTORS, SEEDS = (1, 2, 4), (0, 1, 2)
Lines = list[dict[str, float]]


def run(name: str, python: Path | str, script: str, task: dict[str, Any]) -> Lines:
    """A line for each iteration. Its seconds are from the start of the process, less all evaluations."""
    result, given, lines = (OUT / f"{name}.{ending}" for ending in ("json", "task", "lines"))
    if not result.exists():
        print("Running", name, flush=True)
        shutil.rmtree(OUT / name, ignore_errors=True)
        lines.unlink(missing_ok=True)
        given.write_text(json.dumps(task))
        quiet, start = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}, time.time()
        subprocess.run([python, Path(__file__).with_name(script), given, lines], env=os.environ | quiet, check=True)
        found = [json.loads(line) for line in lines.read_text().splitlines()]
        pairs = zip(found, accumulate(line["evaluating"] for line in found), strict=True)
        result.write_text(json.dumps([line | {"seconds": line["at"] - start - idle} for line, idle in pairs]))
    return json.loads(result.read_text())


def ours(seed: int) -> Lines:
    task = {"config": str(RECIPE), "out": str(OUT / f"kleash-{seed}"), "cluster.address": "local", "seed": seed}
    return run(f"kleash-{seed}", sys.executable, "race_ours.py", task)


def theirs(recipe: TrainSettings) -> dict[str, list[Lines]]:
    """Higher rates are tried since TRL takes one step on a batch where kleash takes two. The best gets all seeds."""
    python, split = peer_python("grpo", PEERS["grpo"], "--editable", ROOT), recipe.load_prompts()
    training, held_out = (
        [
            {"prompt": [{"role": "user", "content": text}], "answer": part.rows.rows[at]["answer"]}
            for at, text in part.prompts
        ]
        for part in (split.training, split.evaluation)
    )
    task = {"model": recipe.model, "rank": recipe.lora.rank, "training": training, "held_out": held_out}
    task |= {
        "iterations": recipe.iterations,
        "eval_every": recipe.eval.every,
        "batch_size": recipe.rollout.batch_size,
        "samples": recipe.rollout.samples_per_prompt,
        "new_tokens": recipe.rollout.max_new_tokens,
    }

    def at(rate: float, seed: int) -> Lines:
        return run(f"trl-{rate:g}-{seed}", python, "race_trl.py", task | {"lr": rate, "seed": seed})

    rates = [factor * float(recipe.ppo.lr) for factor in RATE_FACTORS]
    best = max(rates, key=lambda rate: at(rate, SEEDS[0])[-1]["accuracy"])
    return {
        f"TRL, rate {rate:g}": [at(rate, seed) for seed in (SEEDS if rate == best else SEEDS[:1])] for rate in rates
    }


def curve(lines: Lines, start: float, batch_size: int) -> Lines:
    return [{"samples": 0, "seconds": 0, "accuracy": start}] + [
        {"samples": number * batch_size, "seconds": round(line["seconds"]), "accuracy": line["accuracy"]}
        for number, line in enumerate(lines, 1)
        if "accuracy" in line
    ]


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    recipe = load_settings(TrainSettings, RECIPE)
    runs = {"kleash": list(map(ours, SEEDS))} | theirs(recipe)
    starts = [load_run(OUT / f"kleash-{seed}").summary["start"]["reward"] for seed in SEEDS]
    curves = {
        name: [curve(lines, start, recipe.rollout.batch_size) for lines, start in zip(seeds, starts, strict=False)]
        for name, seeds in runs.items()
    }
    RESULTS.write_text(json.dumps(curves).replace("]], ", "]],\n") + "\n")
    plot()
    for name, seeds in curves.items():
        for seed, (_, *points) in zip(SEEDS, seeds, strict=False):
            print(f"{name}, seed {seed}:", *("{accuracy:.3f} after {seconds} s;".format(**each) for each in points))


if __name__ == "__main__":
    main()
