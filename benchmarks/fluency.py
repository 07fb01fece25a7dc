"""Is a run's text still language? Compares its first and last evaluation.

python benchmarks/fluency.py runs/sentiment
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


def fluency(file: Path) -> tuple[float, float]:
    """Perplexity under the reference, and the share of word pairs that are distinct."""
    responses = pq.read_table(file).to_pydict()
    pairs = [pair for text in responses["completion"] for pair in pairwise(text.lower().split())]
    return float(np.exp(-np.concatenate(responses["ref_logprobs"]).mean())), len(set(pairs)) / len(pairs)


if __name__ == "__main__":
    for file in sorted(Path(sys.argv[1], "evaluations").glob("*.parquet")):
        perplexity, distinct = fluency(file)
        print(f"iteration {int(file.stem):4d}  perplexity {perplexity:6.1f}  distinct word pairs {distinct:.3f}")
