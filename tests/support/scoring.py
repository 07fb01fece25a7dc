"""Score a few texts with one scorer; and a server on loopback for scorers that ask one."""

import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from pydantic import TypeAdapter

from kleash.data.rows import Rows
from kleash.models.compute import Compute
from kleash.rewards.kinds import AnyScorer
from kleash.rewards.protocol import ScoringBatch
from kleash.rewards.spec import RunContext, ScorerRole


def score(prompts, completions, columns=None, policy=None, prompt_ids=(), completion_ids=None, stops=(), **settings):
    columns = columns or [{}] * len(prompts)
    policy = policy or SimpleNamespace(tokenizer=lambda: SimpleNamespace(chat_template=None))
    sandbox = settings.pop("sandbox", "bubblewrap")
    run = RunContext(policy, [Rows("p", columns)], 8, in_process=True, stop_strings=stops, sandbox=sandbox)
    spec = TypeAdapter(AnyScorer).validate_python(settings).describe(ScorerRole("mine", "reward"), run)
    completion_ids, indices = completion_ids or [[7]] * len(prompts), range(4, 4 + len(prompts))
    batch = ScoringBatch(
        prompts, completions, completion_ids, columns, indices, 3, 10, prompt_ids or [[7]] * len(prompts)
    )
    with closing(spec.build(Compute())) as scorer:
        return scorer.score(batch)


@contextmanager
def serving(answer):
    """`answer(body)` gives a status, a reply (JSON, bytes or an iterator of bytes) and any headers.

    Yields the address, and the requests so far.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({"path": self.path, "token": self.headers["Authorization"], "body": body})
            status, reply, *headers = answer(body)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Location": "/elsewhere", **dict(*headers)}.items():
                    self.send_header(name, value)
                self.end_headers()
                for part in reply if isinstance(reply, Iterator) else [reply]:
                    self.wfile.write(part if isinstance(part, bytes) else json.dumps(part).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
