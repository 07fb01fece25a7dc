"""Servers of tools and environments, on loopback."""

import socket
import subprocess
from contextlib import contextmanager
from itertools import count

from support import agents
from support.runs import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command, port, **options):
    def is_up():
        assert process.poll() is None
        with socket.socket() as client:
            return not client.connect_ex(("127.0.0.1", port))

    with subprocess.Popen([*map(str, command), str(port)], **options) as process:
        try:
            wait_until(is_up, "the server to listen")
            yield process
        finally:
            process.kill()


def scripted(patch, turn_of):
    """`play` then has each episode write `turn_of(sample, turn)`, in whatever batches the turns come."""

    class Script(agents.Script):
        def __init__(self, tokenizer, turns):
            super().__init__(tokenizer, turns)
            self._counts = {}

        def generate(self, requests):
            completions = []
            for request in requests:
                sample = request.seed.sample
                self._turns = iter([turn_of(sample, next(self._counts.setdefault(sample, count())))])
                completions += super().generate([request])
            return completions

    patch.setattr(agents, "Script", Script)
