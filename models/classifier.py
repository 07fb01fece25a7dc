"""A sequence classifier, as a reward model in training and in scoring."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from ..data.conversations import Prompt, plain_text
from ..storage.samples import Ids
from ..storage.stored import ScoredToken
from .lengths import context_length
from .parts import pad_token_id
from .prepare import Prepared
from .text import encode, encode_chat
from .trunk import Row, mixed_precision

CROSS_ENCODER_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")  # in a config, newer first


class Classifier(nn.Module):
    def __init__(self, prepared: Prepared, scored_token: ScoredToken = "last_not_pad") -> None:
        super().__init__()
        self.model, self.trunk, self._is_mixed = prepared.model, prepared.trunk, prepared.is_mixed
        self._pad, self._scored_token = pad_token_id(self.model.config), scored_token
        if self.trunk:  # the head of a causal model is one small layer, which scores in fp32
            self.model.get_submodule("score").float()

    def logits(self, sequences: Sequence[Ids], token_types: Sequence[Ids] = ()) -> Tensor:
        """[sequences, labels] in fp32. Token types need a model that was prepared with `reads_token_types`."""
        if self.trunk:
            rows = [Row.at(ids, self.scored_position(ids)) for ids in sequences]
            return self.score(self.trunk.hidden_states(self.trunk.batch(rows)))
        inputs = {
            "input_ids": self._padded(sequences, self._pad or 0),
            "attention_mask": self._padded([[1] * len(ids) for ids in sequences], 0),
            **({"token_type_ids": self._padded(token_types, 0)} if token_types else {}),
        }
        with mixed_precision(self.model.device, self._is_mixed):
            return self.model(**inputs).logits.float()

    def scored_position(self, ids: Ids) -> int:
        """Where a causal model's score is read."""
        position = len(ids) - 1
        while position and ids[position] == self._pad and self._scored_token == "last_not_pad":
            position -= 1
        return position

    def score(self, hidden: Tensor) -> Tensor:
        return self.model.get_submodule("score")(hidden.float())

    def _padded(self, rows: Sequence[Ids], value: int) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], True, value).to(self.model.device, non_blocking=True)


def token_limit(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> int:
    return min(context_length(config) or 2**30, int(tokenizer.model_max_length))


def encode_for(tokenizer: PreTrainedTokenizerBase, text: Prompt, limit: int | None) -> tuple[list[int], bool]:
    """Token ids, and whether the start was cut off to fit. The response is at the end, so it is kept."""
    if isinstance(text, str) or not tokenizer.chat_template:
        return encode(tokenizer, plain_text(text), limit)
    return encode_chat(tokenizer, text, limit, add_generation_prompt=False)


def encode_pair(
    tokenizer: PreTrainedTokenizerBase, prompt: Prompt, response: str, limit: int
) -> tuple[list[int], list[int], bool]:
    """Token ids; their types, if the tokenizer gives any; and whether the longer text was cut to fit."""
    texts = [plain_text(prompt)], [response]  # outside a list, an empty response would count as no second text
    encoded: Any = tokenizer(*texts, verbose=False)
    if was_cut := len(encoded["input_ids"][0]) > limit:
        encoded = tokenizer(*texts, truncation="longest_first", max_length=limit)
    return encoded["input_ids"][0], encoded.get("token_type_ids", [[]])[0], was_cut
