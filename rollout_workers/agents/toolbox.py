"""The user's tools and environment, as one child process uses them. Each public method answers one request."""

import fcntl
import inspect
import os
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...config.errors import InputError
from ...config.sections import Sandbox
from ...data.shorten import CHARACTERS_PER_TOKEN
from ...usercode.calling import Waiter, arguments_for, parameters_of
from ...usercode.functions import Modules, UserFunction, load_function
from ...usercode.interpreter import python
from ...usercode.sandbox import VARIABLE, checked_box
from ...usercode.seeding import seed_global_generators, seed_held_generators
from ...usercode.snapshots import snapshot
from .values import Arguments, as_text, converter, is_text_parts


@dataclass(frozen=True)
class Code:
    tools: tuple[UserFunction, ...]
    factory: UserFunction | None
    is_dialogue: bool
    observation_tokens: int
    sandbox: Sandbox = "bubblewrap"
    schemas: tuple[dict[str, Any], ...] = ()  # once it has been described; the functions' come first


class Description(NamedTuple):
    functions: list[dict[str, Any]]  # the tools' JSON schemas
    methods: list[dict[str, Any]]  # and those of the environment's
    has_reward: bool
    left_open: int  # files and connections, by loading the code


class StepResult(NamedTuple):
    observation: str
    reward: float
    done: bool


class Toolbox:
    def __init__(self, code: Code) -> None:
        modules: Modules = {}
        os.environ[VARIABLE] = code.sandbox  # for run_code
        self._code, already_open = code, _shared_descriptors()
        self._tools = [load_function(tool, "tool", modules) for tool in code.tools]
        if python in self._tools:
            checked_box(code.sandbox)
        self._factory: Any = code.factory and load_function(code.factory, "environment", modules)
        self._left_open = len(_shared_descriptors() - already_open)
        self._environment: Any = None
        self._result = Waiter().result
        self._schemas = {schema["function"]["name"]: schema for schema in code.schemas}
        # Before any fork, so that no call pays for them. A function as factory hides its class until it is called.
        methods = _tool_methods(self._factory).values() if inspect.isclass(self._factory) else ()
        self._converters = {
            schema["function"]["name"]: converter(tool, schema)
            for tool, schema in zip([*self._tools, *methods], code.schemas, strict=False)
        }

    def describe(self) -> Description:
        functions = list(map(_schema, self._tools))
        if not self._factory:
            return Description(functions, [], False, self._left_open)
        if not inspect.isclass(kind := self._factory):
            self._environment = self._factory()
            kind = type(self._environment)
        for needed in ("reset", "step") if self._code.is_dialogue else ("reset",):
            if not callable(getattr(kind, needed, None)):
                hint = " If its methods are tools, set environment.mode=tools." * (needed == "step")
                raise InputError(f"The environment {kind.__name__} has no {needed} method.{hint}")
        methods = {} if self._code.is_dialogue else _tool_methods(kind)
        step = methods.get("step")
        if step and len(parameters_of(step)) > 1 and "Args:" not in (inspect.getdoc(step) or ""):
            raise InputError(
                f"{kind.__name__}.step would be a tool, and its docstring has no Args section. If it answers the "
                "policy's turns, set environment.mode=dialogue."
            )
        has_reward = self._code.is_dialogue or hasattr(kind, "get_reward")
        return Description(functions, list(map(_schema, methods.values())), has_reward, self._left_open)

    def call_function(self, number: int, arguments: Arguments, seed: str) -> str:
        seed_global_generators(seed)
        seed_held_generators(seed, [getattr(self._tools[number], "__globals__", {})])
        return self._call(self._tools[number], self._tools[number].__name__, arguments)

    def reset(self, row: Mapping[str, Any], seed: int) -> str:
        seed_global_generators(seed)
        self._environment, offered = self._factory(), {"seed": seed, **row}
        module = getattr(self._environment.reset, "__globals__", {})
        seed_held_generators(seed, [module, vars(type(self._environment)), getattr(self._environment, "__dict__", {})])
        arguments = arguments_for(self._environment.reset, offered, "environment's reset")
        opening = self._result(self._environment.reset(**arguments))
        if not isinstance(opening, str | None) and not is_text_parts(opening):
            raise InputError(f"The environment's reset must return text or None, and returned {repr(opening)[:80]}.")
        return "" if opening is None else as_text(opening)

    def call_method(self, name: str, arguments: Arguments) -> str:
        return self._call(getattr(self._environment, name), name, arguments)

    def step(self, text: str) -> StepResult:
        result = self._result(self._environment.step(text))
        if not isinstance(result, tuple | list) or len(result) != len(StepResult._fields):
            raise InputError(
                f"The environment's step must return (observation, reward, done), and returned {repr(result)[:80]}."
            )
        observation, reward, done = result
        if isinstance(done, float | str):
            raise InputError(
                f"The environment's step must return (observation, reward, done), and its done is {done!r}."
            )
        return StepResult(
            "" if observation is None else self._text(observation), _number(reward, "step") or 0.0, bool(done)
        )

    def get_reward(self) -> float | None:
        get_reward = getattr(self._environment, "get_reward", None)
        return _number(self._result(get_reward()), "get_reward") if get_reward else None

    def snapshot(self) -> bytes:
        return snapshot(self._environment)

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if _closes(type(environment)):
            self._result(environment.close())

    def _call(self, tool: Callable[..., Any], name: str, arguments: Arguments) -> str:
        converted = self._converters.get(name) or converter(tool, self._schemas[name])
        return self._text(self._result(tool(**converted(arguments))))

    def _text(self, result: Any) -> str:
        """No more of it leaves this process than could ever be shown."""
        return as_text(result)[: CHARACTERS_PER_TOKEN * (self._code.observation_tokens + 1)]


def _tool_methods(kind: type) -> dict[str, Callable[..., Any]]:
    """As in TRL, the public ones, in the order of their names."""
    reserved = ("reset", "get_reward", *["close"] * _closes(kind))
    members = inspect.getmembers(kind, inspect.isfunction)
    return {name: method for name, method in members if not name.startswith("_") and name not in reserved}


def _closes(kind: Any) -> bool:
    """A `close` that needs an argument is a tool, such as one for doors."""
    if not callable(close := getattr(kind, "close", None)):
        return False
    others = list(parameters_of(close).values())[1:]
    return not any(other.default is other.empty and other.kind is other.POSITIONAL_OR_KEYWORD for other in others)


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    # Imported only here, since it would slow down every fork of the tools' process.
    with _without_torch():
        from transformers.utils.chat_template_utils import get_json_schema

    name = getattr(tool, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"The tool {tool!r} has no name for the policy to call it by. Write it with def.")
    try:
        return get_json_schema(tool)
    except Exception as error:
        is_method = "self" in parameters_of(tool)
        hint = " A method that is no tool needs a name that starts with an underscore." if is_method else ""
        raise InputError(
            f"The tool {name} needs type hints, and a docstring with an Args section that describes each argument: "
            f"{str(error).rstrip('.!')}.{hint}"
        ) from None


@contextmanager
def _without_torch() -> Iterator[None]:
    """If transformers finds torch, it spends seconds importing it, only to see whether a type hint is a tensor."""
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]
    try:
        yield
    finally:
        del sys.modules["torch"]


def _shared_descriptors() -> set[int]:
    """Sockets, and files that are open for reading. Forks share each one's position."""
    found = set()
    for descriptor in (int(path.name) for path in Path("/dev/fd").iterdir()):
        with suppress(OSError):
            mode, access = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if stat.S_ISSOCK(mode) or (stat.S_ISREG(mode) and access != os.O_WRONLY):
                found.add(descriptor)
    return found


def _number(reward: Any, method: str) -> float | None:
    try:
        if isinstance(reward, str | bytes):
            raise TypeError
        return None if reward is None else float(reward)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"The environment's {method} must give a number as reward, not {repr(reward)[:80]}.") from None
