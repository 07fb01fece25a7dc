"""Compare what a run was made from with what its resumption would be made from."""

import logging
from collections.abc import Mapping
from typing import Any

from ..config.errors import InputError
from ..config.traits import ByContent, Circumstance, keys_with
from ..rewards.spec import ScorerSettings
from ..storage.run_folder import RunFolder
from ..storage.trajectory import OWN_REWARDS, REWARD_PART
from .settings import ScoredSettings

log = logging.getLogger(__name__)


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


def scores_differ(recorded: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Between the inputs of a run's last start, and those of its resumption."""
    return "scorers" in now and any(recorded[key] != now[key] for key in ("scorers", "scoring"))


def note_outdated_scores(recorded: Mapping[str, Any], now: Mapping[str, Any], folder: RunFolder) -> None:
    """The file has a text if the episodes must also be played again."""
    if not scores_differ(recorded, now):
        return
    folder.outdated_scores.touch()
    if "agent" not in now:
        return
    for name in (name for name in OWN_REWARDS if recorded["scorers"].get(name) != now["scorers"].get(name)):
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
        if now.get(part) != recorded.get(part):
            log.warning(
                "The %s have changed since this run was last started; going on with the new ones.%s", name, more
            )
