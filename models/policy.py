"""A causal language model as a policy. Sampler, reference and learner share its one log-prob function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..storage.samples import Sample, action_counts
from .checks import UnsuitedError
from .compute import to_device
from .critic import value_head
from .head import ChunkedHead, HeadOutput, HeadQuery, Loss, chunk_logits, plain_head
from .passes import Passes
from .prepare import Prepared
from .products import Products
from .trial import trial_ids
from .trunk import ModelInputs, Row

_BELOW_ANY_CAP, _ABOVE_ANY_CAP = 2.0**-20, 2.0**20


class Policy(nn.Module):
    def __init__(self, prepared: Prepared, has_critic: bool = False) -> None:
        super().__init__()
        assert prepared.trunk
        self.model, self.trunk, self.compute = prepared.model, prepared.trunk, prepared.compute
        self.adapters, self.fast_paths = prepared.adapters, prepared.fast_paths
        self.value_head = value_head(self.trunk.width, self.model.device) if has_critic else None
        self.chunked_head: ChunkedHead | None = None
        self.fast_paths.attempt("chunked_head", lambda: self._fit_chunked_head(prepared.head_products))

    def forward(
        self,
        samples: Sequence[Sample],
        temperature: float,
        loss: Loss | None = None,
        marks_greedy: bool = False,
        alike: tuple[int, ...] = (),
    ) -> tuple[HeadOutput, Tensor | None]:
        """One forward pass. With a shared critic, it also gives the value before each action."""
        batch = self.trunk.batch([Row.before_each_action(sample) for sample in samples])
        actions = to_device(np.concatenate([sample.actions for sample in samples]), self.model.device)
        cuts = [sample.kept for sample in samples if sample.kept is not None]
        kept = np.concatenate(cuts) if cuts else None
        query = HeadQuery(actions, action_counts(samples), temperature, loss, marks_greedy, kept, alike)
        if self.chunked_head:
            hidden = self.trunk.hidden_states(batch)
            return self.chunked_head(hidden, query), self.values(hidden)
        logits, hidden = self.logits(batch)
        return plain_head(logits, query), self.values(hidden)

    @torch.no_grad()
    def log_probs(self, samples: Sequence[Sample], temperature: float, alike: tuple[int, ...] = ()) -> Tensor:
        """log π of each action; [actions]. The tokens `alike` count as one."""
        passes = Passes(samples, self.fast_paths.pass_tokens(self.compute.pass_tokens, self.compute), 1, self.trunk)
        return torch.cat([self(samples[rows], temperature, alike=alike)[0].logprobs for rows in passes])

    def logits(self, batch: ModelInputs) -> tuple[Tensor, Tensor]:
        """The model's own logits at the wanted positions, and the hidden states that they were made from."""
        head = self._head()
        with head.register_forward_pre_hook(lambda _, given: batch.pick(given[0])[None]):
            output, hidden = self.run(**batch.arguments)
        return output.logits[0], hidden[0]

    def run(self, **inputs: Any) -> tuple[Any, Tensor]:
        """The model's own forward pass, and what its head read."""
        read = []
        with self._head().register_forward_pre_hook(lambda _, given: read.append(given[0])), self.trunk.autocast():
            return self.model(**inputs), read[0]

    def values(self, hidden: Tensor) -> Tensor | None:
        """The shared critic reads the trunk but doesn't train it, so the policy's gradient stays the objective's."""
        if self.value_head is None:
            return None
        normed = nn.functional.layer_norm(hidden.detach().float(), hidden.shape[-1:])
        return nn.functional.linear(normed, self.value_head.weight.float(), self.value_head.bias.float())[..., 0]

    def _head(self) -> Any:
        return self.model.get_output_embeddings()

    @torch.no_grad()
    def _fit_chunked_head(self, products: Products) -> None:
        """Measure what the model does before and after its linear layer, with known numbers in that layer's place."""
        if type(head := self._head()) is not nn.Linear:
            raise UnsuitedError("the LM head is not a plain linear layer")
        usual_forward, device = head.forward, self.model.device
        ids = to_device(trial_ids(self.model, 3)[None], device)
        marked = torch.linspace(-100, 100, 3 * head.out_features, device=device).view(3, -1)
        marked[0, :1], marked[1, :1] = _BELOW_ANY_CAP, _ABOVE_ANY_CAP
        head.forward = lambda _: marked[None].clone()
        try:
            with self.trunk.own_attention(), self.trunk.module.register_forward_hook(_widen), self.trunk.autocast():
                output, read = self.run(input_ids=ids, use_cache=False)
                hidden = self.trunk.module(input_ids=ids, use_cache=False).last_hidden_state
        finally:
            head.forward = usual_forward
        logits, largest = output.logits[0].float(), hidden.abs().argmax()
        before, after = float(read.take(largest) / hidden.take(largest)), float(logits[0, 0]) / _BELOW_ANY_CAP
        if _are_equal(read, before * hidden) and (before == 1 or head.bias is None):
            for cap in (None, float(logits[1, 0])):
                fitted = ChunkedHead(head, products, chunk_logits(self.compute), after, cap)
                if _are_equal(logits, fitted.scaled(marked.clone())):
                    self.chunked_head = replace(fitted, scale=before * after)
                    return
        raise UnsuitedError("the model does more to its logits than one linear layer, a scale and a soft cap")


def _widen(_: nn.Module, __: Any, output: Any) -> None:
    """So that a scale is not measured through bf16's rounding."""
    output.last_hidden_state = output.last_hidden_state.float()


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one.float(), other, rtol=1e-5, atol=0)
