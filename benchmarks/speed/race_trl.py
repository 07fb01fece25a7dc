"""The race's recipe in TRL's GRPOTrainer, with kleash's checker as the reward. Runs in the peer's environment."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from job import report
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from kleash.rewards.math_answers import math_match

LONGEST_SECONDS = 3600
MICROBATCH = 8


def is_right(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [math_match(turns[-1]["content"], gold) for turns, gold in zip(completions, answer, strict=True)]


class Watch(TrainerCallback):
    def __init__(self, task: dict[str, Any]) -> None:
        self._task, self._start = task, time.time()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, processing_class: Any, **_: Any) -> None:
        step, before, figures = state.global_step, time.time(), {}
        control.should_training_stop |= before - self._start > LONGEST_SECONDS
        if control.should_training_stop or step % self._task["eval_every"] == 0:
            figures["accuracy"] = self._accuracy(model, processing_class)
        report(**figures, evaluating=(idle := time.time() - before))
        self._start += idle

    @torch.random.fork_rng()
    def _accuracy(self, model: Any, tokenizer: Any) -> float:
        """As kleash does it: one sample for each held-out prompt, at temperature 1."""
        marks, held_out = [], self._task["held_out"]
        for rows in (held_out[start : start + 64] for start in range(0, len(held_out), 64)):
            prompts = tokenizer.apply_chat_template(
                [row["prompt"] for row in rows],
                add_generation_prompt=True,
                padding=True,
                tokenizer_kwargs={"padding_side": "left"},
                return_tensors="pt",
            )
            ids = model.generate(
                **prompts, do_sample=True, top_k=0, max_new_tokens=self._task["new_tokens"], use_cache=True
            )
            texts = tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
            marks += [math_match(text, row["answer"]) for text, row in zip(texts, rows, strict=True)]
        return fmean(marks)


def main(task: dict[str, Any], scratch: str) -> None:
    """TRL's defaults, but for those that cost time on a CPU: bf16 and gradient checkpointing."""
    config = GRPOConfig(
        output_dir=scratch,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        seed=task["seed"],
        learning_rate=task["lr"],
        per_device_train_batch_size=MICROBATCH,
        gradient_accumulation_steps=task["batch_size"] // MICROBATCH,
        num_generations=task["samples"],
        max_completion_length=task["new_tokens"],
        max_steps=task["iterations"],
    )
    lora = LoraConfig(r=task["rank"], lora_alpha=2 * task["rank"], target_modules="all-linear", task_type="CAUSAL_LM")
    watch, rows = Watch(task), Dataset.from_list(task["training"])
    GRPOTrainer(
        task["model"], reward_funcs=is_right, args=config, train_dataset=rows, peft_config=lora, callbacks=[watch]
    ).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(json.loads(Path(sys.argv[1]).read_text()), folder)
