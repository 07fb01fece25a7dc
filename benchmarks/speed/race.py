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
RATE_FACTORS = 1, 2, 4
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


def theirs(recipe: TrainSettings) -> dict[str, Lines]:
    """At the recipe's rate and at higher ones, since TRL takes one optimiser step on a batch where kleash takes two."""
    python, split = peer_python("grpo", PEERS["grpo"], "--editable", ROOT), recipe.load_prompts()
    training, held_out = (
        [
            {"prompt": [{"role": "user", "content": text}], "answer": part.rows.rows[at]["answer"]}
            for at, text in part.prompts
        ]
        for part in (split.training, split.evaluation)
    )
    rollout, rates = recipe.rollout, [factor * float(recipe.ppo.lr) for factor in RATE_FACTORS]
    task = {"model": recipe.model, "rank": recipe.lora.rank, "training": training, "held_out": held_out}
    task |= {
        "iterations": recipe.iterations,
        "eval_every": 10,
        "batch_size": rollout.batch_size,
        "samples": rollout.samples_per_prompt,
        "new_tokens": rollout.max_new_tokens,
    }

    return {f"TRL, rate {rate:g}": run(f"trl-{rate:g}", python, "race_trl.py", task | {"lr": rate}) for rate in rates}


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    recipe = load_settings(TrainSettings, RECIPE)
    task = {"config": str(RECIPE), "out": str(OUT / "kleash"), "cluster.address": "local", "eval.every": 5}
    runs = {"kleash": run("kleash", sys.executable, "race_ours.py", task)} | theirs(recipe)
    start = {"samples": 0, "seconds": 0, "accuracy": load_run(OUT / "kleash").summary["start"]["reward"]}
    curves = {name: [start] for name in runs}
    for name, lines in runs.items():
        for number, line in enumerate(lines, 1):
            if "accuracy" in line:
                samples = number * recipe.rollout.batch_size
                curves[name].append(
                    {"samples": samples, "seconds": round(line["seconds"]), "accuracy": line["accuracy"]}
                )
    RESULTS.write_text(
        "{\n" + ",\n".join(f'"{name}": {json.dumps(points)}' for name, points in curves.items()) + "\n}\n"
    )
    plot()
    ours = curves.pop("kleash")
    for name, (*_, goal) in curves.items():
        reached = next((point for point in ours if point["accuracy"] >= goal["accuracy"]), "no evaluation")
        print(f"{name} ends at {goal}. kleash first has that at {reached}.")


if __name__ == "__main__":
    main()
