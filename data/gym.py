"""Rows from one of reasoning-gym's generators."""

import dataclasses
import difflib
import json
import os
import pickle
import random
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ..config.errors import InputError, first_line
from .rows import Rows, checked_rows

OPTIONS = "gym_options"  # a column: the generator's settings as JSON, since its scorer may read them
_SECONDS = 1800


def require_gym() -> None:
    if not find_spec("reasoning_gym"):
        raise InputError("This needs the reasoning-gym package: pip install reasoning-gym")


def read_gym(name: str, options: dict[str, Any]) -> Rows:
    """In a process of its own: some generators go by the order of a set, or by the global random numbers."""
    require_gym()
    title, job = f"reasoning-gym's {name}", json.dumps([name, {"seed": 0} | options])
    command, variables = [sys.executable, "-Pm", __name__, job], os.environ | {"PYTHONHASHSEED": "0"}
    try:
        done = subprocess.run(command, capture_output=True, env=variables, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"Can't generate {title} in {_SECONDS} s. Lower its size, or its difficulty.") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise InputError(f"Can't generate {title}: {cause.rstrip('.')}.")
    return checked_rows(title, pickle.loads(done.stdout))


def _generated(name: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    factory, numpy = import_module("reasoning_gym.factory"), import_module("numpy")
    if name == "composite":
        sys.exit("to mix datasets, give each as one of the run's tasks")
    if name not in factory.DATASETS:
        nearest = difflib.get_close_matches(name, factory.DATASETS, n=3, cutoff=0)
        sys.exit(f"there is no such dataset. The nearest are {', '.join(nearest)}")
    keys = [field.name for field in dataclasses.fields(factory.DATASETS[name][1])]
    if unknown := [key for key in options if key not in keys]:
        sys.exit(f"it has no setting {unknown[0]}. It has {', '.join(keys)}")
    try:
        random.seed(0)
        dataset, rows = factory.create_dataset(name, **options), []
        for index in range(len(dataset)):
            random.seed(f"{options['seed']} {index}")
            numpy.random.seed(random.getrandbits(32))
            rows.append(dataset[index] | {OPTIONS: json.dumps(options, sort_keys=True)})
    except Exception as error:
        sys.exit(f"with {json.dumps(options)} it raised {type(error).__name__}: {first_line(error)}")
    return rows


def plain(value: Any) -> Any:
    """Of built-in types alone. Tuples stay, since some scorers compare them."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    return value if value is None or type(value) in (bool, int, float) else str(value)


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        generated = _generated(*json.loads(sys.argv[1]))
    pickle.dump(plain(generated), sys.stdout.buffer)
