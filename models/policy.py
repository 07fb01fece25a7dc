"""A causal language model as a policy. Sampler, reference and learner share its one log-prob function."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .compute import Compute
from .critic import value_head
from .head import Objective, chosen, chunked_log_probs, chunked_loss, log_distribution, plain_loss
from .packing import Batch, Ids, Packer


class Pass(NamedTuple):
    """What one forward pass gives. All but `loss` are [tokens]; without an objective there are only `logprobs`."""

    logprobs: Tensor
    loss: Any = None
    entropy: Any = None
    values: Any = None  # with a shared critic


class Policy(nn.Module):
    def __init__(self, model: PreTrainedModel, compute: Compute, has_critic: bool = False) -> None:
        super().__init__()
        self.model = model
        self.compute = compute
        self.packer = Packer(model)
        self.value_head = value_head(self.packer.width, model.device) if has_critic else None
        if compute.uses_bf16:
            _keep_head_in_fp32(model)
        self._has_linear_head = self._logits_are_the_heads()

    def run(self, **inputs: Any) -> tuple[Any, Tensor]:
        """The model's own forward pass, and what its head read."""
        head: Any = self.model.get_output_embeddings()
        read = []
        with head.register_forward_pre_hook(lambda _, given: read.append(given[0])), self.compute.autocast():
            return self.model(**inputs), read[0]

    def values(self, hidden: Tensor) -> Tensor | None:
        """The shared critic reads the trunk but doesn't train it, so the policy's gradient stays the objective's."""
        if self.value_head is None:
            return None
        return self.value_head(nn.functional.layer_norm(hidden.detach().float(), hidden.shape[-1:]))[..., 0]

    def forward(
        self, prompts: Sequence[Ids], responses: Sequence[Ids], temperature: float, objective: Objective | None = None
    ) -> Pass:
        batch, tokens = self.packer.before_each_token(prompts, responses), self.tokens(responses)
        if head := self.linear_head():
            with self.compute.autocast():
                hidden = self.packer.hidden_states(batch).float()
            if objective is None:
                return Pass(chunked_log_probs(hidden, head, tokens, temperature))
            loss, logprobs, entropy = chunked_loss(hidden, head, tokens, temperature, objective)
        else:
            distribution, hidden = self._distributions(batch, temperature)
            if objective is None:
                return Pass(chosen(distribution, tokens))
            loss, logprobs, entropy = plain_loss(distribution, tokens, objective)
        return Pass(logprobs, loss, entropy, self.values(hidden))

    def distributions(self, prompts: Sequence[Ids], responses: Sequence[Ids], temperature: float) -> Tensor:
        """The log-distribution that each response token was drawn from; [tokens, vocabulary]."""
        return self._distributions(self.packer.before_each_token(prompts, responses), temperature)[0]

    def tokens(self, responses: Sequence[Ids]) -> Tensor:
        return torch.tensor(np.concatenate(responses), dtype=torch.long, device=self.model.device)

    @torch.no_grad()
    def log_probs(
        self, prompts: Sequence[Ids], responses: Sequence[Ids], temperature: float, microbatch_tokens: int
    ) -> Tensor:
        """log π of every response token, end to end, without gradients."""
        cuts = self.packer.microbatches(prompts, responses, microbatch_tokens)
        return torch.cat([self(prompts[rows], responses[rows], temperature).logprobs for rows in cuts])

    def linear_head(self) -> nn.Linear | None:
        """The head, unless the model does more to its logits, as Gemma 2 does, or adapters have wrapped it."""
        head = self.model.get_output_embeddings()
        return head if self._has_linear_head and type(head) is nn.Linear else None

    def _distributions(self, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
        output, hidden = batch.run(self.run, logits_to_keep=batch.wanted)
        return log_distribution(batch.pick(output.logits), temperature), batch.pick(hidden)

    @torch.no_grad()
    def _logits_are_the_heads(self) -> bool:
        head: Any = self.model.get_output_embeddings()
        made, batch = [], self.packer.batch([[0, 1]], [2])
        with head.register_forward_hook(lambda *call: made.append(call[-1].clone())), self.compute.autocast():
            output, read = batch.run(self.run)
            is_the_trunks = torch.equal(batch.pick(read), self.packer.hidden_states(batch))
        return is_the_trunks and torch.equal(output.logits, made[0])


def _keep_head_in_fp32(model: PreTrainedModel) -> None:
    """GPT-2's logits lie near -100, where bf16's steps are half a nat apart."""
    head: Any = model.get_output_embeddings()
    forward = head.forward

    def in_fp32(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return forward(hidden.float())

    head.forward = in_fp32
