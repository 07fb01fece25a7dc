"""A Ray of our own that stays on loopback, contacts nothing, and ends when the driver does.

It lives under a keeper process in a session of its own. So Ctrl-C and SIGTERM reach only the driver, which
still needs Ray to save a checkpoint; and when the driver ends, however it ends, the keeper's input closes.
"""

import os
import secrets
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ..config.errors import RunError

NO_OUTSIDE_CONTACT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # a report is sent once even when statistics are off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory
}
# On Linux too, this stops Ray from finding its address by way of a public DNS server and listening there.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_TUNING = {
    "RAY_free_objects_period_milliseconds": "0",  # old weights leave the object store at once
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
LOGICAL_CPUS = 256  # reservations are only bookkeeping here; this leaves room to scale up
_START_SECONDS = 120
_STOP_SECONDS = 30


@dataclass(frozen=True)
class PrivateRay:
    address: str
    token: str


def quiet_home(folder: Path) -> Path:
    """A HOME for Ray's processes. Without this file in it, the head probes the clouds' metadata addresses."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return folder


@contextmanager
def private_ray() -> Iterator[PrivateRay]:
    # Ray keeps sockets in this folder, and a socket's path has room for only about 100 bytes.
    folder = Path(tempfile.mkdtemp(prefix="kleash-", dir=None if len(tempfile.gettempdir()) < 24 else "/tmp"))
    token = secrets.token_hex(32)
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("RAY_ADDRESS", "RAY_AUTH"))
    }
    environment |= NO_OUTSIDE_CONTACT | LOOPBACK_ONLY | _TUNING
    environment |= {
        "HOME": str(quiet_home(folder / "home")),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
    }
    environment.setdefault("PYTHONUSERBASE", site.getuserbase())  # else it would follow HOME
    with (folder / "keeper.log").open("wb") as errors:
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            start_new_session=True,
        )
    assert keeper.stdin and keeper.stdout
    try:
        answered = select.select([keeper.stdout], [], [], _START_SECONDS)[0]
        if not (address := keeper.stdout.readline().decode().strip() if answered else ""):
            last_words = (folder / "keeper.log").read_text().strip().rpartition("\n")[2]
            cause = last_words if answered else f"no answer in {_START_SECONDS} s"
            raise RunError(f"Ray did not start: {cause}. rollout.workers=0 runs without it.")
        yield PrivateRay(address, token)
    finally:
        # A line, not just the end of the input: a forked child of ours may hold the pipe open.
        with suppress(subprocess.TimeoutExpired):
            keeper.communicate(b"\n", _STOP_SECONDS)
        if keeper.returncode is None:
            os.killpg(keeper.pid, signal.SIGKILL)
            keeper.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _keep(folder: str) -> None:
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import ray

    context = ray.init(
        address="local", num_cpus=LOGICAL_CPUS, include_dashboard=False, log_to_driver=False, _temp_dir=folder
    )
    try:
        print(context["gcs_address"], file=answer, flush=True)  # pyright: ignore[reportIndexIssue]
        sys.stdin.readline()
    finally:
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _keep(sys.argv[1])
