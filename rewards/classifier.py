"""A Hugging Face classifier as a scorer. It reads text, with its own tokenizer."""

from functools import cached_property
from itertools import repeat

import torch
from transformers import AutoModelForSequenceClassification

from ..config.errors import InputError
from ..data.conversations import Prompt, as_chat, with_reply, with_turns
from ..data.messages import Message
from ..models.chat_checks import shows_tool_turns
from ..models.checks import require_close
from ..models.classifier import Classifier, encode_for, encode_pair
from ..models.compute import Compute
from ..models.frozen import load_frozen
from ..models.lengths import longest_input, tokens_in_one_pass
from ..models.passes import microbatches
from ..models.prepare import Use, prepare
from ..models.source import ModelSource
from .protocol import Scorer, Scores, ScoringBatch
from .readings import Reading

_ONE_TEXT = Reading()


def label_index(source: ModelSource, label: str | None) -> int | None:
    """Which label's probability is the score. None for a one-output model, whose output is the score."""
    config = source.config()
    architectures = config.architectures or ["a model with no head"]
    if not any(name.endswith("SequenceClassification") for name in architectures):
        raise InputError(
            f"{source.name} can't score: it is {architectures[0]}, with no trained scoring head. "
            "Use a sequence classifier, or train one with `kleash reward`."
        )
    labels = {str(name): int(index) for index, name in (config.id2label or {}).items()}
    if len(labels) == 1:
        if label is not None:
            raise InputError(f"{source.name} has one output, which is the score. Remove label={label}.")
        return None
    for name, index in labels.items():
        if name == label or (label not in labels and name.casefold() == str(label).casefold()):
            return index
    problem = "no label is named" if label is None else f"it has no label {label}"
    raise InputError(f"{source.name} has the labels {', '.join(labels)}, and {problem}. Set label to one of them.")


class ModelScorer(Scorer):
    def __init__(
        self, source: ModelSource, label: str | None, chat: bool, compute: Compute, reading: Reading = _ONE_TEXT
    ) -> None:
        self._label, self._activation = label_index(source, label), getattr(torch.nn, reading.activation)()
        self._chat, self._text_pair = chat, reading.as_pair
        self._tokenizer = source.tokenizer()
        use = Use(reads_token_types=reading.as_pair and "token_type_ids" in self._tokenizer.model_input_names)
        prepared = prepare(load_frozen(source, compute, AutoModelForSequenceClassification), compute, use)
        self.fast_paths = prepared.fast_paths
        self._classifier, config = Classifier(prepared, source.scored_token), prepared.model.config
        self._max_tokens = min(longest_input(config) or 2**30, int(self._tokenizer.model_max_length))
        self._pass_tokens = tokens_in_one_pass(config, self.fast_paths.pass_tokens(compute.pass_tokens, compute))
        if not prepared.trunk and not self.fast_paths.attempt("batching", self._check_padding_changes_nothing):
            self._pass_tokens = 1

    @torch.no_grad()
    def score(self, batch: ScoringBatch) -> Scores:
        encoded = list(map(self._encode, batch.prompts, batch.completions, batch.messages or repeat(None)))
        # Texts of like length go together, so that an encoder pads little. One with no tokens has no score.
        order = sorted((row for row, (ids, *_) in enumerate(encoded) if ids), key=lambda row: len(encoded[row][0]))
        sequences, types = [encoded[row][0] for row in order], [encoded[row][1] for row in order if encoded[row][1]]
        values: list[float | None] = [float("nan")] * len(encoded)
        passes = microbatches([len(sequence) for sequence in sequences], self._pass_tokens)
        if logits := [self._classifier.logits(sequences[rows], types[rows]) for rows in passes]:
            for row, score in zip(order, self._from_logits(torch.cat(logits)).tolist(), strict=True):
                values[row] = score
        return Scores(values, cut=[was_cut for *_, was_cut in encoded])

    def _encode(
        self, prompt: Prompt, completion: str, turns: list[Message] | None
    ) -> tuple[list[int], list[int], bool]:
        """Token ids, their types if they have any, and whether the text was cut to fit."""
        if self._text_pair:
            return encode_pair(self._tokenizer, prompt, completion, self._max_tokens)
        prompt = as_chat(prompt) if self._chat else prompt
        text = with_reply(prompt, completion)
        has_calls = any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns or ())
        can_read_turns = not has_calls or self._shows_tool_turns  # else it reads the transcript
        if turns and isinstance(prompt, list) and can_read_turns:
            text = with_turns(prompt, [*prompt, *turns])
        ids, was_cut = encode_for(self._tokenizer, text, self._max_tokens)
        return ids, [], was_cut

    @cached_property
    def _shows_tool_turns(self) -> bool:
        return shows_tool_turns(self._tokenizer)

    @torch.no_grad()
    def _check_padding_changes_nothing(self) -> None:
        """Some models read padding in spite of its mask, or expect it on the left."""
        texts = [encode_for(self._tokenizer, "a b " * count, self._max_tokens)[0] for count in (3, 4, 5, 6, 12)]
        alone = torch.cat([self._classifier.logits([ids]) for ids in texts])
        is_rounded = self._classifier.model.dtype != torch.float32
        require_close(self._classifier.logits(texts), alone, 0.1 if is_rounded else 1e-3, "a padded batch's scores")

    def _from_logits(self, logits: torch.Tensor) -> torch.Tensor:
        if self._label is None:
            return self._activation(logits[:, 0])
        is_multi_label = self._classifier.model.config.problem_type == "multi_label_classification"
        return (logits.sigmoid() if is_multi_label else logits.softmax(-1))[:, self._label]
