"""Several trajectories in their order: a shard, an iteration's batch, or an evaluation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
import pyarrow as pa

from .columns import from_table, read_table, to_parquet, to_table
from .scores import tied_groups
from .trajectory import REWARD_PART, Trajectory

if TYPE_CHECKING:  # the command line has no time to load the settings
    from ..config.train import Penalties


def numbers(values: Iterable[float | None]) -> np.ndarray:
    """As floats, with NaN for None."""
    return np.array(list(values), np.float64)


def mean(values: Iterable[float | None]) -> float | None:
    """Of those that are finite."""
    found = numbers(values)
    return float(finite.mean()) if len(finite := found[np.isfinite(found)]) else None


class Trajectories(Sequence[Trajectory]):
    """The arrays that it gives are [responses]. It is pickled as Arrow, which is how Ray carries it."""

    def __init__(self, responses: Iterable[Trajectory], like: Sequence[Trajectory] = ()) -> None:
        """If there are none, their file still has the columns of those that they are `like`."""
        self._responses = tuple(responses)
        self._like = self._responses[:1] or like

    def __len__(self) -> int:
        return len(self._responses)

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self._responses)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Trajectory]: ...

    def __getitem__(self, index: int | slice) -> Trajectory | Sequence[Trajectory]:
        return self._responses[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Trajectories.from_table, (self.to_table(),)

    @staticmethod
    def from_table(table: pa.Table) -> "Trajectories":
        return Trajectories(from_table(table))

    def to_table(self) -> pa.Table:
        return to_table(self._responses) if self._responses else to_table(self._like).slice(0, 0)

    @staticmethod
    def read(path: Path) -> "Trajectories":
        return Trajectories.from_table(read_table(path))

    def to_parquet(self, like: Path | None = None) -> memoryview:
        return to_parquet(self.to_table(), like)

    @staticmethod
    def join(shards: Iterable["Trajectories"]) -> "Trajectories":
        return Trajectories(chain.from_iterable(shards))

    def where(self, mask: Iterable[Any]) -> "Trajectories":
        return Trajectories(compress(self, mask), self._like)

    def of(self, task: str) -> "Trajectories":
        return self.where(response.task == task for response in self)

    def by_task(self) -> dict[str, "Trajectories"]:
        return {task: self.of(task) for task in dict.fromkeys(response.task for response in self)}

    def take(self, places: Iterable[int]) -> "Trajectories":
        return Trajectories((self._responses[place] for place in places), self._like)

    def scored(self) -> "Trajectories":
        """Only those in which the policy wrote something, and which have a reward if the run does."""
        return self.where(each.length and (each.reward is None or math.isfinite(each.reward)) for each in self)

    def unscored(self) -> "Trajectories":
        return Trajectories(response.unscored() for response in self)

    @property
    def has_reward(self) -> bool:
        return any(response.reward is not None for response in self)

    def rows(self) -> np.ndarray:
        return np.array([response.row for response in self], np.int64)

    def lengths(self) -> np.ndarray:
        return np.array([response.length for response in self], np.int64)

    def rewards(self) -> np.ndarray:
        return numbers(response.reward for response in self)

    def scores(self) -> dict[str, np.ndarray]:
        """Each score that any of them has, by its name."""
        names = dict.fromkeys(name for response in self for name in response.scores)
        return {name: numbers(response.scores.get(name) for response in self) for name in names}

    def forfeited(self, name: str) -> np.ndarray:
        return np.array([name in response.forfeits for response in self], bool)

    def reward_parts(self) -> dict[str, np.ndarray]:
        return {name: scores for name, scores in self.scores().items() if name.startswith(REWARD_PART)}

    def penalised_rewards(self, penalties: "Penalties") -> np.ndarray:
        """The overlong penalty grows from 0 to 1 over the last tokens before the limit, which is for one turn."""
        rewards = self.rewards() if self.has_reward else np.zeros(len(self))
        rewards -= penalties.missing_eos * numbers(not response.finished for response in self)
        if span := penalties.overlong_tokens:
            lengths = numbers(each.episode.longest_turn if each.episode else each.length for each in self)
            rewards -= np.clip((lengths - penalties.max_new_tokens + span) / span, 0, 1)
        return rewards

    def tied_rows(self) -> np.ndarray:
        """The `row` of each prompt whose responses all have the same reward, or none."""
        scored = self.scored()
        rows, groups = np.unique(scored.rows(), return_inverse=True)
        untied = rows[groups[~tied_groups(scored.rewards(), groups)]] if len(scored) else []
        return np.setdiff1d(self.rows(), untied)


class Batch(NamedTuple):
    """One iteration's responses. Without resampling, the first two are the same."""

    sampled: Trajectories  # the first round, which shows what the policy does
    chosen: Trajectories  # to be trained on, where they have a score
    further_prompts: int | None = None  # that were sampled to replace tied groups
