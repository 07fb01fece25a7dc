"""Draw responses from exactly softmax(logits / temperature), and record their log-probs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..config.errors import InputError, RunError, first_line
from .policy import Policy, chosen, log_distribution


@dataclass
class Response:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False  # it stopped by itself, rather than at the length limit


class Sampler(Protocol):
    def sample(self, prompts: Sequence[list[int]], draws: np.ndarray, greedy: bool = False) -> list[Response]:
        """`draws` is [prompts, most new tokens] of uniform numbers: all the randomness there is."""
        ...


class CachedSampler:
    """Decodes a batch with a KV cache, and drops rows as they finish."""

    def __init__(self, policy: Policy, temperature: float, ends: Callable[[list[int]], bool]) -> None:
        self._policy = policy
        self._temperature = temperature
        self._ends = ends

    @torch.no_grad()
    def sample(self, prompts: Sequence[list[int]], draws: np.ndarray, greedy: bool = False) -> list[Response]:
        device = self._policy.model.device
        rows = [torch.tensor(prompt, device=device) for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        responses = [Response() for _ in prompts]
        active, cache = list(range(len(prompts))), None

        for step in range(draws.shape[1]):
            output = self._policy.forward(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            distribution = log_distribution(output.logits[:, -1], self._temperature)
            uniform = torch.tensor(draws[active, step], device=device)
            tokens = distribution.argmax(-1) if greedy else inverse_cdf(distribution, uniform)
            logprobs = chosen(distribution, tokens)
            if not logprobs.isfinite().all():
                raise RunError("The policy's logits are not finite. Lower ppo.lr, or set precision=fp32.")
            for row, token, logprob in zip(active, tokens.tolist(), logprobs.tolist(), strict=True):
                responses[row].ids.append(token)
                responses[row].logprobs.append(logprob)
                responses[row].finished = self._ends(responses[row].ids)

            going = [place for place, row in enumerate(active) if not responses[row].finished]
            if not going:
                break
            cache, keep = output.cache, torch.tensor(going, device=device)
            if len(going) < len(active):
                cache.reorder_cache(keep)
                active = [active[place] for place in going]
            ids, positions = tokens[keep, None], positions[keep, -1:] + 1
            mask = torch.nn.functional.pad(mask[keep], (0, 1), value=1)
        return responses


def inverse_cdf(distribution: Tensor, uniform: Tensor) -> Tensor:
    """The token whose stretch of the cumulative distribution holds each uniform number."""
    cumulative = distribution.exp().cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=distribution.shape[-1] - 1)


def check_sampling(policy: Policy, name: str) -> None:
    """Refuse a model whose cached, batched decoding is not the distribution that the learner would train."""
    prompts = [[1], [0, 1, 1], [1, 0]]
    refusal = f"kleash can't sample from {name}, a {policy.model.config.model_type} model"
    try:
        sampler = CachedSampler(policy, 1.0, ends=lambda _: False)
        responses = sampler.sample(prompts, np.full((len(prompts), 3), 0.5))
        recomputed = policy.log_probs(prompts, [response.ids for response in responses], 1.0, 64).cpu().numpy()
    except (AttributeError, TypeError, ValueError, IndexError, NotImplementedError) as error:
        raise InputError(f"{refusal}: it does not decode with a KV cache ({first_line(error)}).") from None
    gap = np.abs(recomputed - np.concatenate([response.logprobs for response in responses])).mean()
    if gap > (0.5 if policy.compute.uses_bf16 else 1e-3):
        raise InputError(f"{refusal}: its log-probs change by {gap:.2g} when it decodes with a KV cache.")
