"""`sample`: try a model."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from ..config.agents import AgentSettings, TurnSettings
from ..config.errors import InputError, RunError
from ..config.loading import layered, load_settings
from ..config.notices import one_command
from ..config.sections import Count, NonNegative, Texts, Whole
from ..config.tasks import each_task
from ..config.train import WorkerSettings
from ..data.conversations import Prompt, as_prompt, with_reply_begun, with_variables
from ..data.layouts import Chat
from ..data.prompts import Purpose, RolloutRequest, Shard
from ..data.rows import checked_row
from ..storage.loaded_models import accepts_loaded_models
from ..storage.run import Run, recorded_inputs, run_of_model, stored_settings
from ..storage.trajectory import AGENT_REWARD, Trajectory
from ..trainer.online.settings import TrainSettings
from ..trainer.origins import name_code, warn_of_harmed_models

log = logging.getLogger(__name__)

_BATCH = 32


class _SampleSettings(AgentSettings):
    rollout: TurnSettings = TurnSettings()
    max_new_tokens: Count = 256
    stop: Texts = ()
    temperature: NonNegative
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Whole | None = None
    samples: Annotated[int, Field(ge=1)]


@accepts_loaded_models
@one_command()
def sample(
    model: Run | str | os.PathLike[str],
    prompts: str | Sequence[Prompt] | None = None,
    *,
    samples: int = 1,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_p: float | None = None,
    top_k: int | None = None,
    seed: int = 0,
    chat: bool | None = None,
    system_prompt: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    device: Literal["auto", "cpu", "cuda"] | str = "auto",
    trust_remote_code: bool = False,
    tools: Sequence[str | Callable[..., Any]] | None = None,
    environment: str | Callable[..., Any] | Mapping[str, Any] | None = None,
    agent: str | Callable[..., Any] | Mapping[str, Any] | None = None,
    task: str | None = None,
    row: Mapping[str, Any] | None = None,
) -> list[str]:
    """Completions of each prompt in turn, `samples` of each.

    `model` is a Hub name, a model's or an adapter's folder, a run or a checkpoint.
    A temperature of 0 takes the most likely token.
    `max_new_tokens`, `top_p`, `top_k`, `chat`, `system_prompt`, `chat_template_kwargs` and the stop strings default to
    the run's. For any other model, a text is sent as a user turn if the model is tuned to chat, and gets 256 tokens.

    An agent's run plays whole episodes, with its own `agent`, `tools` and `environment` unless these are given, and
    each completion is a transcript. `row` has the columns for the agent, or for the environment's `reset`.
    In a run with `tasks`, those are of the `task` that is named.
    """
    given = {"model": model.path if isinstance(model, Run) else model, "seed": seed, "device": device}
    given |= {"samples": samples, "temperature": temperature}
    of_run = _settings_of_run(Path(load_settings(_SampleSettings, given).model), task, with_chat=chat is not False)
    asked = {"chat": chat, "system_prompt": system_prompt, "chat_template_kwargs": chat_template_kwargs}
    asked |= {"top_p": top_p, "top_k": top_k, "max_new_tokens": max_new_tokens}
    asked |= {"tools": tools, "environment": environment, "agent": agent}
    given |= {key: None if value == "" else value for key, value in asked.items() if value is not None}
    settings = load_settings(_SampleSettings, of_run, given)
    warn_of_harmed_models(settings)
    # A warning, since nobody expects that trying a model runs code.
    name_code(settings, unused=given, level=logging.WARNING)
    reads_rows = bool(settings.environment or settings.agent)
    if prompts is None and not reads_rows:
        raise InputError("Give a prompt. Only an environment or an agent can do without one.")
    prompts = "" if prompts is None else prompts
    try:
        listed = [
            with_reply_begun(as_prompt(prompt)) for prompt in ([prompts] if isinstance(prompts, str) else prompts)
        ]
        for value in (*listed, dict(row or {})):
            checked_row(value)
    except ValueError as error:
        raise InputError(f"Bad prompt: {error}.") from None

    if row and not reads_rows:
        raise InputError("row goes to an agent or to an environment's reset, and there is no environment.")

    from ..models.chat_checks import warn_of_unread_parts
    from ..models.chat_choice import with_chat_chosen
    from ..models.compute import Compute, choose_device
    from ..models.lengths import context_length
    from ..models.source import causal_config, find_model
    from ..models.text import PolicyTokenizer
    from ..rollout_workers.episodes import Limits
    from ..rollout_workers.players import start_player
    from ..rollout_workers.sampler import SamplerSpec
    from ..trainer.agent_plan import describe_agent, shown_prompt

    source, compute = find_model(settings.model, trust_remote_code), Compute(choose_device(settings.device))
    wrap = Chat.of(settings)
    listed = list(map(wrap.apply, listed))
    source = with_chat_chosen(source, settings.chat, listed, date.today())
    context, tokenizer = context_length(causal_config(source)), PolicyTokenizer(source, settings.stop)
    context = min(filter(None, [context, settings.rollout.max_episode_tokens]), default=None)
    spec = describe_agent(settings, settings.rollout, True, date.today())
    listed = [each if isinstance(each, str) else with_variables(each, wrap.variables) for each in listed]
    if spec and listed:
        spec.check_template(tokenizer, listed[0])
    fitted = [tokenizer.prompt_ids(shown_prompt(prompt, spec), context) for prompt in listed]
    encoded = [ids for ids, _ in fitted]
    warn_of_unread_parts(tokenizer.tokenizer, listed)
    if not all(encoded):
        raise InputError(f"A prompt is empty, and {source.name} has no token to start a text with.")
    longest = max(map(len, encoded), default=0)
    if context and (longest >= context or any(was_cut for _, was_cut in fitted)):
        raise InputError(f"A prompt has {context} tokens or more, and {source.name} reads {context} at most.")
    length = min(settings.max_new_tokens, context - longest) if context else settings.max_new_tokens

    limits = Limits(length, context and context - 1, context, settings.rollout.max_turns if spec else 1)
    rollout = WorkerSettings(
        temperature=settings.temperature or 1.0,
        top_p=settings.top_p,
        top_k=settings.top_k,
        kv_cache_tokens=_BATCH * (longest + length),
    )
    requests = [
        RolloutRequest(place, number, place, prompt, {"prompt": prompt, **(row or {})})
        for place, prompt in enumerate(listed)
        for number in range(settings.samples)
    ]
    shard = Shard(Purpose.TRAIN if settings.temperature else Purpose.GREEDY, 0, 0, requests)
    batching = settings.rollout.batching
    try:
        with (
            closing(start_player(tokenizer, limits, spec, "lockstep" if batching == "auto" else batching)) as player,
            closing(SamplerSpec(source, rollout, limits.turns).build(compute)) as sampler,
            sampler.load([]),
            player.play(sampler, shard, settings.seed) as responses,
        ):
            completions = list(map(_with_opening, requests, responses))
    except RunError as error:
        hint = "\nIf reset needs a row's columns, give them with --row." * bool(settings.environment and not row)
        raise RunError(f"{error}{hint}") from None
    if spec:
        log.info("The episodes ended by: %s.", ", ".join(each.episode.ending for each in responses if each.episode))
    return completions


def _with_opening(request: RolloutRequest, response: Trajectory) -> str:
    opening, text = response.opening, response.completion_text
    if response.episode and response.episode.error:
        text += "\nerror: " + response.episode.error.rpartition("\n")[2]
    elif (reward := response.scores.get(AGENT_REWARD)) is not None:
        text += f"\nreward: {reward:g}"
    return opening + text if isinstance(request.prompt, str) or not opening else f"user: {opening}\n{text}"


def _settings_of_run(model: Path, task: str | None, with_chat: bool) -> dict[str, Any]:
    """How the run that made this model sampled, and sent its prompts. Empty for a model that is not a run's."""
    run = run_of_model(model)
    tasks = (stored := stored_settings(run) if run else {}).get("tasks") or {}
    if task and task not in tasks:
        raise InputError(f"{model} has no task {task}." + f" It has {', '.join(tasks)}." * bool(tasks))
    if not run:
        return {}
    if tasks and not task:
        log.warning("No task is named, so no tools or agent are used. For those, give --task: %s.", ", ".join(tasks))
    stored, inputs = (each_task(tree)[task] if task else tree for tree in (stored, recorded_inputs(run)))
    sampling = {key: stored.get("rollout", {}).get(key) for key in ("max_new_tokens", "stop", "top_p", "top_k")}
    settings = {key: value for key, value in sampling.items() if value not in (None, "auto")}
    if agent := [key for key in ("agent", "tools", "environment") if stored.get(key)]:
        located = layered(TrainSettings, run.path / "config.yaml")
        located = each_task(located)[task or ""]
        turns = {key: value for key, value in stored["rollout"].items() if key in TurnSettings.model_fields}
        settings |= {key: located[key] for key in agent} | {"rollout": turns}
    if not with_chat:
        return settings
    settings |= {key: stored[key] for key in ("system_prompt", "chat_template_kwargs") if stored.get(key)}
    if stored.get("agent"):  # which gets its prompts as they were given
        return settings | {"chat": stored["chat"]}
    # `auto` follows the run too. An agent's transcript names its speakers only if the prompt is messages.
    return settings | {"chat": inputs["chat"] if agent or task else "auto"}
