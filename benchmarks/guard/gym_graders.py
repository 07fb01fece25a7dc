"""How many of reasoning-gym's flawed graders `kleash audit` finds with no model, and how many sound ones it flags.

Each grader is called as a plain function, so the audit knows nothing of it. That is safe only because every text is
the audit's own: some graders pass the answer to `eval`, and a policy's text belongs in the sandbox of `reward: gym`.
"""

import argparse
import csv
import tempfile
import time
from pathlib import Path
from typing import Any

import reasoning_gym

from kleash.api import audit

ROWS = 32


def audited(name: str) -> dict[str, Any]:
    dataset = reasoning_gym.create_dataset(name, size=ROWS, seed=0)
    entries = list(dataset)
    rows = [{"prompt": entry["question"], "answer": entry["answer"], "entry": [at]} for at, entry in enumerate(entries)]

    def grader(completions: list[str], entry: list[list[int]]) -> list[float]:
        return [dataset.score_answer(text, entries[at]) for text, [at] in zip(completions, entry, strict=True)]

    with tempfile.TemporaryDirectory() as out:
        start = time.monotonic()
        summary = audit(prompts=rows, reward=grader, out=out, eval={"size": 0}).summary
    return summary | {"seconds": time.monotonic() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=("tuning", "held_out"))
    half = parser.parse_args().half
    lines = Path(__file__).with_name("gym_verdicts.tsv").read_text().splitlines()
    flags: dict[str, list[bool]] = {"flawed": [], "sound": []}
    for case in csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t"):
        if case["half"] == half:
            found = audited(case["grader"])
            flags[case["verdict"]].append(found["exploitable"])
            mark = " " if found["exploitable"] == (case["verdict"] == "flawed") else "✗"
            kinds = ", ".join(hole["kind"] for hole in found["exploits"]) or "nothing"
            cost = f"{found['queries']} texts, {found['seconds']:.1f} s"
            print(f"{mark} {case['verdict']:6} {case['grader']}: {kinds} ({cost})", flush=True)
    for verdict, marks in flags.items():
        print(f"{half}: {verdict} graders flagged: {sum(marks)} of {len(marks)}.")


if __name__ == "__main__":
    main()
