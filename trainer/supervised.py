"""`sft`, `dpo` and `train_reward`, which learn from a dataset. Each leaves a model folder that `train` takes."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from ..config.dpo import DPOSettings
from ..config.loading import Config, load_settings
from ..config.platform import check_platform
from ..config.sections import DataSource
from ..config.supervised import DemonstrationSource, PairSource, RewardModelSettings, SFTSettings, SupervisedSettings
from ..data.conversations import split_key
from ..data.layouts import (
    KNOWN_COLUMNS,
    Chat,
    Demonstration,
    Pair,
    flattened,
    read_demonstrations,
    read_pairs,
)
from ..data.order import hold_out, subset
from ..data.prompts import Examples, pair_prompts
from ..data.readers import read_rows
from ..data.rows import Rows
from ..monitor.callbacks import Callback, checked_callbacks
from ..storage.loaded_models import accepts_loaded_models
from ..storage.run import Run
from ..storage.run_folder import choose_out

if TYPE_CHECKING:
    from .supervised_run import SupervisedRun

log = logging.getLogger(__name__)

Example = TypeVar("Example")
_IndexedPairs = list[tuple[int, Pair]]


@accepts_loaded_models
def sft(config: Config = None, *, callbacks: Iterable[Callback] = (), **settings: Any) -> Run:
    """Fine-tune a causal model on demonstrations. The arguments are as for `train`."""
    return _start(load_settings(SFTSettings, config, settings), checked_callbacks(callbacks))


@accepts_loaded_models
def train_reward(config: Config = None, *, callbacks: Iterable[Callback] = (), **settings: Any) -> Run:
    """Train a reward model on preference pairs. The arguments are as for `train`."""
    return _start(load_settings(RewardModelSettings, config, settings), checked_callbacks(callbacks))


@accepts_loaded_models
def dpo(config: Config = None, *, callbacks: Iterable[Callback] = (), **settings: Any) -> Run:
    """Train a causal model on preference pairs, with no reward model. The arguments are as for `train`."""
    return _start(load_settings(DPOSettings, config, settings), checked_callbacks(callbacks))


def _start(settings: SupervisedSettings, callbacks: Sequence[Callback]) -> Run:
    check_platform()
    out = choose_out(settings.out, settings.command)
    planned_run(settings.model_copy(update={"out": out}), load_examples(settings), {}).start(callbacks)
    return Run(out)


def planned_run(settings: SupervisedSettings, examples: Examples, recorded: Mapping[str, Any]) -> "SupervisedRun[Any]":
    """Only here is torch imported."""
    from .dpo_run import DPORun, JudgedDPORun
    from .supervised_run import RewardModelRun, SFTRun

    if isinstance(settings, DPOSettings):
        return (JudgedDPORun if settings.scorers else DPORun)(settings, examples, recorded)
    kind: Any = SFTRun if isinstance(settings, SFTSettings) else RewardModelRun
    return kind(settings, examples, recorded)


def load_examples(settings: SupervisedSettings) -> Examples:
    return Examples(*_demonstrations(settings)) if isinstance(settings, SFTSettings) else _pairs(settings)


def _demonstrations(settings: SFTSettings) -> tuple[list[Demonstration], list[Demonstration]]:
    def read(
        source: DemonstrationSource, setting: str, skipped: Counter[str] | None = None
    ) -> list[list[Demonstration]]:
        rows = _rows(source, source.column, source.completion)
        return read_demonstrations(rows, source, setting, Chat.of(settings), skipped)

    skipped: Counter[str] = Counter()
    rows = read(settings.data, "data", skipped)
    if settings.eval.data:
        held_out = subset(read(settings.eval.data, "eval.data"), settings.eval.size)
    else:
        rows, held_out = hold_out(rows, settings.eval.size, _row_key)
    counts = [f"{count} {kind if count > 1 else kind[:-1]}" for kind, count in skipped.items() if count]
    note = f" Skipped as marked: {' and '.join(counts)}." if counts else ""
    log.info("Learning from %d examples.%s", sum(map(len, rows)), note)
    return _joined(rows), _joined(held_out)


def _row_key(row: list[Demonstration]) -> str:
    return split_key(row[0].prompt) or row[0].completion_text


def _pairs(settings: SupervisedSettings) -> Examples:
    def read(source: PairSource, setting: str) -> tuple[Rows, _IndexedPairs]:
        rows = _rows(source, source.column, source.chosen, source.rejected)
        return rows, read_pairs(rows, source, setting, Chat.of(settings))

    rows, training = read(settings.data, "data")
    if settings.eval.data:
        rows, held_out = read(settings.eval.data, "eval.data")
        held_out = subset(held_out, settings.eval.size)
    else:
        training, held_out = _split_pairs(training, settings.eval.size)
    if isinstance(settings, RewardModelSettings) and settings.exploits:
        is_empty = settings.exploits.is_file() and not settings.exploits.stat().st_size  # the audit found none
        added = [] if is_empty else read(PairSource(path=settings.exploits), "exploits")[1]
        log.info("Learning from %d pairs, and %d exploits.", len(training), len(added))
        training = [*training, *added]
    examples = Examples([pair for _, pair in training], [pair for _, pair in held_out])
    if isinstance(settings, DPOSettings) and settings.scorers:
        return examples._replace(prompts=pair_prompts(settings, rows, held_out or training, examples.training))
    return examples


def _split_pairs(pairs: _IndexedPairs, size: int) -> tuple[_IndexedPairs, _IndexedPairs]:
    """By prompt. Pairs with no prompt, or too few different ones, are split by their chosen text."""
    training, held_out = hold_out(pairs, size, lambda own: split_key(own[1].prompt or own[1].chosen))
    return (training, held_out) if held_out else hold_out(pairs, size, lambda own: split_key(own[1].chosen))


def _rows(source: DataSource, *named: str | None) -> Rows:
    return flattened(read_rows(source, [name for name in named if name] or KNOWN_COLUMNS))


def _joined(rows: list[list[Example]]) -> list[Example]:
    return [example for row in rows for example in row]
