"""Real Ray nodes that a test starts with `ray start`, and ends by process id."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kleash.api import load_run
from kleash.cluster.private_ray import LOOPBACK_ONLY, NO_OUTSIDE_CONTACT, quiet_home
from support.runs import wait_until

BIN = Path(sys.executable).parent


def descendants(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).children(recursive=True)
    return []


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(processes, seconds=30):
    assert processes
    wait_until(lambda: not any(map(is_running, processes)), "the run's processes to end", seconds)


def reaches(driver, out, iteration, log=None):
    """Wait for a run whose output goes to `log`; by default, the file of that name beside its folder."""

    def has_reached():
        assert driver.poll() is None, (log or out.with_name("log")).read_text()
        return (out / "summary.json").exists() and load_run(out).summary["iterations"] >= iteration

    wait_until(has_reached, f"iteration {iteration}")


def kill_tree(process):
    for victim in [*descendants(process.pid), process]:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    process.wait()


@contextmanager
def started(command, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            kill_tree(process)


@contextmanager
def short_folder():
    """Ray's sockets don't fit in pytest's long paths."""
    folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def loopback_head(cpus, **node_environment):
    """`ray start --head` as on a laptop. Yields the environment in which kleash finds it."""
    with short_folder() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        (folder / "token").write_text(secrets.token_hex(32))
        shared = {"RAY_TMPDIR": str(folder), "RAY_AUTH_TOKEN_PATH": str(folder / "token")}
        private = {**NO_OUTSIDE_CONTACT, **LOOPBACK_ONLY, "HOME": str(quiet_home(folder / "home")), **node_environment}
        command = [
            BIN / "ray",
            "start",
            "--head",
            "--block",
            f"--port={port}",
            f"--num-cpus={cpus}",
            "--include-dashboard=false",
        ]
        with started(command, folder / "head.log", env={**os.environ, **shared, **private}) as head:
            wait_until(lambda: (folder / "ray" / "ray_current_cluster").exists() or head.poll() is not None, "the head")
            assert head.poll() is None, (folder / "head.log").read_text()
            yield {**os.environ, **shared}
