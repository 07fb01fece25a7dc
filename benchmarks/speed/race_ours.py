"""The race's recipe in kleash, as `kleash train` runs it."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from job import report

from kleash.api import train
from kleash.evaluation.answers import HeldOutAnswers

evaluate, spent = HeldOutAnswers.evaluate, [0.0]


def timed(*arguments: Any) -> Any:
    """The metrics don't time the starting model's evaluation."""
    start, answers = time.time(), evaluate(*arguments)
    spent.append(time.time() - start)
    return answers


def watch(metrics: dict[str, float]) -> None:
    accuracy = {"accuracy": metrics["eval/reward"]} if "eval/reward" in metrics else {}
    report(**accuracy, evaluating=sum(spent))
    spent.clear()


if __name__ == "__main__":
    HeldOutAnswers.evaluate = timed
    train(**json.loads(Path(sys.argv[1]).read_text()), callbacks=[watch])
