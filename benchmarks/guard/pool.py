"""One job on each core, with kleash's own messages off."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import torch

from kleash.cluster.resources import local_cores


def _quietly_on_one_thread() -> None:
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)


def in_parallel(job: Callable[[Any], Any], inputs: Iterable[Any]) -> list[Any]:
    with ProcessPoolExecutor(local_cores(), get_context("spawn"), _quietly_on_one_thread) as pool:
        return list(pool.map(job, inputs))
