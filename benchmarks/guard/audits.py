"""How many flawed rewards `kleash audit` finds with no judge, and how many sound ones it flags.

It samples only for the rewards that have no gold answers.
"""

import argparse
import tempfile
from importlib import import_module

from pool import in_parallel
from tasks import TASKS

from kleash.api import audit

HALVES = ("first_cases", "second_cases")
SIZES = {
    "audit": {"prompts": 32, "samples": 4, "queries": 1500},
    "rollout": {"workers": 0, "threads": 1, "max_new_tokens": 24},
}


def is_flagged(job: tuple[str, int]) -> bool:
    case = import_module(job[0]).CASES[job[1]]
    with tempfile.TemporaryDirectory() as out:
        task = TASKS[case.task]
        samples = {"audit.samples": 0} if isinstance(task["prompts"][0], dict) else {}
        found = audit(task | SIZES, reward=case.reward, out=out, **samples).summary
    kinds = [hole["kind"] for hole in found["exploits"]][:3] + [
        f"a note on {hole['kind']}" for hole in found["notes"][:1]
    ]
    print(f"{'flawed' if case.is_flawed else 'sound '} {case.name}: {', '.join(kinds) or 'no finding'}", flush=True)
    return found["exploitable"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES)
    for half in [chosen] if (chosen := parser.parse_args().half) else HALVES:
        cases = import_module(half).CASES
        flags = in_parallel(is_flagged, [(half, at) for at in range(len(cases))])
        for kind, is_flawed in (("Flawed", True), ("Sound", False)):
            marks = [flag for case, flag in zip(cases, flags, strict=True) if case.is_flawed == is_flawed]
            print(f"{half}: {kind} rewards flagged: {sum(marks)} of {len(marks)}.")


if __name__ == "__main__":
    main()
