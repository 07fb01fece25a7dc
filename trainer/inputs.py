"""Compare what a run was made from with what its resumption would be made from."""

import logging
from collections.abc import Mapping
from typing import Any

from ..config.errors import InputError
from ..config.tasks import about, each_task
from ..config.traits import ByContent, Circumstance, keys_with
from ..rewards.spec import ScorerSettings
from ..storage.run_folder import RunFolder
from ..storage.trajectory import OWN_REWARDS, REWARD_PART
from .settings import ScoredSettings

log = logging.getLogger(__name__)

_OF_A_TASK = ("prompts", "scorers", "scoring", "agent", "chat", "stops")


def scoring_inputs(settings: ScoredSettings) -> dict[str, list[dict[str, Any]]]:
    """The settings on which the scores depend. What a file holds is compared by its fingerprint."""

    def deciding(scorer: ScorerSettings) -> dict[str, Any]:
        stored = scorer.model_dump(mode="json", exclude_defaults=True)
        stored |= {key: trait.rest(stored.get(key)) for key, trait in keys_with(type(scorer), ByContent).items()}
        ignored = keys_with(type(scorer), Circumstance)
        return {key: value for key, value in stored.items() if key not in ignored and value not in (None, {})}

    return {
        "reward": list(map(deciding, settings.reward)),
        "judge": [deciding(settings.judge)] if settings.judge else [],
    }


def joined_inputs(tasks: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Of a run, from those of its tasks. `each_task` undoes it."""
    if "" in tasks:
        return tasks[""]
    own = {task: {key: its[key] for key in _OF_A_TASK if key in its} for task, its in tasks.items()}
    shared = {key: value for its in tasks.values() for key, value in its.items() if key not in _OF_A_TASK}
    revisions = {model: revision for its in tasks.values() for model, revision in its["revisions"].items()}
    stops = list(dict.fromkeys(stop for its in tasks.values() for stop in its["stops"]))  # a checkpoint's, as a model
    has_chats = any(its["chat"] for its in tasks.values())
    return shared | {"revisions": revisions, "chat": has_chats, "stops": stops, "tasks": own}


def scores_differ(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Between the inputs of a run's last start, and those of its resumption."""
    pairs = _by_task(recorded, now)
    return any("scorers" in new and old[key] != new[key] for _, old, new in pairs for key in ("scorers", "scoring"))


def _by_task(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    return [(task, each_task(recorded)[task], new) for task, new in each_task(now).items()]


def note_outdated_scores(recorded: Mapping[str, Any], now: Mapping[str, Any], folder: RunFolder) -> None:
    """The file has a text if the episodes must also be played again."""
    if not scores_differ(recorded, now):
        return
    folder.outdated_scores.touch()
    for _, old, new in _by_task(recorded, now):
        for name in OWN_REWARDS if "agent" in new else ():
            if old["scorers"].get(name) != new["scorers"].get(name):
                folder.outdated_scores.write_text(f"the {name.removeprefix(REWARD_PART)} has changed")


def check_same_inputs(recorded: Mapping[str, Any], now: Mapping[str, Any], model: str) -> None:
    """Between a run's last start and its resumption."""
    if now["model"] != recorded["model"]:
        raise InputError(
            f"{model} is not the model that this run started from, and its checkpoints and KL depend on that one. "
            "Put it back, or say where it is now with model=FOLDER."
        )
    if now.get("reference") != recorded.get("reference"):
        raise InputError(
            "reference.model is not the one that this run started with, and its KL depends on that one. "
            "Put it back, or say where it is now with reference.model=FOLDER."
        )
    caveat = " The verdict still compares with the evaluations from before."
    for part, name, more in (
        ("prompts", "prompts", caveat),
        ("scorers", "scorers", ""),
        ("functions", "functions in ppo.loss or ppo.advantage", ""),
        ("agent", "tools, the environment or the agent", caveat),
        ("examples", "examples", ""),
        ("versions", "library versions", ""),
    ):
        text = f"The {name} have changed since this run was last started; going on with the new ones.{more}"
        changed = (task for task, old, new in _by_task(recorded, now) if old.get(part) != new.get(part))
        for task in [""] if now.get(part) != recorded.get(part) else changed:
            log.warning("%s", about(task, text))
