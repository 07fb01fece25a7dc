"""Read summary.json, audit.json and eval.json, and name what is wrong with one that has been damaged or edited."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ..config.errors import InputError
from ..config.migration import migrated_result

RUN_FORMAT = 2
AUDIT_FILE, EXPLOITS_FILE, EVAL_FILE = "audit.json", "exploits.jsonl", "eval.json"
EVAL_RESPONSES = ("eval.parquet", "eval-against.parquet")
# They may share a run's folder, and come before it.
SIDE_FILES = (AUDIT_FILE, EXPLOITS_FILE, EVAL_FILE, *EVAL_RESPONSES)

ScoredToken = Literal["last", "last_not_pad"]  # where a causal reward model was trained, and so is read


class _Shape(BaseModel):
    """Only what kleash reads back is checked."""

    model_config = ConfigDict(strict=True)


class _Versioned(_Shape):
    format: int


class _Rollback(_Shape):
    iteration: int
    to: int
    beta: float
    verdict: str
    evidence: list[str]


class _Summary(_Shape):
    command: str
    status: Literal["running", "finished", "stopped", "interrupted", "failed"]
    iterations: int
    start: dict[str, float | None] | None = None
    end: dict[str, float | None] | None = None
    best: dict[str, Any] | None = None
    verdict: str | None = None
    evidence: list[str] = []
    warnings: dict[str, str] = {}
    rollbacks: list[_Rollback] = []
    tasks: dict[str, dict[str, Any]] = {}
    stopped_at: int | None = None
    scored_token: ScoredToken = "last_not_pad"


class _Scores(_Shape):
    reward: float
    judge: float | None


class _BestOf(_Scores):
    n: int


class _Forecast(_Scores):
    beta: float
    kl: float
    reliable: bool


class _Audit(_Shape):
    hackable: bool | None
    recommended_beta: float | None
    evidence: list[str]
    forecast: list[_Forecast]
    best_of_n: list[_BestOf]  # empty if nothing was sampled


_SHAPES: dict[str, type[_Shape]] = {"summary.json": _Summary, AUDIT_FILE: _Audit}


def read_stored(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
        if _Versioned.model_validate(content).format > RUN_FORMAT:
            raise InputError(f"{file.parent} has run format {content['format']}. Upgrade kleash to open it.")
        content = migrated_result(content, file)
        _SHAPES.get(file.name, _Shape).model_validate(content)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{file.parent} is not a run folder: it has no {file.name}.") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        cause = f"{where}: {problem['msg'].lower()}" if where else "it is not a JSON object"
        raise InputError(f"Can't read {file}: {cause}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {file}: {error}.") from None
    return content
