"""The prompts of a run: which are trained on, which are held out, and how they are cut into shards."""

import json
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

from ..config.errors import InputError
from ..config.guard import EvalSettings
from ..config.sections import DataSource
from ..config.supervised import HeldOutSettings
from .conversations import Prompt, as_chat, is_blank, split_key, with_date
from .layouts import Chat, Pair, load_rows, read_prompts
from .order import MIN_HELD_OUT, Example, Stream, apportioned, generator, hold_out, shuffled, subset
from .readers import fingerprint
from .rows import Rows
from .shorten import stored_text
from .words import problem_key

log = logging.getLogger(__name__)


class Purpose(Enum):
    TRAIN = "train"
    EVALUATE = "evaluate"
    GREEDY = "greedy"  # the most likely answer to each held-out prompt, for a checker
    PROBE = "probe"  # texts that the policy did not write, for the reward alone


class RolloutRequest(NamedTuple):
    """One response to sample."""

    row: int  # the prompt's place in the batch
    sample: int
    prompt_index: int  # its place in the dataset
    prompt: Prompt
    columns: dict[str, Any]

    @property
    def text(self) -> str:
        """The prompt as the trajectories hold it."""
        return stored_text(self.prompt)


@dataclass(frozen=True)
class Shard:
    """A piece of a batch. Any worker may run it, any number of times, with the same result."""

    purpose: Purpose
    iteration: int
    policy_version: int
    requests: Sequence[RolloutRequest]
    responses: Any = None  # stored Trajectories to score again; then nothing is sampled
    task: str = ""


@dataclass(frozen=True)
class PromptSet:
    rows: Rows
    prompts: Sequence[tuple[int, Prompt]]
    today: date  # what a chat template that prints the date prints, all through the run

    def requests(self, places: Sequence[int], samples: int = 1, first_row: int = 0) -> list[RolloutRequest]:
        requests = []
        for row, place in enumerate(places, first_row):
            index, prompt = self.prompts[place]
            prompt = with_date(prompt, self.today)
            columns = {column: self.rows.rows[index].get(column) for column in self.rows.columns}
            requests += [RolloutRequest(row, sample, index, prompt, columns) for sample in range(samples)]
        return requests


@dataclass(frozen=True)
class Prompts:
    training: PromptSet
    evaluation: PromptSet
    is_held_out: bool
    fingerprint: str

    def batch(self, seed: int, iteration: int, size: int, samples: int) -> list[RolloutRequest]:
        return mixed_batch({"": self}, {"": 1}, seed, iteration, size, samples)[""]

    def further(self, seed: int, iteration: int, rows: range, samples: int) -> list[RolloutRequest]:
        """For rows past the end of a batch. They are drawn at random, and leave the order of the batches as it is."""
        random, count = generator(seed, Stream.RESAMPLE, iteration, rows.start), len(self.training.prompts)
        places = random.choice(count, len(rows), replace=len(rows) > count)
        return self.training.requests(places.tolist(), samples, rows.start)

    def dated(self, stored: str | None) -> "Prompts":
        """With the date of a resumed run, if it stored one."""
        today = date.fromisoformat(stored) if stored else self.training.today
        return replace(
            self, training=replace(self.training, today=today), evaluation=replace(self.evaluation, today=today)
        )

    def held_out(self) -> list[RolloutRequest]:
        return self.evaluation.requests(range(len(self.evaluation.prompts)))


def mixed_batch(
    tasks: Mapping[str, Prompts], weights: Mapping[str, float], seed: int, iteration: int, size: int, samples: int
) -> dict[str, list[RolloutRequest]]:
    """Of each task that has a part in it. Rows count through the whole batch, and each task has its own epochs."""
    shares = [weights[task] for task in tasks]
    starts, ends = (apportioned(done * size // samples, shares) for done in (iteration - 1, iteration))
    batch, row = {}, 0
    for (task, prompts), start, end in zip(tasks.items(), starts, ends, strict=True):
        if places := shuffled(seed, len(prompts.training.prompts), range(start, end)):
            batch[task], row = prompts.training.requests(places, samples, row), row + len(places)
    return batch


def load_prompts(source: DataSource | None, held: EvalSettings, chat: Chat, has_environment: bool) -> Prompts:
    size, today = held.size, date.today()
    if source:
        everything = _read(source, "prompts", chat, today, has_environment)
        digest = fingerprint(source, everything.rows)
    else:
        rows = Rows("the environment's own prompts", [{}])
        everything, digest = PromptSet(rows, read_prompts(rows, None, "prompts", chat, True), today), ""
    # An environment makes its task from the whole row, and all rows may have the same prompt.
    is_by_row = has_environment and len({split_key(prompt) for _, prompt in everything.prompts}) < 5 * MIN_HELD_OUT

    def key(among: PromptSet, item: tuple[int, Prompt]) -> str:
        text = json.dumps(among.rows.rows[item[0]], default=str) if is_by_row else split_key(item[1])
        return problem_key(text) if held.distinct else text

    if held.prompts:
        given = _read(held.prompts, "eval.prompts", chat, today, has_environment)
        taken = share_of(given.prompts, held, "eval.prompts", partial(key, given) if held.distinct else None)
        evaluation = replace(given, prompts=taken)
        texts = {key(given, item) for item in evaluation.prompts}
        seen = texts.intersection(key(everything, item) for item in everything.prompts)
        if seen and source is not held.prompts:
            log.warning("%d of the evaluation prompts are also training prompts.", len(seen))
        return Prompts(everything, evaluation, not seen, digest)
    if not source:  # it is the seeds that are held out
        return Prompts(everything, replace(everything, prompts=[*everything.prompts] * size), True, digest)
    problem = partial(key, everything)
    training, held_out = (_hold_out_problems if held.distinct else hold_out)(everything.prompts, size, problem)
    if size and not held_out:
        log.warning("Too few prompts to hold any out, so evaluation uses training prompts. Set eval.prompts.")
    evaluation = replace(everything, prompts=held_out or subset(training, size, problem if held.distinct else None))
    return Prompts(replace(everything, prompts=training), evaluation, bool(held_out), digest)


def _hold_out_problems(
    examples: Sequence[Example], size: int, key: Callable[[Example], Hashable]
) -> tuple[list[Example], list[Example]]:
    """The same problems, however often each stands in the file. Copies only fill what is left of `size`."""
    keys = list(map(key, examples))
    held = set(hold_out(list(dict.fromkeys(keys)), size, lambda name: name)[1])
    training = [example for example, name in zip(examples, keys, strict=True) if name not in held]
    return training, subset([example for example, name in zip(examples, keys, strict=True) if name in held], size, key)


def share_of(
    examples: Sequence[Example],
    held: EvalSettings | HeldOutSettings[Any],
    setting: str,
    key: Callable[[Example], Hashable] | None = None,
) -> list[Example]:
    """What `eval.size` takes of a file that was named for evaluation."""
    if len(examples) > held.size:
        level = logging.INFO if "size" in held.model_fields_set else logging.WARNING
        log.log(level, "eval.size=%d takes only that many of the %d rows of %s.", held.size, len(examples), setting)
    return subset(examples, held.size, key)


class Pairs(NamedTuple):
    """Each with the index of its row."""

    source: DataSource
    rows: Rows
    indexed: list[tuple[int, Pair]]


def pair_prompts(
    given: DataSource | None, held: HeldOutSettings[Any], chat: Chat, pairs: Pairs, training: Sequence[Pair]
) -> Prompts:
    """What a DPO run samples from at its evaluations: the `given` prompts, or else those of the `pairs`."""
    source, rows, today = given or pairs.source, pairs.rows, date.today()
    if given:
        found = _read(source, "eval.prompts", chat, today)
    else:
        distinct = {
            split_key(pair.prompt): (index, pair.prompt) for index, pair in pairs.indexed if not is_blank(pair.prompt)
        }
        if not distinct:
            raise InputError(f"The pairs of {rows.name} have no prompts to sample from. Set eval.prompts.")
        found = PromptSet(rows, list(distinct.values()), today)
    taken = share_of(found.prompts, held, "eval.prompts") if given else subset(found.prompts, held.size)
    found = replace(found, prompts=taken)
    texts = {split_key(prompt) for _, prompt in found.prompts}
    if seen := texts.intersection(split_key(pair.prompt) for pair in training):
        log.warning("%d of the evaluation prompts are also in the training pairs.", len(seen))
    return Prompts(found, found, not seen, fingerprint(source, found.rows))


def _read(source: DataSource, setting: str, chat: Chat, today: date, may_be_blank: bool = False) -> PromptSet:
    rows = load_rows(source, source.column)
    prompts = read_prompts(rows, source.column, setting, chat, may_be_blank)
    if chat.is_auto and len({isinstance(prompt, str) for _, prompt in prompts}) > 1:
        log.info("Some prompts of %s are messages, so all are, for reward functions too.", rows.name)
        prompts = [(index, prompt and as_chat(prompt)) for index, prompt in prompts]
    return PromptSet(rows, prompts, today)
