"""A causal language model as a policy. Sampler, reference and learner share its one log-prob function."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .compute import Compute
from .packing import Ids, Packer, microbatches


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature) in fp32; [..., vocabulary]."""
    logits = logits.float()
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)


def chosen(distribution: Tensor, tokens: Tensor) -> Tensor:
    """The log-prob of each token; [tokens, vocabulary] and [tokens] give [tokens]."""
    return distribution.gather(-1, tokens[:, None])[:, 0]


class Policy:
    def __init__(self, model: PreTrainedModel, compute: Compute) -> None:
        self.model = model
        self.compute = compute
        self.packer = Packer(model)
        if compute.uses_bf16:
            _keep_head_in_fp32(model)

    def forward(self, **inputs: Any) -> Any:
        with self.compute.autocast():
            return self.model(**inputs)

    def distributions(self, prompts: Sequence[Ids], responses: Sequence[Ids], temperature: float) -> Tensor:
        """The log-distribution that each response token was drawn from; [tokens, vocabulary]."""
        batch = self.packer.before_each_token(prompts, responses)
        logits = batch.run(self.forward, logits_to_keep=batch.wanted).logits
        return log_distribution(logits if logits.ndim == 2 else logits[batch.wanted], temperature)

    def tokens(self, responses: Sequence[Ids]) -> Tensor:
        return torch.tensor(np.concatenate(responses), dtype=torch.long, device=self.model.device)

    @torch.no_grad()
    def log_probs(
        self, prompts: Sequence[Ids], responses: Sequence[Ids], temperature: float, microbatch_tokens: int
    ) -> Tensor:
        """log π of every response token, end to end, without gradients."""
        lengths = [len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True)]
        return torch.cat(
            [
                chosen(
                    self.distributions(prompts[rows], responses[rows], temperature),
                    self.tokens(responses[rows]),
                )
                for rows in microbatches(lengths, microbatch_tokens)
            ]
        )


def _keep_head_in_fp32(model: PreTrainedModel) -> None:
    """GPT-2's logits lie near -100, where bf16's steps are half a nat apart."""
    head: Any = model.get_output_embeddings()
    forward = head.forward

    def in_fp32(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float())

    head.forward = in_fp32
