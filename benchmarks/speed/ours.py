"""A job in kleash, through Ray unless the job's settings say otherwise."""

import json
import tempfile
from pathlib import Path
from typing import Any

import pyarrow.parquet
from commits import check_is_running
from job import Job, report

from kleash.api import train


def details(metrics: dict[str, float], run: Path) -> dict[str, Any]:
    """What only the GPU benchmark shows."""
    file = run / "trajectories" / f"{metrics['iteration']:06d}.parquet"
    responses = pyarrow.parquet.ParquetFile(file).read(["completion_ids"])["completion_ids"]
    return {
        "broadcast": metrics["time/broadcast"],
        "lengths": responses.combine_chunks().value_lengths().to_pylist(),
        "metrics": {tag: value for tag, value in metrics.items() if not tag.startswith("time/")},
        "fast_paths": json.loads((run / "summary.json").read_text())["fast_paths"],
    }


def main(job: Job, scratch: str) -> None:
    def watch(metrics: dict[str, float]) -> None:
        figures = {phase: metrics[f"time/{phase}"] for phase in ("rollout", "update")}
        if job.is_cut_short:
            figures |= details(metrics, Path(scratch))
        report(**figures, steps=metrics["ppo/steps"], tokens=round(metrics["rollout/length"] * job.batch_size))
        is_last = metrics["iteration"] == job.iterations
        if job.source and is_last:
            check_is_running(Path(job.source), has_actors=job.settings.get("rollout.workers") != 0)
        if job.is_cut_short and is_last:
            raise SystemExit  # returning True would first save a checkpoint and the model: tens of GiB

    function = f"{Path(__file__).with_name('job.py')}:{job.function}"
    settings = {
        "model": job.model,
        "prompts": job.prompts,
        "reward": job.reward or function,
        **({} if job.is_cut_short else {"iterations": job.iterations}),
        "device": job.device,
        "kl": {"beta": job.beta},
        "rollout": {"batch_size": job.batch_size, "samples_per_prompt": job.samples, "max_new_tokens": job.new_tokens},
        "ppo": {"epochs": job.epochs, "minibatches": job.minibatches, "lr": job.lr},
        "eval": {"size": 0},
        "checkpoint": {"every": job.iterations + 1},  # only after the timed iterations: the peers save none
        "cluster": {"address": "local"},
    }
    train(settings, out=scratch, callbacks=[watch], **job.settings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Job.given(), folder)
