"""Small runs, and ways to look at what they leave."""

import hashlib
import io
import json
import logging
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

from kleash.cli import main as command_line
from kleash.config.loading import layered, load_settings
from kleash.data.prompts import Purpose, Shard
from kleash.storage.background import BackgroundWriter
from kleash.trainer.online.plan import make_plan
from kleash.trainer.online.settings import TrainSettings

KLEASH = [sys.executable, "-m", "kleash.cli"]
REWARD = """
from letters import share_of

def likes_a(completions, **_):
    return [share_of("a", text) for text in completions]
"""


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_task(model, folder):
    (folder / "reward.py").write_text(REWARD)
    (folder / "letters.py").write_text("def share_of(letter, text):\n    return text.count(letter) / 4\n")
    prompts = [{"prompt": f"{'bcd'[: 1 + n % 3]}{n}:", "answer": "abc"[n % 3]} for n in range(60)]
    return {
        "model": str(model),
        "prompts": str(write_rows(folder / "prompts.jsonl", prompts)),
        "reward": {"function": f"{folder / 'reward.py'}:likes_a", "timeout": None},
        "iterations": 3,
        "device": "cpu",
        "rollout": {"workers": 0, "batch_size": 16, "max_new_tokens": 5, "shard_size": 4, "threads": 1},
        "learner": {"threads": 1},
        "ppo": {"epochs": 2, "lr": 3e-3},
        "eval": {"size": 8, "every": 2},
        "checkpoint": {"every": 2},
    }


def changed(task, changes):
    return layered(TrainSettings, task, changes)


def write_settings(path, task, changes=None):
    path.write_text(yaml.safe_dump(changed(task, changes or {})))
    return path


def plan_of(task, changes=None):
    settings = load_settings(TrainSettings, task, changes or {})
    return make_plan(settings, settings.load_prompts(), {})


def shard_of(plan, size=8, iteration=1, samples=1):
    return Shard(Purpose.TRAIN, iteration, iteration - 1, plan.prompts.batch(0, iteration, size, samples))


def weights_hash(run):
    return hashlib.sha256((Path(getattr(run, "path", run)) / "final" / "model.safetensors").read_bytes()).hexdigest()


def trajectories(run, kind="trajectories"):
    return pa.concat_tables(pq.read_table(file) for file in sorted((run.path / kind).glob("*.parquet")))


def curves(folder):
    """Each tag's (step, value) points, by TensorBoard's own reader, duplicates and all."""
    points = defaultdict(list)
    for file in sorted((folder / "tensorboard").iterdir()):
        for event in EventFileLoader(str(file)).Load():
            for value in event.summary.value:
                points[value.tag].append((event.step, (value.tensor.float_val or value.tensor.string_val)[0]))
    return points


def assert_each_iteration_once(run, iterations):
    expected = list(range(1, iterations + 1))
    assert [line["iteration"] for line in run.metrics] == expected
    points = curves(run.path)
    assert [step for step, _ in points["rollout/reward"]] == expected
    assert all(len({step for step, _ in curve}) == len(curve) for curve in points.values())
    responses = trajectories(run).select(["iteration", "row", "sample"]).to_pylist()
    assert len({tuple(response.values()) for response in responses}) == len(responses)
    assert sorted({response["iteration"] for response in responses}) == expected


def kleash(*arguments, timeout=300, **options):
    return subprocess.run([*KLEASH, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)


def kleash_here(*arguments, cwd=".", encoding="utf-8"):
    """Like `kleash`, but in this process, which saves its imports."""
    logger, err, status = logging.getLogger("kleash"), io.StringIO(), 0
    out = io.TextIOWrapper(written := io.BytesIO(), encoding, write_through=True)
    with (
        mock.patch("sys.argv", ["kleash", *map(str, arguments)]),
        mock.patch.multiple(command_line, tune_this_process=mock.DEFAULT, fill_in=mock.DEFAULT),
        mock.patch.object(logger, "propagate"),
        chdir(cwd),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        level = logger.level
        try:
            command_line.main()
        except SystemExit as exit:
            status = exit.code
        finally:
            logger.setLevel(level)
    return subprocess.CompletedProcess(arguments, status, written.getvalue().decode(encoding), err.getvalue())


def names_in(folder):
    """Hidden ones too, such as that of a checkpoint that is being written or removed."""
    return sorted(path.name for path in folder.iterdir())


def lag_the_disk(patch):
    """A write in the background begins only when the run waits for it: as late as can be, and the same each time."""
    start, wait, gates = BackgroundWriter.start, BackgroundWriter.wait, []

    def late_start(writer, write, chunks, buffer):
        gate = threading.Event()
        start(writer, lambda arriving: (gate.wait(), write(arriving)), list(chunks), buffer)
        gates.append(gate)

    patch.setattr(BackgroundWriter, "start", late_start)
    patch.setattr(BackgroundWriter, "wait", lambda writer: ([gate.set() for gate in gates], wait(writer)))


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result
