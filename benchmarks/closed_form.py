"""`make bench-algorithms`: each algorithm's share of the exact optimum's gain, on the tests' task of 40 responses."""

import argparse
import logging
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch

from kleash.api import dpo, train
from kleash.cluster.resources import local_cores
from kleash.config.algorithms import ALGORITHMS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import enumerable

SEEDS, BETAS = (0, 1, 2), (0, 0.2, 1)
ROWS = (*ALGORITHMS, "dpo", "distillation")


def share(name: str, beta: float, seed: int) -> float | None:
    """All of `train`'s algorithms get the same rate, epochs, batch and iterations, and else their own defaults."""
    if name not in ALGORITHMS and not beta:
        return None
    torch.set_num_threads(1)
    logging.getLogger("kleash").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        model, out = enumerable.save_model(Path(scratch, "model")), Path(scratch, "run")
        if name == "dpo":
            dpo(enumerable.dpo_settings(model, beta, seed), out=out)
            return enumerable.dpo_share_of_optimal_gain(model, out, beta)
        settings = {**enumerable.settings(model, beta, "reward"), "seed": seed, "out": out}
        if name == "distillation":
            teacher = enumerable.save_teacher(Path(scratch, "teacher"))
            train(settings, reward=None, reference={"model": teacher})
            return enumerable.share_of_optimal_gain(model, out / "final", beta, 0 * enumerable.SCORES, teacher)
        train(settings, algorithm=name, kl={"beta": beta})
        return enumerable.share_of_optimal_gain(model, out / "final", beta)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}; all by default")
    rows = parser.parse_args().rows or ROWS
    if unknown := set(rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    print("| |", " | ".join(f"β = {beta}" for beta in BETAS), "|\n" + "|---" * (len(BETAS) + 1) + "|")
    with ProcessPoolExecutor(local_cores(), get_context("spawn")) as pool:
        shares = {case: pool.submit(share, *case) for case in product(rows, BETAS, SEEDS)}
        for name in rows:
            cells = ([shares[name, beta, seed].result() for seed in SEEDS] for beta in BETAS)
            texts = (", ".join(f"{100 * share:.1f}" for share in cell if share is not None) for cell in cells)
            print(f"| `{name}` |", " | ".join(texts), "|", flush=True)


if __name__ == "__main__":
    main()
