"""Train a reward model to score the chosen side of each pair above the rejected one."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..config.errors import InputError
from ..config.supervised import RewardModelSettings
from ..data.layouts import Pair
from ..models.classifier import Classifier, encode_for
from ..models.compute import Compute
from ..models.export import save_model
from ..models.loading import load_model
from ..models.lora import add_adapters
from ..models.source import ModelSource
from .losses import ranking_loss
from .supervised import SupervisedLearner


class Sides(NamedTuple):
    chosen: list[int]
    rejected: list[int]
    answer: int  # how many tokens at the end of `chosen` are not the prompt's


class RewardModelLearner(SupervisedLearner[Pair, Sides]):
    def __init__(self, source: ModelSource, settings: RewardModelSettings, compute: Compute) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)  # for the new head
            model = load_model(source, compute, AutoModelForSequenceClassification, new_head=True, num_labels=1)
        self._classifier = Classifier(model, source.tokenizer(), compute)
        self._classifier.max_tokens = min(self._classifier.max_tokens, settings.max_tokens)
        self._center_coef = settings.center_coef
        self._lm_coef = settings.lm_coef
        self._lm_head = self._load_lm_head(source, compute) if settings.lm_coef else None
        self._source = source
        self._adapters = add_adapters(model, settings.lora, settings.seed, is_classifier=True)
        super().__init__(model, settings)

    def encode(self, example: Pair) -> tuple[Sides, bool]:
        (chosen, cut), (rejected, other_cut) = map(self._classifier.encode, (example.chosen, example.rejected))
        whole, prompt = (
            encode_for(self._classifier.tokenizer, text, None)[0] if self._lm_coef else []
            for text in (example.chosen, example.prompt)
        )
        answer = len(whole) - sum(takewhile(bool, map(eq, whole, prompt)))
        return Sides(chosen, rejected, max(min(answer, len(chosen) - 1), 0)), cut or other_cut

    def save(self, folder: Path) -> None:
        model, tokenizer = self._classifier.model, self._classifier.tokenizer
        if model.config.pad_token_id is None:  # transformers needs one to score a batch; no token is added
            model.config.pad_token_id = tokenizer.pad_token_id
        save_model(folder, model, self._source, self._adapters)

    def _tokens(self, example: Sides) -> int:
        return len(example.chosen) + len(example.rejected)

    def _terms(self, example: Sides) -> int:
        return 1

    def _forward(self, examples: Sequence[Sides]) -> tuple[Tensor, Tensor]:
        chosen, rejected = self._classifier.logits([side for pair in examples for side in pair[:2]]).view(-1, 2).T
        # Ranking fixes only differences. The second term keeps the scores themselves around zero.
        loss = ranking_loss(chosen, rejected) + self._center_coef * (chosen + rejected).square()
        if self._lm_coef:
            loss = loss + self._lm_coef * self._answer_losses(examples)
        return loss, chosen > rejected

    def _answer_losses(self, examples: Sequence[Sides]) -> Tensor:
        """The mean cross-entropy of each chosen answer. To rank near misses, a trunk has to know the answer."""
        assert self._lm_head is not None
        answers = [pair.chosen[len(pair.chosen) - pair.answer :] for pair in examples]
        before = [pair.chosen[:-1] or pair.chosen for pair in examples]
        hidden = self._classifier.hidden_states(before, list(map(len, answers)))
        tokens = torch.tensor([token for answer in answers for token in answer], dtype=torch.long, device=hidden.device)
        losses = torch.nn.functional.cross_entropy(hidden @ self._lm_head.T, tokens, reduction="none")
        return torch.stack([own.sum() / max(len(own), 1) for own in losses.split(list(map(len, answers)))])

    def _load_lm_head(self, source: ModelSource, compute: Compute) -> Tensor:
        """The embeddings themselves where the head is tied to them; else the starting model's head, frozen."""
        if not self._classifier.packer:
            raise InputError(f"lm_coef needs a causal language model to start from, and {source.name} is not one.")
        model: Any = self._classifier.model
        if model.config.tie_word_embeddings:
            return model.get_input_embeddings().weight
        model = load_model(source, compute)
        return model.get_output_embeddings().weight.detach()
