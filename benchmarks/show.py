"""How long `kleash show` takes, from its start to its exit, on a run of 3,000 iterations of 64 responses."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

from kleash.storage.trajectories import SAMPLED, Trajectories

ITERATIONS, RESPONSES, TOKENS, REPEATS = 3000, 64, 128, 5
QUERIES = ["", "--iteration 1500", "--worst", "--best --by format", "--prompt 7", "--match word999.word999"]


def write_run(folder: Path) -> None:
    (folder / "trajectories").mkdir()
    (folder / "summary.json").write_text("{}")
    random = np.random.default_rng(0)
    texts = [" ".join(f"word{n}" for n in random.integers(1000, size=TOKENS // 2)) for _ in range(4096)]
    offsets = np.arange(RESPONSES + 1, dtype=np.int32) * TOKENS
    for iteration in range(1, ITERATIONS + 1):
        ids = pa.ListArray.from_arrays(offsets, random.integers(50_000, size=offsets[-1], dtype=np.int32))
        logprobs = pa.ListArray.from_arrays(offsets, -random.random(offsets[-1], np.float32))
        prompts, numbers = random.integers(10_000, size=RESPONSES // 8).repeat(8), np.arange(RESPONSES)
        columns = [
            *([iteration] * RESPONSES, [iteration - 1] * RESPONSES, numbers // 8, numbers % 8, prompts),
            *(
                [texts[at % len(texts)][:200] for at in prompts],
                [texts[at] for at in random.integers(len(texts), size=RESPONSES)],
            ),
            *([True] * RESPONSES, [False] * RESPONSES, ids, ids, logprobs),
        ]
        scores = {
            name: pa.array(random.random(RESPONSES)) for name in ("kl", "reward/right", "reward/format", "reward")
        }
        responses = Trajectories(pa.table(columns, SAMPLED)).with_columns({"ref_logprobs": logprobs, **scores})
        (folder / "trajectories" / f"{iteration:06d}.parquet").write_bytes(responses.to_parquet())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run:
        write_run(Path(run))
        for query in QUERIES:
            seconds = []
            for _ in range(REPEATS):
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "kleash.cli", "show", run, *query.split()], check=True, capture_output=True
                )
                seconds.append(time.perf_counter() - start)
            print(f"kleash show RUN {query:26}{statistics.median(seconds):5.2f} s")
