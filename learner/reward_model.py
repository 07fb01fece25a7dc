"""Train a reward model to score the chosen side of each pair above the rejected one."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from ..config.supervised import RewardModelSettings
from ..data.layouts import Pair
from ..models.classifier import Classifier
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


class RewardModelLearner(SupervisedLearner[Pair, Sides]):
    def __init__(self, source: ModelSource, settings: RewardModelSettings, compute: Compute) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)  # for the new head
            model = load_model(source, compute, AutoModelForSequenceClassification, new_head=True, num_labels=1)
        self._classifier = Classifier(model, source.tokenizer(), compute)
        self._classifier.max_tokens = min(self._classifier.max_tokens, settings.max_tokens)
        self._center_coef = settings.center_coef
        self._source = source
        self._adapters = add_adapters(model, settings.lora, settings.seed, is_classifier=True)
        super().__init__(model, settings)

    def encode(self, example: Pair) -> tuple[Sides, bool]:
        (chosen, cut), (rejected, other_cut) = map(self._classifier.encode, (example.chosen, example.rejected))
        return Sides(chosen, rejected), cut or other_cut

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
        chosen, rejected = self._classifier.logits([side for pair in examples for side in pair]).view(-1, 2).T
        # Ranking fixes only differences. The second term keeps the scores themselves around zero.
        loss = ranking_loss(chosen, rejected) + self._center_coef * (chosen + rejected).square()
        return loss, chosen > rejected
