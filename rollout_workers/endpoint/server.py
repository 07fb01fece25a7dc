"""The endpoint: it listens on loopback, and a key is good for one episode."""

import asyncio
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from .chat_api import MODEL, ApiError, ChatRequest
from .dialogue import Dialogue

_BAD_KEY = (
    "That is not the key of an episode that is being played. Each has its own, in OPENAI_API_KEY and in the argument "
    "api_key. Make the client in the agent's own files, not in an installed package."
)
_NO_ROUTE = (
    "This endpoint has only POST /v1/chat/completions and GET /v1/models. For the OpenAI Agents SDK, call "
    'set_default_openai_api("chat_completions"). To reach another server, give its client a base_url and a key.'
)


class Endpoint:
    def __init__(self) -> None:
        self._dialogues: dict[str, Dialogue] = {}
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"
        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"]), Route("/v1/models", self._models)]
        app = Starlette(routes=routes, exception_handlers={ApiError: _refusal, 404: _no_route, 405: _no_route})
        # An idle connection stays open: closing it could race with a client's next request.
        options: dict[str, Any] = {"lifespan": "off", "ws": "none", "timeout_keep_alive": 2**20}
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, **options))

    async def __aenter__(self) -> Self:
        self._serving = asyncio.create_task(self._server.serve([self._socket]))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.should_exit = self._server.force_exit = True
        await self._serving
        self._socket.close()

    @contextmanager
    def key_for(self, dialogue: Dialogue) -> Iterator[str]:
        self._dialogues[key := f"kleash-{secrets.token_urlsafe(24)}"] = dialogue
        try:
            yield key
        finally:
            del self._dialogues[key]

    async def _complete(self, request: Request) -> Response:
        self._dialogue(request)
        with suppress(ClientDisconnect):
            asked = ChatRequest.read(await request.body())
            is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from OpenAI's SDKs
            reply = await self._dialogue(request).reply(asked, is_retry)
            if not asked.stream:
                return JSONResponse(reply.body())
            events = reply.events(bool(asked.stream_options.get("include_usage")))
            return Response("".join(events), media_type="text/event-stream")
        return Response(status_code=400)

    async def _models(self, request: Request) -> Response:
        self._dialogue(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "kleash"}
        return JSONResponse({"object": "list", "data": [model]})

    def _dialogue(self, request: Request) -> Dialogue:
        key = request.headers.get("authorization", "").partition(" ")[2]
        if key not in self._dialogues:
            raise ApiError(_BAD_KEY, "invalid_api_key", status=401)
        return self._dialogues[key]


def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, ApiError)
    return JSONResponse(error.body(), error.status)


def _no_route(request: Request, _: Exception) -> Response:
    return _refusal(request, ApiError(_NO_ROUTE, "unknown_url", status=404))
