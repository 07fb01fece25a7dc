"""From the trunk's output to log-probs and a loss, a chunk of tokens at a time, so that few logits exist at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .compute import Compute, to_device
from .passes import microbatches
from .products import Products

CPU_CHUNK_LOGITS = 20_000_000  # 80 MB, or 400 tokens of GPT-2: enough to multiply at full speed
GPU_CHUNK_LOGITS = 2**28  # 1 GiB, or 1,766 tokens of Qwen
_GRADIENT_PARTS = 8


@dataclass(frozen=True)
class Loss:
    """A pure function of whole responses' log-probs.

    `of(rows, logprobs)` gets a slice of the samples, and their log-probs as [actions]. What it returns is summed.
    The slice never cuts a response, nor a run of `together` samples, such as a pair.
    """

    of: Callable[[slice, Tensor], Tensor]
    together: int = 1
    entropy_bonus: float = 0.0  # this much of each action's entropy is taken from the loss


def chunk_logits(compute: Compute) -> int:
    return GPU_CHUNK_LOGITS if compute.is_gpu else CPU_CHUNK_LOGITS


class HeadOutput(NamedTuple):
    """All but `loss` are [actions], with no gradient. Those that were not asked for are None."""

    logprobs: Tensor
    loss: Any = None
    entropy: Any = None  # comes with a loss
    is_greedy: Any = None  # whether the action is the most likely token


def log_distribution(logits: Tensor, temperature: float) -> Tensor:
    """log softmax(logits / temperature) in fp32; [..., vocabulary]."""
    logits = logits.float()
    return torch.log_softmax(logits if temperature == 1 else logits / temperature, dim=-1)


def among_likeliest(distribution: Tensor, actions: Tensor, kept: np.ndarray) -> Tensor:
    """Each row renormalised over its `kept` most likely tokens, as top-p or top-k did when the action was sampled.

    The action is always one of them. So once the weights have moved, its log-prob is still finite, and continuous.
    """
    ranked = distribution.detach().scatter(1, actions[:, None], torch.inf)
    last = ranked.topk(int(kept.max(initial=1))).values.gather(1, to_device(kept - 1, ranked.device)[:, None])
    return distribution.masked_fill(ranked < last, -torch.inf).log_softmax(-1)


def chosen(distribution: Tensor, tokens: Tensor) -> Tensor:
    """The log-prob of each token; [tokens, vocabulary] and [tokens] give [tokens]."""
    return distribution.gather(-1, tokens[:, None])[:, 0]


def entropy(distribution: Tensor) -> Tensor:
    """Of log-distributions, [tokens, vocabulary]."""
    return -(distribution.exp() * distribution.clamp(min=torch.finfo().min)).sum(-1)


class HeadQuery(NamedTuple):
    """What one forward pass asks of the head."""

    actions: Tensor
    counts: np.ndarray  # each sample's number of actions
    temperature: float
    loss: Loss | None = None
    marks_greedy: bool = False
    kept: np.ndarray | None = None  # for each action, how many tokens top-p or top-k left
    alike: tuple[int, ...] = ()  # each of these tokens gets the probability of them all. Only without a loss

    def distribution(self, logits: Tensor, at: slice = slice(None)) -> Tensor:
        """From the logits of the actions `at`."""
        distribution = log_distribution(logits, self.temperature)
        if len(self.alike) > 1:
            alike = to_device(np.array(self.alike), distribution.device)
            distribution[:, alike] = distribution[:, alike].logsumexp(-1, keepdim=True)
        return distribution if self.kept is None else among_likeliest(distribution, self.actions[at], self.kept[at])


def plain_head(logits: Tensor, query: HeadQuery) -> HeadOutput:
    """For logits of any origin, all held at once."""
    distribution, loss = query.distribution(logits), query.loss
    logprobs = chosen(distribution, query.actions)
    is_greedy = distribution.argmax(-1) == query.actions if query.marks_greedy else None
    if loss is None:
        return HeadOutput(logprobs.detach(), is_greedy=is_greedy)
    entropies = entropy(distribution if loss.entropy_bonus else distribution.detach())
    total = loss.of(slice(0, len(query.counts)), logprobs).sum() - loss.entropy_bonus * entropies.sum()
    return HeadOutput(logprobs.detach(), total, entropies.detach(), is_greedy)


@dataclass(frozen=True)
class ChunkedHead:
    """`plain_head` for the logits `scaled(layer(hidden))`. Each chunk's gradient is taken at once, so none are kept."""

    layer: nn.Linear
    products: Products
    chunk_logits: int
    scale: float = 1.0
    cap: float | None = None  # a soft one, after the scale

    def scaled(self, logits: Tensor) -> Tensor:
        """From the layer's outputs to the model's logits, in place."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def __call__(self, hidden: Tensor, query: HeadQuery) -> HeadOutput:
        chunks = _Chunks(self, hidden, query)
        if query.loss is None:
            chunks.measure(slice(0, len(query.actions)))
            return HeadOutput(chunks.logprobs, is_greedy=chunks.is_greedy)
        total = _LossWithGradient.apply(hidden, self.layer.weight, self.layer.bias, chunks, query.loss)
        return HeadOutput(chunks.logprobs, total, chunks.entropies, chunks.is_greedy)


class _Chunks:
    """One pass of a `ChunkedHead`. It fills in its [actions] tensors as it goes."""

    def __init__(self, head: ChunkedHead, hidden: Tensor, query: HeadQuery) -> None:
        self.factor, self.multiply = head.products
        self.hidden, self.weight = self.factor(hidden.detach()), self.factor(head.layer.weight.detach())
        self.bias = None if head.layer.bias is None else head.layer.bias.detach().float()
        self.head, self.query, self.actions = head, query, query.actions
        # Ranking the tokens for top-p takes several times the logits' memory, and a cap's slope takes it once more.
        self.size = max(head.chunk_logits // len(self.weight) // ((1 if query.kept is None else 4) + bool(head.cap)), 1)
        self.logprobs, self.entropies = (torch.empty_like(self.actions, dtype=torch.float32) for _ in range(2))
        self.is_greedy = torch.empty_like(self.actions, dtype=torch.bool) if query.marks_greedy else None

    def distribution(self, at: slice) -> tuple[Tensor, Tensor | None]:
        """And the logits, if they are capped: the gradient then needs them."""
        logits = self.head.scaled(self.multiply(self.hidden[at], self.weight, self.bias))
        distribution = self.query.distribution(logits, at)
        self.logprobs[at] = chosen(distribution, self.actions[at])
        if self.is_greedy is not None:
            self.is_greedy[at] = distribution.argmax(-1) == self.actions[at]
        return distribution, logits if self.head.cap else None

    def measure(self, span: slice) -> None:
        for at in _even_parts(span, max(self.size // 2, 1)):
            self.distribution(at)

    def logit_gradient(
        self, at: slice, distribution: Tensor, capped: Tensor | None, slopes: Tensor, entropy_bonus: float
    ) -> Tensor:
        """∂log π(token)/∂logits = onehot − p, and ∂H/∂logits = −p·(log p + H); both times scale / temperature."""
        probabilities = distribution.exp()
        p_log_p = distribution.mul_(probabilities)
        self.entropies[at] = -p_log_p.nansum(-1)
        temperature = self.query.temperature / self.head.scale
        slopes, bonus = slopes[:, None] / temperature, entropy_bonus / temperature
        gradient = probabilities.mul_(bonus * self.entropies[at, None] - slopes)
        gradient.scatter_add_(1, self.actions[at, None], slopes)
        if bonus:
            gradient.add_(p_log_p.nan_to_num_(), alpha=bonus)
        if capped is not None and self.head.cap:  # tanh′ = 1 − tanh²
            gradient.addcmul_(gradient, capped.square_(), value=-(self.head.cap**-2))
        return self.factor(gradient)

    def add_weight_gradient(self, total: Tensor | None, at: slice, of_logits: Tensor) -> Tensor:
        """In parts, so that no second tensor of the head's size is made."""
        if total is None:
            return self.multiply(of_logits.T, self.hidden[at].T)
        size = -(-len(total) // (_GRADIENT_PARTS * 64)) * 64  # a GPU's fast kernels need aligned rows
        for part, columns in zip(total.split(size), of_logits.split(size, 1), strict=True):
            part += self.multiply(columns.T, self.hidden[at].T)
        return total

    def gradients(self, loss: Loss, terms: list[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk, with the loss's gradient by its logits. The loss's values are added to `terms`."""
        starts = [0, *self.query.counts.cumsum().tolist()]
        for rows in _whole_responses(self.query.counts, loss.together, self.size):
            span = slice(starts[rows.start], starts[rows.stop])
            parts, slopes = list(_even_parts(span, self.size)), None
            if len(parts) > 1:  # the loss needs all of these log-probs first, so their logits are made twice
                self.measure(span)
            for at in parts:
                distribution, capped = self.distribution(at)
                if slopes is None:
                    slopes = _slopes(loss, rows, self.logprobs[span], terms)
                of_logprobs = slopes[at.start - span.start : at.stop - span.start]
                gradient = self.logit_gradient(at, distribution, capped, of_logprobs, loss.entropy_bonus)
                del distribution, capped
                yield at, gradient
                del gradient


class _LossWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunks: _Chunks, loss: Loss) -> Tensor:
        of_hidden, of_weight, of_bias, terms = torch.empty_like(hidden), None, None, []
        for at, of_logits in chunks.gradients(loss, terms):
            of_hidden[at] = chunks.multiply(of_logits, chunks.weight.T)
            if ctx.needs_input_grad[1]:
                of_weight = chunks.add_weight_gradient(of_weight, at, of_logits)
            if ctx.needs_input_grad[2]:
                of_bias = of_logits.sum(0, dtype=torch.float32) + (0 if of_bias is None else of_bias)
            del of_logits
        ctx.gradients = [of_hidden, of_weight, of_bias]
        return sum(terms) - loss.entropy_bonus * chunks.entropies.sum()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # held by nothing else, they need not be copied
        if not outer[0].is_cpu or outer[0] != 1:  # on a GPU, asking would cost more than multiplying
            gradients = [gradient if gradient is None else gradient.mul_(outer[0]) for gradient in gradients]
        return *gradients, None, None


def _whole_responses(counts: np.ndarray, together: int, size: int) -> Iterator[slice]:
    """Runs of samples of about equal size, which fit a chunk unless `together` samples alone don't."""
    units = counts.reshape(-1, together).sum(1)
    even = -(-units.sum() // max(-(-units.sum() // size), 1))
    for run in microbatches(units, min(size, even + units.max() - 1)):
        yield slice(run.start * together, run.stop * together)


def _even_parts(span: slice, size: int) -> Iterator[slice]:
    length = span.stop - span.start
    count = -(-length // size)
    return (slice(span.start + length * n // count, span.start + length * (n + 1) // count) for n in range(count))


def _slopes(loss: Loss, rows: slice, logprobs: Tensor, terms: list[Tensor]) -> Tensor:
    """The loss's derivative by each log-prob."""
    with torch.enable_grad():
        logprobs = logprobs.clone().requires_grad_()
        value = loss.of(rows, logprobs).sum()
    terms.append(value.detach())
    return torch.autograd.grad(value, logprobs)[0]
