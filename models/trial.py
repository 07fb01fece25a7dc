"""A few tokens through a model on the plain path, for its fast paths to be compared with."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .checks import UnsuitedError, require_close
from .parts import pad_token_id, trunk_of
from .trunk import Row, Trunk, mixed_precision
from .weights import trainable


def trial_ids(model: nn.Module, count: int, seed: int = 0) -> np.ndarray:
    """Tokens from all over the vocabulary. Neighbours differ, even in a vocabulary of three."""
    vocabulary = model.get_input_embeddings().weight.shape[0]  # pyright: ignore[reportCallIssue]
    return np.random.default_rng(seed).integers(1, max(vocabulary, 2), count).cumsum() % vocabulary


@torch.no_grad()
def check_scores_one_token(model: Any, is_mixed: bool) -> None:
    """A classifier's own logits must be its `score` layer's, at the last token that is not the pad token."""
    pad, passed = pad_token_id(model.config), []
    ids = [token for token in trial_ids(model, 4).tolist() if token != pad]
    last = len(ids) - 1
    ids += [pad] if pad in range(len(model.get_input_embeddings().weight)) else []
    inputs = {"input_ids": torch.tensor([ids], device=model.device), "use_cache": False}
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    with mixed_precision(model.device, is_mixed):
        with model.score.register_forward_hook(lambda _, read, wrote: passed.extend((read[0], wrote))):
            logits = model(**inputs).logits[0]
        hidden = trunk_of(model)(**inputs).last_hidden_state
    if not (len(passed) == 2 and passed[0].shape == hidden.shape and torch.equal(logits, passed[1][0, last])):
        raise UnsuitedError("the model does not read its score from one token")
    require_close(hidden, passed[0], 0.02, "the states that it scores")


class Trial:
    def __init__(self, trunk: Trunk, uses_bf16: bool) -> None:
        self._trunk = trunk
        # In bf16, two sound ways to compute a deep model differ by a few percent. A wrong mask differs by far more.
        self.tolerance, self._leak_tolerance = (0.1, 0.02) if uses_bf16 else (1e-4, 1e-6)
        ids = trial_ids(trunk.module, 11)
        self._row, self._others = Row(ids[:2], ids[2:5], np.arange(1, 5)), (ids[5:], ids[5:][::-1])
        self.input_ids = trunk.batch([self._row]).arguments["input_ids"]
        with torch.no_grad():
            self._alone = trunk.hidden_states(trunk.batch([self._row]))
        trunk.width = self._alone.shape[-1]

    @torch.no_grad()
    def check(self) -> None:
        """The trial sequence must have the outputs that it had alone, whatever lies before it in the row."""
        one, another = map(self._after, self._others)
        require_close(one, another, self._leak_tolerance, "sequences see each other: the outputs")
        require_close(one, self._alone, self.tolerance, "the outputs")

    @torch.no_grad()
    def check_held_prompt(self) -> None:
        with self._trunk.holding(self._row.prompt[:1]):
            held = self._trunk.hidden_states(self._trunk.batch([self._row]))
        require_close(held, self._alone, self.tolerance, "the outputs")

    def gradient(self, layer: nn.Module) -> Tensor:
        """Of a made-up loss, by one layer's trained parameters. It leaves no trace on them."""
        with torch.enable_grad():
            outputs = self._after(self._others[0])
            loss = (outputs * self._alone.roll(1, -1)).sum()
            gradients = torch.autograd.grad(loss, list(trainable(layer).values()), materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in gradients])

    def run_large(self, tokens: int, trained: nn.Module | None) -> None:
        """A compiler tunes its kernels for the first size that it sees, so that should be a usual one."""
        batch = self._trunk.batch([Row.at_end(self._others[number % 2]) for number in range(tokens // 6 + 2)])
        with torch.no_grad():
            self._trunk.hidden_states(batch)
        if trained:
            with torch.enable_grad():
                loss = self._trunk.hidden_states(batch).sum()
                torch.autograd.grad(loss, list(trainable(trained).values()), allow_unused=True)

    def _after(self, other: np.ndarray) -> Tensor:
        """Behind another sequence, and behind a longer one with the same prompt."""
        rows = [Row.at_end(other[:3]), Row(self._row.prompt, other, np.array([1])), self._row]
        return self._trunk.hidden_states(self._trunk.batch(rows))[2:]
