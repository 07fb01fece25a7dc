"""The program of a box in which reasoning-gym scores answers. This file is sent as text, and imports no kleash."""

import json
import os
import pickle
import random
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any


def modules() -> dict[str, str]:
    """Where each dataset is defined."""
    return {name: kind.__module__ for name, (kind, _) in import_module("reasoning_gym.factory").DATASETS.items()}


def scores(module: str, name: str, options: dict[str, Any], answers: list[Any], may_eval: bool) -> list[float]:
    """Unless it `may_eval`, it ends as soon as a scorer runs any new code, which might change the others' scores."""
    parts = module.split(".")
    for package in (".".join(parts[:depth]) for depth in (1, 2)):  # their __init__ files import every dataset: 2 s
        sys.modules[package] = module_from_spec(find_spec(package))  # pyright: ignore[reportArgumentType]
    import_module("reasoning_gym.coaching")  # first, since it and the factory import each other
    import_module(module)
    dataset = import_module("reasoning_gym.factory").create_dataset(name, **options)
    if not may_eval:
        sys.addaudithook(lambda event, _: event == "exec" and os._exit(1))
    found = []
    for answer, entry in answers:
        random.seed(0)
        found.append(float(dataset.score_answer(answer, entry)))
    return found


if __name__ == "__main__":
    job = pickle.loads(bytes.fromhex(sys.stdin.read()))  # JSON would turn the tuples that scorers compare into lists
    print(f"\n{json.dumps(scores(**job) if job else modules())}", flush=True)
    os._exit(0)
