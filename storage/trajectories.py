"""Sampled responses with their log-probs and scores: one ragged Arrow table, with no padding."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..config.errors import InputError, first_line
from .samples import Sample, action_counts
from .scores import tied_groups

if TYPE_CHECKING:  # `kleash show` has no time to load the settings
    from ..config.train import Penalties

TRAJECTORY_FORMAT = 1

SAMPLED = pa.schema(
    [
        ("iteration", pa.int32()),
        ("policy_version", pa.int32()),
        ("row", pa.int32()),
        ("sample", pa.int32()),
        ("prompt_index", pa.int64()),
        ("prompt", pa.string()),
        ("completion", pa.string()),
        ("finished", pa.bool_()),
        ("prompt_cut", pa.bool_()),
        ("prompt_ids", pa.list_(pa.int32())),
        ("completion_ids", pa.list_(pa.int32())),
        ("logprobs", pa.list_(pa.float32())),
    ]
)
# A shared critic adds `values`. Top-p and top-k add `kept_tokens` and `kept_logprob`.
# Later stages add `ref_logprobs` and `kl`; `reward/NAME` for each part of the reward, and `judge`;
# `cut/NAME`, `metric/NAME` and `extra/NAME` where a scorer reports them; then `reward` and `accuracy`.
# An agent's episodes have the further columns of `rollout_workers/agents/record.py`.
_ADDED = re.compile(
    r"ref_logprobs|kl|values|judge|reward|accuracy|exploit|greedy_.*|(reward|cut|metric|extra)/.*", re.DOTALL
)
ENVIRONMENT_REWARD = "reward/environment"
UNSTORED = "unstored/"  # starts the name of a column that is left out of files
ENVIRONMENT_COPY = f"{UNSTORED}environment"


class Ending(StrEnum):
    """Why an episode ended."""

    ANSWER = "answer"  # a whole turn with no call
    DONE = "done"  # the environment said so
    MAX_TURNS = "max_turns"
    LENGTH = "length"  # a turn reached max_new_tokens
    CONTEXT = "context"
    LOST = "lost"  # its environment was started again, and took another course

    @property
    def is_finished(self) -> bool:
        return self in (Ending.ANSWER, Ending.DONE)


@dataclass(frozen=True)
class Trajectories:
    table: pa.Table

    @staticmethod
    def join(shards: Sequence["Trajectories"]) -> "Trajectories":
        tables = [shard.table for shard in shards]
        return Trajectories(pa.concat_tables(tables, promote_options="permissive").combine_chunks())

    @staticmethod
    def read(path: Path) -> "Trajectories":
        try:
            table = pq.ParquetFile(path).read()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"Can't read {path}: {first_line(error)}") from None
        if int((table.schema.metadata or {}).get(b"format", 0)) != TRAJECTORY_FORMAT:
            raise InputError(f"{path} is not in trajectory format {TRAJECTORY_FORMAT}. Upgrade kleash.")
        return Trajectories(table)

    def to_parquet(self) -> memoryview:
        sink = pa.BufferOutputStream()
        stored = self.table.drop_columns(self.named(UNSTORED))
        pq.write_table(stored.replace_schema_metadata({"format": str(TRAJECTORY_FORMAT)}), sink)
        return memoryview(sink.getvalue())

    def __len__(self) -> int:
        return self.table.num_rows

    def __contains__(self, column: str) -> bool:
        return column in self.table.column_names

    def with_columns(self, columns: Mapping[str, Any]) -> "Trajectories":
        table = self.table
        for name, values in columns.items():
            table = table.append_column(name, values)
        return Trajectories(table)

    def named(self, prefix: str) -> list[str]:
        return [column for column in self.table.column_names if column.startswith(prefix)]

    def values(self, column: str) -> list[Any]:
        return self.table[column].to_pylist()

    def numbers(self, column: str) -> np.ndarray:
        """One float per response; NaN where there is none."""
        return self.table[column].cast(pa.float64()).to_numpy()

    def penalised_rewards(self, penalties: "Penalties") -> np.ndarray:
        """The overlong penalty grows from 0 to 1 over the last tokens before the limit, which is for one turn."""
        rewards = self.numbers("reward") if "reward" in self else np.zeros(len(self))
        rewards = rewards - penalties.missing_eos * (1 - self.numbers("finished"))
        if span := penalties.overlong_tokens:
            lengths = self.numbers("longest_turn") if "longest_turn" in self else self.action_counts()
            rewards -= np.clip((lengths - penalties.max_new_tokens + span) / span, 0, 1)
        return rewards

    def per_token(self, column: str) -> np.ndarray:
        """The values of all responses, end to end."""
        return self.table[column].combine_chunks().flatten().to_numpy(zero_copy_only=False)

    def samples(self) -> list[Sample]:
        """With no `action_mask` column, every completion token is an action."""
        masks = self.token_ids("action_mask") if "action_mask" in self else [None] * len(self)
        return list(map(Sample.of, self.token_ids("prompt_ids"), self.token_ids("completion_ids"), masks))

    def as_sampled(self) -> list[Sample]:
        """The samples, with what top-p or top-k left to choose from."""
        if "kept_tokens" not in self:
            return self.samples()
        pairs = zip(self.samples(), self.token_ids("kept_tokens"), strict=True)
        return [replace(sample, kept=kept[sample.action_mask].astype(np.int64)) for sample, kept in pairs]

    def untruncated_logprobs(self) -> np.ndarray:
        """`logprobs` as they were before top-p or top-k renormalised them."""
        return self.per_token("logprobs") + (self.per_token("kept_logprob") if "kept_logprob" in self else 0)

    def action_mask(self) -> np.ndarray:
        """For each completion token of all responses, whether the policy chose it."""
        return self.per_token("action_mask") != 0 if "action_mask" in self else np.ones(self.lengths().sum(), bool)

    def action_counts(self) -> np.ndarray:
        """Each response's length in tokens that the policy chose."""
        return action_counts(self.samples()) if "action_mask" in self else self.lengths()

    def per_action(self, column: str) -> np.ndarray:
        return self.per_token(column)[self.action_mask()]

    def token_ids(self, column: str) -> list[np.ndarray]:
        return np.split(self.per_token(column), np.cumsum(self.lengths(column))[:-1]) if len(self) else []

    def lengths(self, column: str = "completion_ids") -> np.ndarray:
        return self.table[column].combine_chunks().value_lengths().to_numpy().astype(np.int64)

    def scored(self) -> "Trajectories":
        """Only the responses that have a reward; all of them, in a run that has none."""
        return self.where(np.isfinite(self.numbers("reward"))) if "reward" in self else self

    def unscored(self) -> "Trajectories":
        """As they were sampled, without what the later stages added."""
        own = [ENVIRONMENT_REWARD] if "turns" in self else []
        added = (name for name in self.table.column_names if _ADDED.fullmatch(name) and name not in own)
        return Trajectories(self.table.drop_columns(list(added)))

    def tied_rows(self) -> np.ndarray:
        """The `row` of each prompt whose responses all have the same reward, or none."""
        scored = self.scored()
        rows, groups = np.unique(scored.numbers("row"), return_inverse=True)
        untied = rows[groups[~tied_groups(scored.numbers("reward"), groups)]] if len(scored) else []
        return np.setdiff1d(self.numbers("row"), untied)

    def where(self, mask: np.ndarray) -> "Trajectories":
        return Trajectories(self.table.filter(pa.array(mask)))

    def take(self, rows: Sequence[int] | np.ndarray) -> "Trajectories":
        return Trajectories(self.table.take(pa.array(rows, pa.int64())))

    def replies(self) -> list[str]:
        """Each response's text; of an episode, the final turn's."""
        return self.values("reply" if "reply" in self else "completion")

    def mean(self, column: str) -> float | None:
        values = self.numbers(column) if column in self else np.empty(0)
        return float(finite.mean()) if len(finite := values[np.isfinite(values)]) else None


class Batch(NamedTuple):
    """One iteration's responses. Without resampling, the first two are the same."""

    sampled: Trajectories  # the first round, which shows what the policy does
    chosen: Trajectories  # to be trained on, where they have a score
    further_prompts: int | None = None  # that were sampled to replace tied groups
