"""A transformers model that was passed in Python is saved to the cache, and from there is a folder like any other.

The cache may be emptied, so a run keeps each such model too, under the same name: models/HASH/NAME.
"""

import copy
import logging
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ..config.errors import InputError, first_line
from ..config.layers import read_file
from ..config.yaml_text import dump_yaml
from .bundles import Bundle, cache_folder
from .files import link_folder, write_file

log = logging.getLogger(__name__)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_HOLDS_MODELS = re.compile(r"(.*\.)?(model|reward|judge|reference|against|\d+)|tasks\.[^.]+")
_KEPT = re.compile(r"(?:.*/)?(models/[0-9a-f]{16}/[^/]+)")


def accepts_loaded_models(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @wraps(function)
    def with_folders(*arguments: Any, **settings: Any) -> Result:
        return function(*map(_as_folders, arguments[:1]), *arguments[1:], **_as_folders(settings))  # pyright: ignore

    return with_folders


def kept_name(model: object) -> str | None:
    """Its place in a run folder, if that is the folder of a model that was passed as an object."""
    return found[1] if isinstance(model, str) and (found := _KEPT.fullmatch(model)) else None


def keep_loaded_models(run: Path) -> None:
    """Put those that its config.yaml names into the run's folder, and have that file name them from there."""

    def kept(tree: Any, key: str | None = None) -> Any:
        if isinstance(tree, dict | list):
            return {key: kept(tree[key], key) for key in tree} if isinstance(tree, dict) else list(map(kept, tree))
        if key != "model" or not (name := kept_name(tree)):
            return tree
        if not (run / name).is_dir():
            link_folder(Path(tree), run / name)
        return name

    settings = read_file(run / "config.yaml", typed=True)
    if (changed := kept(settings)) != settings:
        write_file(run / "config.yaml", dump_yaml(changed))


def _as_folders(value: Any) -> Any:
    if _is_model(value):
        return _saved(value, None)
    if isinstance(value, tuple) and len(value) == 2 and _is_model(value[0]) and hasattr(value[1], "get_vocab"):
        return _saved(*value)
    if isinstance(value, Mapping):
        return {key: _under(str(key), item) for key, item in value.items()}
    return list(map(_as_folders, value)) if isinstance(value, list | tuple) else value


def _under(key: str, value: Any) -> Any:
    if key == "tasks" and isinstance(value, Mapping):
        return {name: _under(f"tasks.{name}", task) for name, task in value.items()}
    return _as_folders(value) if _HOLDS_MODELS.fullmatch(key) else value


def _is_model(value: Any) -> bool:
    """One whose `forward` takes completions is a reward function."""
    code = getattr(getattr(value, "forward", None), "__code__", None)
    is_function = code is not None and "completions" in code.co_varnames
    return all(hasattr(value, name) for name in ("save_pretrained", "config", "forward")) and not is_function


def _saved(model: Any, tokenizer: Any) -> Path:
    """Under the hash of its files, so that passing it again, as for a resume, finds the same folder."""
    if hasattr(model, "merge_and_unload"):  # peft would save the adapter alone, and its base may have been changed
        log.warning("The PEFT model's adapter is merged into it. To train an adapter, set lora.rank.")
        model = copy.deepcopy(model).merge_and_unload()
    origin = str(model.config.name_or_path)
    if tokenizer is None:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(origin)
        except Exception as error:
            raise InputError(
                f"There is no tokenizer where the {type(model).__name__} came from ({first_line(error)[:100]}). "
                "Pass the pair (model, tokenizer)."
            ) from None
    (models := cache_folder() / "models").mkdir(parents=True, exist_ok=True)
    name = Path(origin).name or type(model).__name__
    with tempfile.TemporaryDirectory(prefix=".", dir=models) as scratch:
        for part in (model, tokenizer):
            part.save_pretrained(Path(scratch, name))
        files = (path for path in Path(scratch).rglob("*") if path.is_file())
        folder = models / Bundle.of(Path(scratch), files).digest[:16]
        with suppress(OSError):  # it is there already
            Path(scratch).rename(folder)
    log.info("Using a copy of the loaded %s. The object itself is not changed.", name)
    return folder / name
