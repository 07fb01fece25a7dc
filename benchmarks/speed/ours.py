"""A job in kleash, through Ray unless the job's settings say otherwise."""

import tempfile
from pathlib import Path

from job import Job, is_over, report

from kleash.api import train


def main(job: Job, scratch: str) -> None:
    def watch(metrics: dict[str, float]) -> bool:
        figures = {phase: metrics[f"time/{phase}"] for phase in ("rollout", "update")}
        if "eval/kl" in metrics:
            figures |= {"reward": metrics["eval/reward"], "kl": metrics["eval/kl"], "evaluating": metrics["time/eval"]}
        report(**figures, steps=metrics["ppo/steps"], tokens=round(metrics["rollout/length"] * job.batch_size))
        return "kl" in figures and is_over(figures["reward"], figures["kl"])

    reward = (
        {"model": job.reward, "label": job.label} if job.reward else f"{Path(__file__).with_name('job.py')}:letters"
    )
    settings = {
        "model": job.model,
        "prompts": job.prompts,
        "reward": reward,
        "iterations": job.iterations,
        "device": "cpu",
        "kl": {"beta": job.beta},
        "rollout": {"batch_size": job.batch_size, "samples_per_prompt": job.samples, "max_new_tokens": job.new_tokens},
        "ppo": {"epochs": job.epochs, "minibatches": job.minibatches, "lr": job.lr},
        "eval": {"prompts": job.held_out, "every": job.eval_every} if job.held_out else {"size": 0},
        "checkpoint": {"every": job.iterations + 1},  # only after the timed iterations: the peers save none
        "cluster": {"address": "local"},
    }
    train(settings, out=scratch, callbacks=[watch], **job.settings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Job.given(), folder)
