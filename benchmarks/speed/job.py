"""One piece of work, as a file that kleash and the peers read alike. It needs only the standard library."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

# Byte 0 in GPT-2's vocabulary. The model never writes it, so it can pad, and as the stop token it stops nothing.
UNUSED_TOKEN = "Ā"
SOLVABLE = " easy"  # one token


@dataclass(frozen=True)
class Job:
    model: str
    reward: str | None  # a classifier; without one, the reward is the response's length in letters
    prompts: list[str]
    batch_size: int
    new_tokens: int
    epochs: int
    minibatches: int
    iterations: int
    samples: int = 1
    lr: float = 1e-5
    beta: float = 0.05
    function: str = "letters"  # of this file: the reward, if there is no classifier
    settings: dict[str, Any] = field(default_factory=dict)  # further settings of kleash
    device: str = "cpu"
    is_cut_short: bool = False  # kleash plans a run of its default length, and is stopped after `iterations`
    source: str | None = None  # a folder whose kleash must run, in place of the installed one
    microbatch: int | None = None  # TRL's responses in one backward pass; by default, a whole minibatch
    dtype: str = "float32"  # of the weights that TRL trains
    trl_settings: dict[str, Any] = field(default_factory=dict)  # further settings of TRL

    def save(self, path: Path) -> Path:
        path.write_text(json.dumps(asdict(self)))
        return path

    @staticmethod
    def given() -> "Job":
        return Job(**json.loads(Path(sys.argv[1]).read_text()))


def letters(completions: list[str], **_: object) -> list[float]:
    return [len(text) / 100 for text in completions]


def rarely(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    """The groups of all other prompts tie."""
    return [score * prompt.endswith(SOLVABLE) for prompt, score in zip(prompts, letters(completions), strict=True)]


def report(**figures: Any) -> None:
    """One line for each iteration, with the time at which it ended."""
    with Path(sys.argv[2]).open("a") as file:
        file.write(json.dumps({"at": time.time(), **figures}) + "\n")
