"""Check what rollout workers will load and read, and describe them, before Ray starts or weights load."""

import heapq
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, count
from typing import Any, NamedTuple

from ..config.agents import AgentSettings, TurnSettings
from ..config.errors import InputError
from ..config.train import NEW_TOKENS, ReferenceSettings, WorkerSettings
from ..config.versions import versions
from ..config.vllm import VllmSettings
from ..data.conversations import Prompt, plain_text
from ..data.prompts import Prompts
from ..data.rows import Rows
from ..models.chat_checks import warn_of_unread_parts
from ..models.chat_choice import sends_chats, with_chat_chosen
from ..models.lengths import context_length
from ..models.source import ModelSource, causal_config, find_model
from ..models.stops import stops_of_both
from ..models.text import PolicyTokenizer
from ..rewards.spec import RunContext, ScorerRole, ScorerSpec
from ..rollout_workers.agents.spec import ToolLoopSpec
from ..rollout_workers.episodes import Limits
from ..rollout_workers.players import AgentSpec
from ..rollout_workers.stages import ReferenceSpec, ScoringSpec, StageSpec
from ..rollout_workers.worker import WorkerSpec
from ..storage.trajectory import OWN_REWARDS
from .agent_plan import describe_agent, shown_prompt
from .inputs import scoring_inputs
from .settings import ScoredSettings
from .workers import scorers_of

log = logging.getLogger(__name__)

_PROMPTS_MEASURED = 256  # the longest, in characters


def plan_workers(
    settings: ScoredSettings,
    rollout: WorkerSettings,
    reference: ReferenceSettings | None,
    prompts: Prompts,
    recorded: Mapping[str, Any],
    batch_size: int,
    iterations: int,
) -> WorkerSpec:
    """`recorded` is what a resumed run was made from. It pins Hub models to the commits with which that began."""
    _check_vllm(settings, rollout)
    revisions = recorded.get("revisions", {})
    model = find_model(settings.model, settings.trust_remote_code, revisions.get(settings.model))
    frozen = model
    if name := reference and reference.teacher:
        frozen = _checked_teacher(find_model(name, settings.trust_remote_code, revisions.get(name)), model)
    turns = agent = None
    if isinstance(settings, AgentSettings) and settings.is_agent and isinstance(rollout, TurnSettings):
        turns, agent = rollout, describe_agent(settings, rollout, bool(settings.reward), prompts.training.today)
    shown = [
        shown_prompt(prompt, agent) for part in (prompts.training, prompts.evaluation) for _, prompt in part.prompts
    ]
    model = with_chat_chosen(model, settings.chat, shown, prompts.training.today, recorded.get("chat"))
    stages: list[StageSpec] = []
    if reference and not reference.is_off:
        shared_stops = stops_of_both(model, frozen) if reference.teacher else ()
        model = model.stopping_at(*shared_stops)
        stages.append(ReferenceSpec(frozen, rollout.temperature, reference, shared_stops))
    tokenizer, context = PolicyTokenizer(model), _context([model, frozen], turns)
    _check_prompts(prompts, tokenizer, rollout.max_prompt_tokens or (context and context.tokens), agent)
    if rollout.max_new_tokens == "auto":
        fitting = _fitting_new_tokens(rollout, context.tokens, tokenizer, shown, bool(agent)) if context else NEW_TOKENS
        rollout = rollout.filled(max_new_tokens=fitting)
    limits = _limits(rollout, context, turns.max_turns if turns else 1)
    datasets = [prompts.training.rows, prompts.evaluation.rows]
    environment = agent.code.factory if isinstance(agent, ToolLoopSpec) else None
    run = RunContext(model, datasets, batch_size, not settings.uses_ray, revisions, environment, rollout.stop)
    scorers = describe_scorers(settings, replace(run, sandbox=settings.sandbox), OWN_REWARDS if agent else ())
    stages += [ScoringSpec(scorer, iterations) for scorer in scorers]
    if isinstance(agent, ToolLoopSpec):
        agent = replace(agent, copies_environments=any(scorer.environment for scorer in scorers))
    return WorkerSpec(model, settings.lora, rollout, limits, settings.seed, stages, has_critic=False, agent=agent)


def worker_inputs(settings: ScoredSettings, worker: WorkerSpec, prompts: Prompts) -> dict[str, Any]:
    """What the responses and their scores are made from, for a summary."""
    scorers, agent = scorers_of(worker), worker.agent
    reference = next((stage.model for stage in worker.stages if isinstance(stage, ReferenceSpec)), None)
    models = filter(None, [worker.model, reference, *(scorer.model for scorer in scorers)])
    of_agent = {agent.reward: agent.fingerprints[-1]} if agent and agent.reward else {}
    return {
        "model": worker.model.fingerprint,
        "reference": reference and reference.fingerprint,
        **({"agent": agent.fingerprints} if agent else {}),
        "prompts": f"sha256:{prompts.fingerprint}",
        "scorers": {scorer.column: scorer.fingerprint for scorer in scorers} | of_agent,
        "scoring": scoring_inputs(settings),
        "revisions": {model.name: model.revision for model in models if model.revision},
        "versions": versions(),
        "date": prompts.training.today.isoformat(),
        "chat": sends_chats(worker.model, (prompt for _, prompt in prompts.training.prompts)),
        "stops": list(worker.model.further_stops),
    }


def _check_vllm(settings: ScoredSettings, rollout: WorkerSettings) -> None:
    if rollout.engine != "vllm":
        if rollout.vllm != VllmSettings():
            log.warning("rollout.vllm has no effect with rollout.engine=%s.", rollout.engine)
    elif settings.deterministic:
        raise InputError("vLLM's rounding depends on timing, so deterministic=true needs rollout.engine=native.")
    elif not rollout.vllm.find() and _runs_only_here(settings):
        rollout.vllm.program()  # which says how to install it


def _runs_only_here(settings: ScoredSettings) -> bool:
    if not settings.uses_ray:
        return True
    from ..cluster.connection import would_start_a_private_ray

    return would_start_a_private_ray(settings.cluster.address)


def _checked_teacher(teacher: ModelSource, model: ModelSource) -> ModelSource:
    """A teacher reads the policy's own token ids, so each must mean the same to both."""
    ours, theirs = (source.tokenizer().get_vocab() for source in (model, teacher))
    rows, their_rows = (
        causal_config(source, key).get_text_config().vocab_size
        for source, key in ((model, "model"), (teacher, "reference.model"))
    )
    if different := sorted({token for token, _ in ours.items() ^ theirs.items()}):
        cause = f"{len(different)} tokens differ, such as {different[0]!r}"
    elif their_rows < rows:
        cause = f"it has embeddings for {their_rows} tokens, and the policy can write {rows}"
    else:
        return teacher
    raise InputError(
        f"reference.model must have the vocabulary of {model.name}, and {teacher.name} has another: {cause}."
    )


class _Context(NamedTuple):
    tokens: int
    cause: str  # for a message


def _context(models: list[ModelSource], turns: TurnSettings | None) -> _Context | None:
    lengths = {f"{model.name} reads": context_length(causal_config(model)) for model in dict.fromkeys(models)}
    lengths["rollout.max_episode_tokens allows"] = turns and turns.max_episode_tokens
    return min((_Context(length, cause) for cause, length in lengths.items() if length), default=None)


def _fitting_new_tokens(
    rollout: WorkerSettings, context: int, tokenizer: PolicyTokenizer, prompts: list[Prompt], has_turns: bool
) -> int:
    """What the longest prompt leaves. One that leaves less than an eighth of the context is shortened instead."""
    longest = heapq.nlargest(_PROMPTS_MEASURED, prompts, key=lambda prompt: len(plain_text(prompt)))
    taken = rollout.max_prompt_tokens or max(len(tokenizer.prompt_ids(prompt, context)[0]) for prompt in longest)
    tokens = min(NEW_TOKENS, max(context - taken, 1 if rollout.max_prompt_tokens else context // 8))
    if has_turns:  # which need room too, as does whatever an environment opens with
        tokens = min(tokens, context // 4)
    if tokens < NEW_TOKENS:
        log.info("Responses may have %d tokens, beside these prompts in a context of %d.", tokens, context)
    return tokens


def _limits(rollout: WorkerSettings, context: _Context | None, turns: int) -> Limits:
    new_tokens, prompt_tokens = rollout.new_tokens, rollout.max_prompt_tokens
    if not context:
        return Limits(new_tokens, prompt_tokens, None, turns)
    if new_tokens + (prompt_tokens or 1) > context.tokens:
        raise InputError(
            f"{context.cause} {context.tokens} tokens at most, and a prompt with rollout.max_new_tokens={new_tokens} "
            f"doesn't fit. Lower it{', or rollout.max_prompt_tokens' if prompt_tokens else ''}."
        )
    return Limits(new_tokens, prompt_tokens or context.tokens - new_tokens, context.tokens, turns)


def _check_prompts(prompts: Prompts, tokenizer: PolicyTokenizer, limit: int | None, agent: AgentSpec | None) -> None:
    """Try one prompt of each shape: plain text, and each sequence of roles that the chat template must accept."""
    shapes = {
        () if isinstance(prompt, str) else tuple(message["role"] for message in prompt): (part.rows, index, prompt)
        for part in (prompts.evaluation, prompts.training)
        for index, prompt in reversed(part.prompts)
    }
    if agent:
        agent.check_template(tokenizer, next(prompt for *_, prompt in shapes.values()))
    everything = [
        (part.rows, index, shown_prompt(prompt, agent))
        for part in (prompts.training, prompts.evaluation)
        for index, prompt in part.prompts
    ]
    for rows, index, prompt in shapes.values():
        with _naming_the_row(rows, index):
            tokenizer.prompt_ids(shown_prompt(prompt, agent), limit)
    for rows, index, prompt in everything if tokenizer.vocabulary.lacks_added_tokens else ():
        with _naming_the_row(rows, index):
            tokenizer.vocabulary.check_text(plain_text(prompt))
    warn_of_unread_parts(tokenizer.tokenizer, (tokenizer.as_read(prompt) for *_, prompt in everything))


@contextmanager
def _naming_the_row(rows: Rows, index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise rows.error(index, str(error).rstrip(".")) from None


def describe_scorers(settings: ScoredSettings, run: RunContext, reserved: Sequence[str]) -> list[ScorerSpec]:
    """Each gets a name of its own that is safe in a tag: a second `length` becomes `length-2`."""
    listed = [("reward", scorer) for scorer in settings.reward] + (
        [("judge", settings.judge)] if settings.judge else []
    )
    specs: list[ScorerSpec] = []
    for setting, scorer in listed:
        title, taken = re.sub(r"[^\w.-]+", "_", scorer.title), {spec.name for spec in specs}
        taken |= {column.removeprefix("reward/") for column in reserved}
        name = next(name for name in chain([title], (f"{title}-{n}" for n in count(2))) if name not in taken)
        specs.append(scorer.describe(ScorerRole(name, setting), run))
    return specs
