"""A job in TRL's PPOTrainer, set up as fast as its options allow. Runs in the peer's environment."""

import tempfile
from typing import Any

import torch
from datasets import Dataset
from job import UNUSED_TOKEN, Job, report
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer
from trl_common import common_settings, now


class Watch(TrainerCallback):
    def __init__(self, job: Job, trainer: Any) -> None:
        self._job = job
        self._start = self._update_start = now()
        self._steps = 0
        trainer.reward_model.score.register_forward_hook(self._note_update_start)  # the rollout's last step
        getattr(trainer.optimizer, "optimizer", trainer.optimizer).register_step_post_hook(self._count_step)

    def _note_update_start(self, *_: Any) -> None:
        self._update_start = now()

    def _count_step(self, *_: Any) -> None:
        self._steps += 1

    def on_step_end(self, *_: Any, **__: Any) -> None:
        end = now()
        figures = {"rollout": self._update_start - self._start, "update": end - self._update_start}
        report(**figures, steps=self._steps, tokens=self._job.batch_size * self._job.new_tokens)
        self._start, self._steps = now(), 0


def main(job: Job, scratch: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left", pad_token=UNUSED_TOKEN)
    frozen = "bfloat16" if job.device == "cuda" else job.dtype
    critic = AutoModelForSequenceClassification.from_pretrained(job.model, num_labels=1, dtype=job.dtype)
    torch.nn.init.zeros_(critic.score.weight)  # as in kleash; a random head would slow its learning
    reward = AutoModelForSequenceClassification.from_pretrained(job.reward, dtype=frozen)
    microbatch = job.microbatch or job.batch_size
    config = PPOConfig(
        **common_settings(job, scratch),
        num_sample_generations=0,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=job.batch_size // microbatch,
        total_episodes=job.batch_size * job.iterations,
        num_mini_batches=job.minibatches,
        num_ppo_epochs=job.epochs,
        response_length=job.new_tokens,
        temperature=1.0,
        adam_epsilon=1e-5,
        kl_coef=job.beta,
        seed=0,
    )
    prompts = Dataset.from_dict({"input_ids": tokenizer(job.prompts)["input_ids"]})
    policy, reference = (AutoModelForCausalLM.from_pretrained(job.model, dtype=kind) for kind in (job.dtype, frozen))
    trainer = PPOTrainer(config, tokenizer, policy, reference, reward, prompts, critic, eval_dataset=prompts)
    if job.microbatch:
        # One step for each minibatch. TRL would take one for each batch, or in the data's last batch each microbatch.
        accumulation = {"num_steps": job.batch_size // job.minibatches // microbatch, "sync_with_dataloader": False}
        trainer.accelerator.gradient_state.plugin_kwargs.update(accumulation)
    trainer.add_callback(Watch(job, trainer))
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Job.given(), folder)
