"""A sequence classifier, as a reward model in training and in scoring."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.conversations import Prompt, plain_text
from .compute import Compute
from .packing import Packer
from .source import context_length, is_causal
from .text import encode, render_chat


class Classifier:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, compute: Compute) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._compute = compute
        self.packer = (
            Packer(model) if is_causal(model.config) and isinstance(getattr(model, "score", None), nn.Module) else None
        )
        self.max_tokens = min(context_length(model.config) or 2**30, int(tokenizer.model_max_length))

    def encode(self, text: Prompt) -> tuple[list[int], bool]:
        """Token ids, and whether the start was cut off to fit. The response is at the end, so it is kept."""
        return encode_for(self.tokenizer, text, self.max_tokens)

    def hidden_states(self, sequences: Sequence[list[int]], tails: Sequence[int]) -> Tensor:
        """Of a causal model, at the last `tails[i]` tokens of sequence i; in fp32."""
        assert self.packer
        with self._compute.autocast():
            return self.packer.hidden_states(self.packer.batch(sequences, tails)).float()

    def logits(self, sequences: Sequence[list[int]]) -> Tensor:
        """[sequences, labels] in fp32."""
        if self.packer:
            # transformers would look for the last token by comparing with the pad token, which may be EOS.
            return self.model.get_submodule("score")(self.hidden_states(sequences, [1] * len(sequences)))
        rows = [torch.tensor(sequence, device=self.model.device) for sequence in sequences]
        ids = pad_sequence(rows, batch_first=True, padding_value=self.model.config.pad_token_id or 0)
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        with self._compute.autocast():
            return self.model(input_ids=ids, attention_mask=mask).logits.float()


def encode_for(tokenizer: PreTrainedTokenizerBase, text: Prompt, limit: int | None) -> tuple[list[int], bool]:
    if isinstance(text, str) or not tokenizer.chat_template:
        return encode(tokenizer, plain_text(text), limit)
    return encode(tokenizer, render_chat(tokenizer, text, add_generation_prompt=False), limit, add_special_tokens=False)
