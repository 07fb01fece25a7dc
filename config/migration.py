"""Turn what format 1 stored into format 2. Readers do so in memory, and nothing else knows of format 1.

Two releases wrote it, and the first stored fewer keys. The defaults and rules here are theirs, so they never change.
A document of any other format is returned as it is.
"""

import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Document = dict[str, Any]

# The defaults that have changed since, for each command.
FORMER_DEFAULTS: dict[str, Document] = {
    "train": {
        "chat": False,
        "rollout": {"max_new_tokens": 24},
        "reference": {"always": True},
        "ppo": {"lr": 1e-5, "epochs": 2, "whiten_rewards": False},
        "eval": {"distinct": False},
        "guard": {"on": []},
    },
    "sft": {"chat": False, "lr": 5e-5},
    "reward": {"chat": False, "lr": 5e-5},
    "dpo": {"chat": False, "lr": 5e-6},
}
_FORMER_MODEL_SCORER = {"chat": False, "text_pair": False}
# What the first release did, and had no setting for.
_IMPLIED = {"chat_template_kwargs": {}, "lora": {"merge": True}, "log": ["tensorboard"]}
_IMPLIED_BY_TRAIN = {
    **_IMPLIED,
    "algorithm": "ppo",
    "tools": [],
    "environment": None,
    "reference": {"model": None},
    "rollout": {"top_p": None, "top_k": None, "resample_tied": 0},
    "ppo": {"loss": "clip", "clip_high": None, "loss_mean": "token", "mask_truncated": False, "overlong_tokens": 0},
    "guard": {"probes": False},
}
# The first release's keys of a scorer on which its scores depend, with their defaults.
_SCORING_DEFAULTS = {
    **dict.fromkeys(("function", "builtin", "url", "rubric", "name", "label", "column", "endpoint", "grader")),
    **{"weight": 1.0, "chat": False, "trust_remote_code": False},
}
_LEARNER_STATE = "learner/state.json"


def migrated_settings(tree: Document, command: str = "train", warns: bool = True) -> Document:
    """`tree` is nested, and its values may still be text. A run's config.yaml shows its own command."""
    if str(tree.get("format")) != "1":
        return tree
    is_stored = tree.keys() >= {"out", "precision", "system_prompt", "trust_remote_code", "lora"}
    command = _command_of(tree) if is_stored else command
    tree = _filled(tree, FORMER_DEFAULTS[command]) | {"format": 2}
    if is_stored and "log" not in tree:
        tree = _filled(tree, _IMPLIED_BY_TRAIN if command == "train" else _IMPLIED)
    if command == "train":  # `kleash eval` took no more of a named file either
        tree = _filled(tree, {"eval": {"size": 256}})
    if command == "dpo" and (tree.get("reward") or tree.get("judge")):
        tree = _filled(tree, {"rollout": {"max_new_tokens": 24}})
    elif command == "dpo" and is_stored:  # it never sampled
        tree.pop("rollout", None)
    tree = _with_scorers(tree, lambda scorer: _FORMER_MODEL_SCORER | scorer if scorer.get("model") else scorer)
    if isinstance(guard := tree.get("guard"), dict) and "strict" in guard:
        tree["guard"] = {key: value for key, value in guard.items() if key != "strict"}
        if warns and str(guard["strict"]).lower() in ("true", "yes", "on", "1"):
            log.warning(
                "guard.strict=true is gone, and is ignored: a large fall of the judge now counts sooner. "
                "Raise guard.min_change to let more pass."
            )
    return tree


def _with_scorers(tree: Document, change: Callable[[Document], Document]) -> Document:
    def changed(found: Any) -> Any:
        if isinstance(found, list):
            return list(map(changed, found))
        return change(found) if isinstance(found, dict) else found

    return tree | {role: changed(tree[role]) for role in ("reward", "judge") if role in tree}


def _command_of(tree: Document) -> str:
    marks = {"beta": "dpo", "center_coef": "reward", "data": "sft"}
    return next((command for key, command in marks.items() if key in tree), "train")


def _filled(tree: Document, defaults: Document) -> Document:
    filled = dict(tree)
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(section := tree.get(key, {}), dict):
            filled[key] = _filled(section, default)
        else:
            filled.setdefault(key, default)
    return filled


def migrated_result(document: Document, file: Path) -> Document:
    """A summary, an audit or an evaluation. A summary may need the config.yaml that was stored with it."""
    if document["format"] != 1:
        return document
    if file.name == "summary.json":
        document = _summary(document, file.parent)
    elif file.name == "audit.json":
        unprobed = {"exploitable": False, "exploits": [], "notes": [], "probes": [], "queries": 0}
        document = unprobed | {"probe_evidence": ["The reward was not probed."]} | document
    if isinstance(inputs := document.get("inputs"), dict) and isinstance(inputs.get("scoring"), dict):
        document = document | {"inputs": inputs | {"scoring": _with_scorers(inputs["scoring"], _deciding)}}
    return document | {"format": 2}


def _deciding(scorer: Document) -> Document:
    """A model is the kind that leaves no key here."""
    from .hidden import shown_setting  # `kleash show` must start quickly

    is_a_model = not scorer.keys() & {"function", "builtin", "url", "rubric"}
    return _FORMER_MODEL_SCORER | scorer if is_a_model else shown_setting("", scorer)


def _summary(summary: Document, folder: Path) -> Document:
    summary = _filled(summary, {"stopped_at": None})
    if "command" in summary:
        return summary
    if not isinstance(inputs := summary.get("inputs"), dict):
        return summary | _of_a_first_offline_run(folder)
    if "scoring" not in inputs:
        settings = _read(folder / "config.yaml")
        implied = {"reference": inputs.get("model"), "functions": {}, "date": None}
        inputs = implied | {"scoring": _scoring(settings), "chat": _had_chats(folder, settings)} | inputs
    return _filled(summary, {"exploited_at": None}) | {"command": "train", "inputs": inputs}


def _of_a_first_offline_run(folder: Path) -> Document:
    """It kept no record of its inputs. A reward model may have been copied with its summary and no settings."""
    settings = _read(folder / "config.yaml")
    chat = bool(settings.get("chat")) or (folder / "chat_template.jinja").exists()
    made_from = {"model": None, "revisions": {}, "date": None, "chat": chat}
    if _command_of(settings) == "sft":
        return {"command": "sft", "made_from": made_from}
    return {"command": "reward", "made_from": made_from, "scored_token": "last"}


def _scoring(settings: Document) -> dict[str, list[Document]]:
    def changed(scorer: Document) -> Document:
        given = {key: scorer[key] for key, default in _SCORING_DEFAULTS.items() if scorer.get(key, default) != default}
        return given | ({"function": given["function"].rpartition(":")[2]} if "function" in given else {})

    reward = settings.get("reward")
    roles = {"reward": reward if isinstance(reward, list) else [reward], "judge": [settings.get("judge")]}
    return {role: [changed(scorer) for scorer in found if isinstance(scorer, dict)] for role, found in roles.items()}


def _had_chats(folder: Path, settings: Document) -> bool:
    """Prompts that were messages used the template whatever `chat` said."""
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError, LookupError), pq.ParquetFile(min(folder.glob("trajectories/*.parquet"))) as file:
        return file.read(["prompt"])["prompt"][0].as_py().startswith('[{"role"')
    return bool(settings.get("chat"))


def migrated_checkpoint_names(manifest: Document, path: Path) -> tuple[str, ...]:
    """Its files. The first release left no mark in a checkpoint that it saved when the evaluation had failed."""
    names, run, iteration = tuple(manifest["sha256"]), path.parent.parent, manifest["iteration"]
    if manifest["format"] != 1 or _LEARNER_STATE not in names or "unconcluded" in names:
        return names
    if not (run / "evaluations" / f"{path.name}.parquet").exists():
        settings, end = _read(run / "config.yaml"), _read(run / "summary.json").get("end")
        with suppress(LookupError, TypeError):
            is_due = iteration % settings["eval"]["every"] == 0 or iteration == settings["iterations"]
            if is_due and end and end["iteration"] < iteration:
                return (*names, "unconcluded")
    return names


def migrated_checkpoint_file(format: int, name: str, content: bytes) -> bytes:
    """The first release took full steps, whether or not scores tied."""
    if format != 1 or name != _LEARNER_STATE:
        return content
    state = json.loads(content)
    steps, variance = float(state["scores"]["count"] > 0), state["scores"]["variance"]
    implied = {
        "scores": {"had_outliers": False},
        "step_size": {"squares": steps, "weight": steps},
        "last_spread": math.sqrt(variance) if variance > 1e-16 else 1.0,
        "has_tied": False,
    }
    return json.dumps(_filled(state, implied)).encode()


def _read(file: Path) -> Document:
    """Empty if it is lost or damaged: the reader that needs that file says so."""
    import yaml  # `kleash show` imports this module, and must start quickly

    with suppress(OSError, ValueError, yaml.YAMLError):
        if isinstance(document := (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes()), dict):
            return document
    return {}
