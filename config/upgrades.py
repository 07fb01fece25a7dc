"""Where a newer default would change what a stored run does, its config.yaml keeps the behaviour that it had."""

from .layers import Tree


def with_its_own_defaults(file: Tree) -> Tree:
    """A file that kleash wrote has every key of its time, so one that it lacks is newer than the run."""
    guard = file.get("guard")
    is_stored = {"format", "out", "checkpoint", "cluster"} <= file.keys() and isinstance(guard, dict)
    if not (is_stored and guard and "min_change" in guard and "strict" not in guard):
        return file
    if "rollbacks" in guard:
        return file | {"guard": {"strict": True, "probes": False, **guard}}
    return file | {"guard": {"strict": True, **guard}} if file.get("reward") or file.get("judge") else file  # DPO's
