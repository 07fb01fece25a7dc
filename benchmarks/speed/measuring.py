"""Run one trainer on one job, and watch its time and memory from outside."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
from job import Job

ROOT = Path(__file__).parents[2]


class TrainerFailed(SystemExit):
    """Unless it is caught, it ends the benchmark with the last lines of the trainer's log."""


@dataclass(frozen=True)
class Measurement:
    iterations: list[dict[str, Any]]  # each has `at`, the seconds since the process began
    peak_gib: float

    def per_iteration(self, phase: str = "") -> float:
        """The mean of the iterations after the first, which warms up. With no phase, all that happens in them."""
        first, *rest = self.iterations
        return (sum(line[phase] for line in rest) if phase else rest[-1]["at"] - first["at"]) / len(rest)

    def laps(self) -> list[float]:
        """The seconds of each iteration after the first."""
        return [after["at"] - before["at"] for before, after in pairwise(self.iterations)]


def measure(
    python: Path,
    script: str,
    job: Job,
    folder: Path,
    environment: Mapping[str, str] = {},
    gauge: Callable[[], int] | None = None,
) -> Measurement:
    """`gauge` gives the bytes in use on a GPU. Without one, the memory is that of the trainer's processes."""
    (lines := folder / "iterations.jsonl").unlink(missing_ok=True)
    command = [python, Path(__file__).with_name(script), job.save(folder / "job.json"), lines]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    with (folder / "log").open("w") as log:
        start, peak = time.time(), 0
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **quiet, **environment})
        while process.poll() is None:
            before = time.perf_counter()
            peak = max(peak, gauge() if gauge else family_memory(process.pid))
            cost, done = time.perf_counter() - before, lines.read_text().count("\n") if lines.exists() else 0
            # Reading page tables is work, so it gets a hundredth of the time during the iterations that count.
            is_timed = not gauge and 0 < done < job.iterations
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(100 * cost if is_timed else 0, 0.5))
    if process.returncode:
        raise TrainerFailed(f"{script} failed:\n{(folder / 'log').read_text()[-4000:]}")
    iterations = [json.loads(line) for line in lines.read_text().splitlines()]
    return Measurement([{**line, "at": line["at"] - start} for line in iterations], peak / 2**30)


def family_memory(pid: int) -> int:
    """PSS counts a page that several processes share once."""
    total = 0
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total


def matmul_rate() -> float:
    """The most FLOP/s that either of torch's CPU libraries reaches on large fp32 products, on all cores."""
    left, right, best = torch.randn(2048, 2048), torch.randn(2048, 2048), 0.0
    products = [lambda: left @ right]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], ""))
    for product in products * 6:
        start = time.perf_counter()
        product()
        best = max(best, 2 * 2048**3 / (time.perf_counter() - start))
    return best


def peer_python(name: str, *requirements: str | Path) -> Path:
    """An environment of the peer's own, from PyPI, with the same torch as kleash."""
    folder, wanted = ROOT / ".venv-peers" / name, " ".join(map(str, requirements))
    if not (done := folder / ".installed").exists() or wanted not in done.read_text():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for arguments in (["--constraint", ROOT / "constraints.txt", "torch"], requirements):
            subprocess.run([folder / "bin" / "pip", "install", "--quiet", *arguments], check=True)
        done.write_text(wanted)
    return folder / "bin" / "python"
