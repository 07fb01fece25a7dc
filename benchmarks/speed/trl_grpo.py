"""A job in TRL's GRPOTrainer, set up as fast as its options allow on a CPU. Runs in the peer's environment."""

import tempfile
import time
from typing import Any

from datasets import Dataset
from job import Job, letters, report
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Watch(TrainerCallback):
    """The reward function is the last step of a rollout, so it marks where the update starts."""

    def __init__(self) -> None:
        self._start = self._update_start = time.perf_counter()
        self._tokens = 0

    def reward(self, completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._update_start, self._tokens = time.perf_counter(), sum(map(len, completion_ids))
        return letters(completions)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        end = time.perf_counter()
        report(rollout=self._update_start - self._start, update=end - self._update_start, steps=1, tokens=self._tokens)
        self._start = end


def main(job: Job, scratch: str) -> None:
    config = GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        per_device_train_batch_size=job.batch_size,
        num_generations=job.samples,
        max_completion_length=job.new_tokens,
        max_steps=job.iterations,
        learning_rate=job.lr,
        beta=job.beta,
    )
    watch, prompts = Watch(), Dataset.from_dict({"prompt": job.prompts})
    GRPOTrainer(job.model, reward_funcs=watch.reward, args=config, train_dataset=prompts, callbacks=[watch]).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Job.given(), folder)
