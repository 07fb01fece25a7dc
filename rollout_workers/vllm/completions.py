"""A request, put to vLLM's `/v1/completions`."""

from transformers import PreTrainedTokenizerBase

from ...config.errors import RunError
from ..sampler import Completion, Request
from .server import Server


def complete(server: Server, temperature: float, tokenizer: PreTrainedTokenizerBase, request: Request) -> Completion:
    """vLLM reads text in its own way, so its stops only save work. `Stops` decides, and may cut it short or go on."""
    ids: list[int] = []
    logprobs: list[float] = []
    while len(ids) < request.max_tokens:
        for token, logprob in _draw(server, temperature, request, ids):
            ids.append(token)
            logprobs.append(logprob)
            if request.stops.are_met(tokenizer, ids):
                return Completion(ids, logprobs, stopped=True)
    return Completion(ids, logprobs, stopped=False)


def _draw(server: Server, temperature: float, request: Request, written: list[int]) -> list[tuple[int, float]]:
    body = {
        "prompt": request.prefix + written,
        "max_tokens": request.max_tokens - len(written),
        "temperature": temperature if request.seed else 0,
        "seed": int(request.seed.uniform(len(written) + 1)[-1] * 2**53) if request.seed else None,
        "ignore_eos": True,  # the model's own are among the stops, where they are wanted
        "stop_token_ids": request.stops.ids,
        "stop": request.stops.strings,
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
    }
    choice = server.ask("POST /v1/completions", body)["choices"][0]
    ids, logprobs = choice.get("token_ids"), choice["logprobs"]["token_logprobs"]
    if not ids or len(ids) != len(logprobs):
        raise RunError("vLLM did not give an id and a log-prob for each token. Upgrade it: `pip install -U vllm`.")
    if None in logprobs:
        raise RunError("The policy's logits are not finite. Lower ppo.lr, or set precision=fp32.")
    return list(zip(ids, logprobs, strict=True))
