"""A vLLM server's process, and the socket that it answers on. Both lie in a folder that only this user can enter."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import httpx2

from ...config.errors import RunError, first_line, printable
from . import keeper

WAIT_SECONDS = 1800  # for a start, which may compile; and for an answer, which may queue behind a whole shard
_LONGEST_TEMP = 48  # vLLM keeps sockets with long names there, and a socket's path has room for about 100 bytes


class ServerLostError(RunError):
    """It died or froze. Another may do the same work."""


class Server:
    def __init__(self) -> None:
        parent = None if len(tempfile.gettempdir()) < _LONGEST_TEMP else "/tmp"
        self.folder = Path(tempfile.mkdtemp(prefix="kleash-vllm-", dir=parent))
        self._socket, self._log = self.folder / "socket", self.folder / "log"
        self._process: subprocess.Popen[bytes] | None = None
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", keeper.__file__, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._keeper.wait()

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """In a session of its own: a Ctrl-C meant for the driver must not reach it, and its children end with it."""
        self._socket.unlink(missing_ok=True)
        with self._log.open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [*command, "--uds", self._socket],
                    env={**environment, **dict.fromkeys(["TMPDIR", "VLLM_RPC_BASE_PATH"], str(self.folder))},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise RunError(f"rollout.vllm.command: {command[0]} can't be run: {error.strerror}.") from None
        self._tell_the_keeper(self._process.pid)
        deadline = time.monotonic() + WAIT_SECONDS
        while (status := self._process.poll()) is None and time.monotonic() < deadline:
            with suppress(ServerLostError):
                return self.ask("GET /health", seconds=1)
            time.sleep(0.1)
        if status is None:
            raise RunError(f"vLLM did not start in {WAIT_SECONDS} s.{self.last_words()}")
        error = ServerLostError if status < 0 else RunError  # a signal may be chance; an error would come again
        raise error(f"vLLM ended while starting (status {status}).{self.last_words()}")

    def ask(self, route: str, body: Any = None, seconds: float | None = None) -> Any:
        """Any thread may. Each request has its own connection, and no `Client`, which would log every one."""
        method, path = route.split()
        timeout = httpx2.Timeout(seconds or WAIT_SECONDS).as_dict()
        request = httpx2.Request(method, f"http://vllm{path}", json=body, extensions={"timeout": timeout})
        try:
            with closing(httpx2.HTTPTransport(uds=str(self._socket), verify=False)) as transport:
                response = transport.handle_request(request)
                response.read()
        except httpx2.TransportError as error:
            raise ServerLostError(f"vLLM gave no answer to {path} ({first_line(error)}).") from None
        if response.is_error:
            error = ServerLostError if response.is_server_error else RunError
            cure = " Raise rollout.kv_cache_tokens." * ("context length" in response.text)
            raise error(f"vLLM answered {path} with {response.status_code}: {printable(response.text[:500])}.{cure}")
        return response.json() if response.content else None

    def last_words(self) -> str:
        """The errors in its log, or else the end of that. The cause comes first, long before the last traceback."""
        lines = printable(self._log.read_text(errors="replace")).splitlines()
        found = (re.search(r"\w*([Ee]rror|Exception): .*", line) for line in lines if "WARNING" not in line)
        errors = dict.fromkeys(error[0] for error in found if error)
        return "".join(f"\n  {line[:500]}" for line in list(errors)[:5] or lines[-5:])

    def stop(self) -> None:
        if process := self._process:
            keeper.end_group(process.pid, process.poll)
            process.wait()
            self._process = None
            self._tell_the_keeper(0)

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)
        self._keeper.communicate()

    def _tell_the_keeper(self, group: int) -> None:
        assert self._keeper.stdin
        with suppress(BrokenPipeError):
            self._keeper.stdin.write(b"%d\n" % group)
