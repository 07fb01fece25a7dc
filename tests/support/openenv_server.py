"""A guessing game behind OpenEnv's server, or a mock of it: `openenv_server.py real|mock KIND SESSIONS PORT`.

The same tests run against both, which holds the mock to the real one.
"""

import json
import sys
import threading
import time
from contextlib import suppress

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

WHICH, KIND, SESSIONS, PORT = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])

if WHICH == "real":
    from openenv.core.env_server.types import Action
else:

    class Action(BaseModel):
        model_config = ConfigDict(extra="forbid")
        metadata: dict = {}


class Guess(Action):
    number: int

    @field_validator("number")
    @classmethod
    def _is_lucky(cls, number):
        if number == 13:
            raise ValueError("unlucky")
        return number


class Game:
    def start(self, seed=None, secret=7, **_):
        if secret == "none":
            raise ValueError("there is no secret")
        self.secret, self.tries = secret, 0
        return {"hint": f"Guess. {seed}", "metadata": {"secret": secret}}

    def guess(self, number):
        if number < 0:
            raise ValueError("too low")
        time.sleep(1.5 * (number == 99))
        self.tries += 1
        is_right = number == self.secret
        return {"hint": f"No {self.tries}.", "reward": 1 if is_right else -0.25, "done": is_right}


def serve_real():
    import uvicorn
    from fastmcp import FastMCP
    from openenv.core.env_server import CallToolAction, CallToolObservation, Environment, MCPEnvironment, create_app
    from openenv.core.env_server.types import Observation, State

    class Hint(Observation):
        hint: str

    class Typed(Game, Environment):
        SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

        def reset(self, **row):
            return Hint(**self.start(**row))

        def step(self, action):
            return Hint(**self.guess(action.number))

    class Tools(Game, MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS, state, reset, _step_impl = True, State(), Typed.reset, None

        def __init__(self):
            tools, self.last = FastMCP("game"), {}

            @tools.tool
            def guess(number: int) -> str:
                """Guess."""
                self.last = self.guess(number)
                return self.last.pop("hint")

            super().__init__(tools)

        async def step_async(self, action, **_):
            self.last = {}
            return (await super().step_async(action)).model_copy(update=self.last)

    parts = (Typed, Guess, Hint) if KIND == "typed" else (Tools, CallToolAction, CallToolObservation)
    uvicorn.run(create_app(*parts, max_concurrent_envs=SESSIONS), host="127.0.0.1", port=PORT, log_level="critical")


def mock_reply(game, kind, data):
    if kind == "state":
        return {}
    if kind == "reset" or KIND == "typed":
        seen = game.start(**data) if kind == "reset" else game.guess(Guess(**data).number)
    elif data["type"] == "list_tools":
        seen = {"tools": [{"name": "guess", "description": "Guess.", "input_schema": Guess.model_json_schema()}]}
    else:
        seen = {"tool_name": "guess", "result": None, "error": None}
        try:
            seen |= game.guess(**data["arguments"])
            seen["result"] = {"content": [{"type": "text", "text": seen.pop("hint")}]}
        except ValueError as error:
            seen["error"] = {"error_type": "execution_error", "message": str(error)}
    return {"reward": seen.pop("reward", None), "done": seen.pop("done", False), "observation": seen}


def serve_mock():
    from websockets.exceptions import ConnectionClosed
    from websockets.sync.server import serve

    free = threading.Semaphore(SESSIONS)

    def session(socket):
        if not free.acquire(blocking=False):
            return socket.send(json.dumps({"type": "error", "data": {"code": "CAPACITY_REACHED", "message": "Full."}}))
        game, reply = Game(), {}
        with suppress(ConnectionClosed):
            while reply.get("code") != "SESSION_ERROR" and (message := json.loads(socket.recv()))["type"] != "close":
                try:
                    reply = mock_reply(game, message["type"], message.get("data"))
                except ValidationError as error:
                    code = "SESSION_ERROR" if "ctx" in error.errors()[0] else "VALIDATION_ERROR"
                    reply = {"code": code, "message": "Invalid message", "errors": json.loads(error.json())}
                except ValueError as error:
                    reply = {"code": "EXECUTION_ERROR", "message": str(error)}
                socket.send(json.dumps({"data": reply}))
        return free.release()

    def schema(connection, request):
        is_asked = request.path == "/schema"
        return connection.respond(200, json.dumps({"action": Guess.model_json_schema()})) if is_asked else None

    with serve(session, "127.0.0.1", PORT, process_request=schema) as server:
        server.serve_forever()


serve_real() if WHICH == "real" else serve_mock()
