"""Solutions per second of `reward: code` on HumanEval's own, beside a plain subprocess with solution and tests.

Each has one job at a time on each core. It needs the package human-eval.
"""

import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial

from human_eval.data import read_problems

from kleash.config.sections import Sandbox
from kleash.rewards.code import CodeScorer
from kleash.rewards.protocol import ScoringBatch
from kleash.usercode.sandbox import checked_box, side_by_side

ROWS = list(read_problems().values())


def plain() -> Sequence[float | None]:
    def passes(program: str) -> float:
        return float(subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=10).returncode == 0)

    return side_by_side(
        passes, ["{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**r) for r in ROWS]
    )


def scored(sandbox: Sandbox) -> Sequence[float | None]:
    prompts, solutions = ([row[column] for row in ROWS] for column in ("prompt", "canonical_solution"))
    batch = ScoringBatch(prompts, solutions, [[]] * len(ROWS), ROWS, range(len(ROWS)))
    return CodeScorer(checked_box(sandbox), 10).score(batch).values


if __name__ == "__main__":
    ways = {"a plain subprocess": plain, "reward: code": partial(scored, "bubblewrap")}
    for name, run in (ways | {"reward: code, sandbox=none": partial(scored, "none")}).items():
        start = time.perf_counter()
        passed = list(run()).count(1)
        print(f"{name:28}{len(ROWS) / (time.perf_counter() - start):6.1f} solutions/s, {passed} of {len(ROWS)} pass")
