"""Check a PPO run's models, prompts and scorers, and describe its parts, before Ray starts or weights load."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Any

from ..config.algorithms import ALGORITHMS
from ..config.errors import InputError
from ..config.functions import is_function, stored_function
from ..config.sections import Job, Memory, Optimization
from ..config.train import TrainSettings
from ..config.versions import versions
from ..data.conversations import plain_text
from ..data.layouts import say_prompt_column
from ..data.prompts import Prompts
from ..data.rows import Rows
from ..learner.engine import EngineSpec
from ..learner.ppo import PPOSpec, RewardCritic
from ..learner.user_functions import UserFunctions, checked_functions
from ..models.chat_checks import warn_of_plain_text, warn_of_unread_parts
from ..models.critic import check_can_be_critic
from ..models.lengths import context_length
from ..models.source import ModelSource, causal_config, check_can_be_a_base, find_model
from ..models.text import PolicyTokenizer
from ..rewards.spec import RunContext, ScorerSpec, describe_scorer
from ..rollout_workers.agents.spec import AgentSpec, check_template, describe_agent, shown_prompt
from ..rollout_workers.episodes import Limits
from ..rollout_workers.stages import ReferenceSpec, ScoringSpec, StageSpec
from ..rollout_workers.worker import WorkerSpec
from ..storage.trajectories import ENVIRONMENT_REWARD

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    prompts: Prompts
    model: ModelSource
    limits: Limits
    scorers: list[ScorerSpec]
    critic: RewardCritic | None
    reference: ModelSource | None
    functions: UserFunctions
    agent: AgentSpec | None

    @property
    def worker(self) -> WorkerSpec:
        settings = self.settings
        stages: list[StageSpec] = [ScoringSpec(scorer, settings.iterations) for scorer in self.scorers]
        if self.reference:
            stages.insert(0, ReferenceSpec(self.reference, settings.rollout.temperature, settings.reference))
        has_critic = settings.ppo.critic == "shared"
        return WorkerSpec(
            self.model, settings.lora, settings.rollout, self.limits, settings.seed, stages, has_critic, self.agent
        )

    @property
    def learner(self) -> PPOSpec:
        settings, rollout = self.settings, self.settings.rollout
        by_name = {key: stored_function(getattr(settings.ppo, key)) for key in ("loss", "advantage")}
        return PPOSpec(
            engine_spec(settings, settings.ppo, settings.learner, settings.iterations),
            self.model,
            self.critic,
            settings.ppo.model_copy(update=by_name),  # a callable travels in `functions` alone
            settings.kl,
            self.functions,
            settings.penalties,
            rollout.temperature,
            is_stale=rollout.max_staleness > 0,
            has_cpu_workers=rollout.gpus == 0,
        )

    def inputs(self) -> dict[str, Any]:
        """What the run was made from, for its summary."""
        models = [own for own in (self.model, self.reference, *(scorer.model for scorer in self.scorers)) if own]
        return {
            "model": self.model.fingerprint,
            "reference": self.reference.fingerprint if self.reference else None,
            "functions": self.functions.fingerprints,
            **({"agent": self.agent.fingerprints} if self.agent else {}),
            "prompts": f"sha256:{self.prompts.fingerprint}",
            "scorers": {scorer.column: scorer.fingerprint for scorer in self.scorers} | self._environment_as_scorer(),
            "revisions": {model.name: model.revision for model in models if model.revision},
            "versions": versions(),
            "date": self.prompts.training.today.isoformat(),
            "chat": any(isinstance(prompt, list) for _, prompt in self.prompts.training.prompts),
        }

    def _environment_as_scorer(self) -> dict[str, str | None]:
        return (
            {ENVIRONMENT_REWARD: self.agent.fingerprints[-1]}
            if self.agent and self.agent.description.has_reward
            else {}
        )


def make_plan(settings: TrainSettings, prompts: Prompts, revisions: Mapping[str, str]) -> Plan:
    """`revisions` pins Hub models to the commits with which a resumed run began."""
    model = find_model(settings.model, settings.trust_remote_code, revisions.get(settings.model))
    check_can_be_a_base(model, settings.lora)
    _warn_of_idle_settings(settings)
    reference = _reference(settings, model, revisions)
    limits = _limits(settings, [model, reference or model])
    agent = describe_agent(settings, settings.rollout) if settings.is_agent else None
    _check_prompts_fit(prompts, PolicyTokenizer(model), limits.prompt_tokens, agent)
    rollout, datasets = settings.rollout, [prompts.training.rows, prompts.evaluation.rows]
    run = RunContext(
        model, datasets, rollout.batch_size, not settings.uses_ray, revisions, agent and agent.code.factory
    )
    scorers = _describe_scorers(settings, run)
    if prompts.are_trained_on and settings.prompts:
        say_prompt_column(prompts.training.rows, settings.prompts.column, "prompts")
    if settings.eval.prompts:
        say_prompt_column(prompts.evaluation.rows, settings.eval.prompts.column, "eval.prompts")
    return Plan(
        settings,
        prompts,
        model,
        limits,
        scorers,
        _critic_start(settings, model, scorers),
        reference,
        checked_functions(settings),
        agent and _with_rewards(agent, settings, scorers),
    )


def engine_spec(job: Job, optimization: Optimization, memory: Memory, iterations: int) -> EngineSpec:
    """Of only the keys that the engine reads: the rest of a job's settings may hold a whole dataset."""
    own = Optimization(**{key: getattr(optimization, key) for key in Optimization.model_fields})
    return EngineSpec(own, job.lora, iterations, job.seed, memory.pass_tokens, memory.gradient_checkpointing)


def check_same_inputs(recorded: Mapping[str, Any], now: Mapping[str, Any], model: str) -> None:
    """Between a run's last start and its resumption."""
    if now["model"] != recorded["model"]:
        raise InputError(
            f"{model} is not the model that this run started from, and its checkpoints and KL depend on that one. "
            "Put it back, or say where it is now with model=FOLDER."
        )
    if now.get("reference", now["model"]) != recorded.get("reference", recorded["model"]):
        raise InputError(
            "reference.model is not the one that this run started with, and its KL depends on that one. "
            "Put it back, or say where it is now with reference.model=FOLDER."
        )
    caveat = " The verdict still compares with the evaluations from before."
    for part, name, more in (
        ("prompts", "prompts", caveat),
        ("scorers", "scorers", ""),
        ("functions", "functions in ppo.loss or ppo.advantage", ""),
        ("agent", "tools or the environment", caveat),
        ("examples", "examples", ""),
        ("versions", "library versions", ""),
    ):
        if (now.get(part) or None) != (recorded.get(part) or None):
            log.warning(
                "The %s have changed since this run was last started; going on with the new ones.%s", name, more
            )


def _warn_of_idle_settings(settings: TrainSettings) -> None:
    ppo, teacher = settings.ppo, settings.reference.teacher
    if teacher and not settings.kl.beta and not is_function(ppo.loss):
        log.warning(
            "kl.beta is 0 under algorithm=%s, so the KL to reference.model is measured, but nothing is learned from "
            "it. Set kl.beta.",
            settings.algorithm,
        )
    if settings.guard.action != "warn" and settings.eval.every >= settings.iterations:
        log.warning("The guard acts at evaluations, and none comes before the run's end. Lower eval.every.")
    if settings.guard.on and settings.guard.action == "warn":
        log.warning("guard.on has no effect while guard.action is warn. Set that to stop or rollback.")
    if teacher and settings.rollout.sampling.truncates:
        log.warning("Tokens that top_p or top_k cut get no gradient, however much reference.model likes them.")
    unused = ("clip", "clip_high") if is_function(ppo.loss) else ("clip",) * bool(ppo.loss == "cispo" and ppo.clip_high)
    for key in (key for key in unused if getattr(ppo, key) != ALGORITHMS[settings.algorithm][f"ppo.{key}"]):
        log.warning("ppo.%s has no effect on the loss %s.", key, stored_function(ppo.loss))


def _reference(settings: TrainSettings, model: ModelSource, revisions: Mapping[str, str]) -> ModelSource | None:
    """A teacher reads the policy's own token ids, so each must mean the same to both."""
    if not (name := settings.reference.teacher):
        return None if settings.reference.is_off else model
    teacher = find_model(name, settings.trust_remote_code, revisions.get(name))
    ours, theirs = (own.tokenizer().get_vocab() for own in (model, teacher))
    rows, their_rows = (
        causal_config(own, key).get_text_config().vocab_size
        for own, key in ((model, "model"), (teacher, "reference.model"))
    )
    if different := sorted({token for token, _ in ours.items() ^ theirs.items()}):
        cause = f"{len(different)} tokens differ, such as {different[0]!r}"
    elif their_rows < rows:
        cause = f"it has embeddings for {their_rows} tokens, and the policy can write {rows}"
    else:
        return teacher
    raise InputError(f"reference.model must have the vocabulary of {model.name}, and {name} has another: {cause}.")


def _limits(settings: TrainSettings, models: list[ModelSource]) -> Limits:
    rollout = settings.rollout
    lengths = {f"{model.name} reads": context_length(causal_config(model)) for model in dict.fromkeys(models)}
    lengths["rollout.max_episode_tokens allows"] = rollout.max_episode_tokens
    if not (known := {cause: length for cause, length in lengths.items() if length}):
        return Limits(rollout.max_new_tokens, rollout.max_prompt_tokens, None, settings.turns)
    cause, context = min(known.items(), key=lambda item: item[1])
    if rollout.max_new_tokens + (rollout.max_prompt_tokens or 1) > context:
        raise InputError(
            f"{cause} {context} tokens at most, and a prompt with rollout.max_new_tokens="
            f"{rollout.max_new_tokens} doesn't fit. Lower it"
            + (", or rollout.max_prompt_tokens." if rollout.max_prompt_tokens else ".")
        )
    prompt_tokens = rollout.max_prompt_tokens or context - rollout.max_new_tokens
    return Limits(rollout.max_new_tokens, prompt_tokens, context, settings.turns)


def _with_rewards(agent: AgentSpec, settings: TrainSettings, scorers: list[ScorerSpec]) -> AgentSpec:
    is_weighted = any(scorer.weight for scorer in settings.reward)
    if settings.environment and not agent.description.has_reward and not is_weighted:
        raise InputError("There is nothing to learn: give a reward, or give the environment a get_reward method.")
    if any(scorer.environment for scorer in scorers) and (
        "exploit" in settings.guard.on or settings.guard.probes is True
    ):
        raise InputError(
            "A reward that reads `environments` can't be probed in training. Unset guard.on and guard.probes."
        )
    return replace(agent, copies_environments=any(scorer.environment for scorer in scorers))


def _check_prompts_fit(
    prompts: Prompts, tokenizer: PolicyTokenizer, limit: int | None, agent: AgentSpec | None
) -> None:
    """Try one prompt of each shape: plain text, and each sequence of roles that the chat template must accept."""
    shapes = {
        () if isinstance(prompt, str) else tuple(message["role"] for message in prompt): (part.rows, index, prompt)
        for part in (prompts.evaluation, prompts.training)
        for index, prompt in reversed(part.prompts)
    }
    if agent:
        check_template(agent, tokenizer, next(prompt for *_, prompt in shapes.values()))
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
    warn_of_plain_text(tokenizer.tokenizer, (prompt for *_, prompt in everything))
    warn_of_unread_parts(tokenizer.tokenizer, (prompt for *_, prompt in everything))


@contextmanager
def _naming_the_row(rows: Rows, index: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise rows.error(index, str(error).rstrip(".")) from None


def _describe_scorers(settings: TrainSettings, run: RunContext) -> list[ScorerSpec]:
    """Each gets a name of its own that is safe in a tag: a second `length` becomes `length-2`."""
    listed = [("reward", scorer) for scorer in settings.reward] + (
        [("judge", settings.judge)] if settings.judge else []
    )
    specs: list[ScorerSpec] = []
    for setting, scorer in listed:
        title, taken = re.sub(r"[^\w.-]+", "_", scorer.title), {spec.name for spec in specs}
        taken |= {ENVIRONMENT_REWARD.removeprefix("reward/")} if settings.environment else set()
        name = next(name for name in chain([title], (f"{title}-{n}" for n in count(2))) if name not in taken)
        specs.append(describe_scorer(scorer, name, setting, run))
    return specs


def _critic_start(settings: TrainSettings, model: ModelSource, scorers: list[ScorerSpec]) -> RewardCritic | None:
    if settings.ppo.critic_from == "policy":
        return None
    start = next(RewardCritic(scorer.model, scorer.settings.weight) for scorer in scorers if scorer.model)
    check_can_be_critic(start.model, model)
    return start
