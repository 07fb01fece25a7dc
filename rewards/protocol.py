"""What every scorer takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..config.errors import RunError, printable
from ..data.conversations import Prompt, plain_text
from ..data.messages import Message

_SHOWN = 500  # characters of a prompt or a response in a message


@dataclass(frozen=True)
class ScoringBatch:
    prompts: Sequence[Prompt]
    completions: Sequence[str]
    completion_ids: Sequence[list[int]]
    columns: Sequence[dict[str, Any]]  # each response's row of the dataset
    prompt_indices: Sequence[int]
    iteration: int = 0
    iterations: int = 0
    prompt_ids: Sequence[list[int]] = ()  # none for a user's own agent, whose answer need not follow any
    # Only an agent's episodes have these. Their `completions` are transcripts, or the answers of a user's own.
    messages: Sequence[list[Message]] = ()  # all that follows the prompt
    replies: Sequence[str] = ()  # the policy's last turn, unless that was a call
    environments: Sequence[bytes | None] = ()  # snapshots

    @property
    def responses(self) -> list[Prompt]:
        """Each in its prompt's form: a text, or messages."""
        listed = self.messages or [[{"role": "assistant", "content": text}] for text in self.completions]
        forms = zip(self.prompts, self.completions, listed, strict=True)
        return [text if isinstance(prompt, str) else messages for prompt, text, messages in forms]

    def halves(self) -> tuple["ScoringBatch", "ScoringBatch"]:
        """Cut between two prompts if there are several, since a scorer may count on whole groups."""
        indices = self.prompt_indices
        edges = [at for at in range(1, len(indices)) if indices[at] != indices[at - 1]] or [len(indices) // 2]
        middle = edges[len(edges) // 2]
        return self.only(range(middle)), self.only(range(middle, len(indices)))

    def only(self, rows: Sequence[int]) -> "ScoringBatch":
        listed = {name: column for name, column in vars(self).items() if isinstance(column, Sequence) and column}
        return replace(self, **{name: [column[row] for row in rows] for name, column in listed.items()})


@dataclass(frozen=True)
class Scores:
    """None means that the scorer doesn't apply, and NaN that it failed. Neither is ever a zero."""

    values: Sequence[float | None]
    cut: Sequence[bool] | None = None  # whether each text was shortened to fit the scorer
    metrics: dict[str, float] = field(default_factory=dict)
    extra: Mapping[str, Sequence[str]] = field(default_factory=dict)


class Scorer(Protocol):
    def score(self, batch: ScoringBatch) -> Scores: ...

    def close(self) -> None:
        """Most scorers hold nothing that must be released."""


class ScorerError(RunError):
    """A fault in the user's scorer. Running it again elsewhere would not help."""

    @staticmethod
    def on(batch: ScoringBatch, name: str, cause: str) -> "ScorerError":
        rows = sorted({index + 1 for index in batch.prompt_indices})
        listed = ", ".join(map(str, rows[:16])) + (f" and {len(rows) - 16} more" if len(rows) > 16 else "")
        given = f"{'rows' if len(rows) > 1 else 'row'} {listed}"
        message = f"The scorer {name}, given {given} of the prompts (the first is 1), {cause}"
        if len(rows) == 1:
            message += f"\nThe prompt: {plain_text(batch.prompts[0])[-_SHOWN:]!r}"
        if len(batch.completions) == 1:
            message += f"\nThe response: {batch.completions[0][:_SHOWN]!r}"
        return ScorerError(printable(message.encode(errors="backslashreplace").decode()))
