"""TRL's names for settings, for error messages. By spelling alone, several lie nearest to the wrong one of ours."""

# Each has our names for it. The first that the command has is given.
_OURS = {
    "model_name_or_path sft_model_path": "model",
    "ref_model": "reference.model",
    "reward_funcs reward_model reward_model_path": "reward",
    "reward_weights": "reward.weight",
    "train_dataset dataset_name": "prompts data",
    "eval_dataset": "eval.data eval.prompts",
    "peft_config use_peft lora_r": "lora.rank",
    "lora_alpha": "lora.alpha",
    "lora_target_modules": "lora.targets",
    "output_dir run_name": "out",
    "max_steps total_episodes": "iterations",
    "num_train_epochs": "epochs iterations",
    "per_device_train_batch_size generation_batch_size": "rollout.batch_size batch_size",
    "gradient_accumulation_steps": "learner.microbatch_tokens microbatch_tokens",
    "steps_per_generation num_mini_batches": "ppo.minibatches",
    "num_iterations num_ppo_epochs": "ppo.epochs",
    "num_generations": "rollout.samples_per_prompt",
    "num_generations_eval": "eval.samples",
    "max_completion_length response_length": "rollout.max_new_tokens",
    "max_prompt_length": "max_tokens rollout.max_prompt_tokens",
    "max_length max_seq_length": "max_tokens rollout.max_new_tokens",
    "temperature": "rollout.temperature",
    "top_p": "rollout.top_p",
    "top_k": "rollout.top_k",
    "stop_token": "rollout.stop",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "rollout.max_turns",
    "learning_rate": "ppo.lr lr",
    "lr_scheduler_type": "ppo.decay decay",
    "warmup_steps warmup_ratio": "ppo.warmup warmup",
    "adam_epsilon": "ppo.adam_eps adam_eps",
    "weight_decay": "ppo.weight_decay",
    "max_grad_norm": "ppo.max_grad_norm",
    "beta kl_coef": "kl.beta",
    "loss_type importance_sampling_level": "algorithm loss",
    "scale_rewards": "ppo.advantage",
    "epsilon cliprange": "ppo.clip",
    "epsilon_high": "ppo.clip_high",
    "cliprange_value": "ppo.value_clip",
    "vf_coef": "ppo.value_coef",
    "mask_truncated_completions": "ppo.mask_truncated",
    "vllm_importance_sampling_correction vllm_importance_sampling_cap": "ppo.importance_cap",
    "use_vllm use_transformers_paged": "rollout.engine",
    "vllm_gpu_memory_utilization": "rollout.kv_cache_tokens",
    "center_rewards_coefficient": "center_coef",
    "bf16 fp16": "precision",
    "use_cpu": "device",
    "torch_compile": "compile",
    "full_determinism": "deterministic",
    "gradient_checkpointing": "learner.gradient_checkpointing",
    "fsdp deepspeed": "learner.fsdp",
    "eval_steps eval_strategy num_sample_generations": "eval.every",
    "save_steps save_strategy": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "report_to": "log",
}
_ADVICE = {
    "vllm_mode vllm_server_host vllm_server_port": "with rollout.engine=vllm, each worker starts its own server",
    "processing_class reward_processing_classes": "a folder has its tokenizer; in Python, pass (model, tokenizer)",
    "logging_steps logging_strategy": "every iteration is logged",
    "log_completions num_completions_to_print": "every response is stored, and `kleash show` prints them",
    "resume_from_checkpoint": "use `kleash resume RUN`",
    "remove_unused_columns": "every column reaches the reward functions",
    "shuffle_dataset": "the data is always shuffled",
    "disable_dropout": "dropout is always off",
    "lora_dropout dropout": "dropout is always off",
    "precompute_ref_log_probs": "DPO always does that",
    "ref_model": "the reference is the starting model",
    "optim adam_beta1 adam_beta2": "the optimiser is AdamW, with its usual betas",
    "per_device_eval_batch_size": "evaluation is batched as training is",
    "label_smoothing": "kleash's DPO has the plain sigmoid and IPO losses",
    "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps": "the reference never moves",
    "min_p repetition_penalty generation_kwargs": "kleash samples only with temperature, top_p and top_k",
    "push_to_hub hub_model_id": "upload the run's final/ folder with `hf upload`",
}
_NOTES = {
    "beta": " The same number is another leash here: docs/from-trl.md converts it.",
    "num_train_epochs": " An iteration is one batch.",
    "warmup_ratio": " It counts iterations.",
}


def trl_hint(key: str, names: list[str]) -> str | None:
    """What to say of an unknown `key` that is TRL's, given the command's own `names`."""
    ours = next((keys.split() for theirs, keys in _OURS.items() if key in theirs.split()), [])
    if known := [name for name in ours if name in names]:
        return f"Did you mean {known[0]}?{_NOTES.get(key, '')}"
    advice = next((text for theirs, text in _ADVICE.items() if key in theirs.split()), None)
    return advice and f"That is TRL's, and has no equivalent: {advice}."
