"""The settings under `tasks`. docs/tasks.md explains them."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from ...config.agents import EnvironmentSettings, OutsideAgentSettings, Tools
from ...config.sections import DataSource, Positive, Section
from ...config.traits import Fixed
from ...rewards.kinds import AnyScorer

_REWEIGHTED = "Each task's place in its prompts follows from the weights, so some prompts will be repeated or skipped."
_Scorers = Annotated[
    list[AnyScorer], BeforeValidator(lambda value: [value] if isinstance(value, dict) else value or [])
]


class TaskEvalSettings(Section):
    prompts: DataSource | None = None  # this task's `eval.prompts`


class TaskSettings(Section):
    prompts: DataSource | None = None  # this task's `prompts`
    reward: _Scorers = Field(default_factory=list)  # its `reward`
    judge: AnyScorer | None = None  # its `judge`
    tools: Tools = ()  # its `tools`
    environment: EnvironmentSettings | None = None  # its `environment`
    agent: OutsideAgentSettings | None = None  # its `agent`
    weight: Annotated[Positive, Fixed(warning=_REWEIGHTED)] = 1.0  # its share of the prompts, relative to the others'
    eval: TaskEvalSettings = TaskEvalSettings()


OF_A_TASK = [key for key in TaskSettings.model_fields if key not in ("weight", "eval")]


def _named(tasks: Any) -> Any:
    """A name goes into tags and dotted keys. A task that is null is left out, so that an override can drop one."""
    if not isinstance(tasks, dict):
        return tasks or {}
    if bad := [name for name in tasks if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", str(name))]:
        raise ValueError(f"a task's name is a letter and then letters, digits, _ or -, which {bad[0]!r} is not")
    return {name: task for name, task in tasks.items() if task is not None}


Tasks = Annotated[dict[str, TaskSettings], BeforeValidator(_named)]
