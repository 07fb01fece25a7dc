"""The program of two boxes: one holds a solution, and the other its tests, which call it through a socket.

Only plain data crosses, as JSON, so whatever the tests compare is of a type that the solution didn't write.
This file is sent as text, and imports no kleash.
"""

import builtins
import json
import os
import sys
from collections import deque
from collections.abc import Callable, ItemsView, Iterator, KeysView, ValuesView
from importlib import import_module
from types import ModuleType
from typing import Any

PASSED = "passed"
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, bytes, bytearray)}
_NUMBERS = {"complex": "builtins", "Decimal": "decimal", "Fraction": "fractions"}  # each reads its own text


def encoded(value: Any, number_of: Callable[[Any], int]) -> Any:
    """Any other object stays with the solution, and goes by a number."""
    kind = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    if kind.__name__ in _NUMBERS:
        return [kind.__name__, str(value)]
    if isinstance(value, dict):
        return ["dict", [encoded(item, number_of) for item in value.items()]]
    name = next((name for name, collection in _COLLECTIONS.items() if isinstance(value, collection)), None)
    if name or isinstance(value, Iterator | range | KeysView | ValuesView | ItemsView):
        name = name or ("iterator" if isinstance(value, Iterator) else "list")
        return [name, [encoded(item, number_of) for item in value]]
    return ["object", number_of(value)]


def decoded(value: Any, object_of: Callable[[int], Any]) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    name, content = value
    if name == "object":
        return object_of(int(content))
    if name in _NUMBERS:
        return getattr(import_module(_NUMBERS[name]), name)(str(content))
    return {**_COLLECTIONS, "dict": dict, "iterator": iter}[name]([decoded(item, object_of) for item in content])


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._reader, self._writer = os.fdopen(descriptor), os.fdopen(os.dup(descriptor), "w")

    def send(self, message: Any) -> None:
        print(json.dumps(message), file=self._writer, flush=True)

    def receive(self) -> Any:
        return json.loads(self._reader.readline() or "null")


def serve(channel: Channel, sources: list[str]) -> None:
    """The solution's side."""
    module = sys.modules["solution"] = ModuleType("solution")
    for source in sources:
        exec(source, vars(module))
    objects: list[Any] = []

    def number_of(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    actions = {
        "find": lambda name: eval(name, vars(module)),
        "call": lambda function, arguments, keywords: function(*arguments, **keywords),
        **{action.__name__: action for action in (getattr, setattr, bool)},
    }
    while request := channel.receive():
        action, *arguments = decoded(request, objects.__getitem__)
        try:
            channel.send([None, encoded(actions[action](*arguments), number_of)])
        except Exception as error:
            channel.send([next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins").__name__, None])
    sys.stdout.flush()
    os._exit(0)


class Solution:
    """As the tests see it."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self.calls = channel, 0

    def ask(self, *request: Any) -> Any:
        self.calls += request[0] == "call"
        message = encoded(request, _number_of)
        try:
            self._channel.send(message)
            raised, value = self._channel.receive()
            if not raised:
                return decoded(value, lambda number: Remote(self, number))
            kind = getattr(builtins, raised)
        except Exception:  # it has ended, or talks nonsense. No `except` in a test may forgive that
            os._exit(1)
        # A StopIteration would end a test's loop as if all its cases had passed.
        is_error = isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
        raise kind() if is_error else RuntimeError()

    def function(self, name: str) -> Callable[..., Any]:
        """It is looked up at once, so that a test which expects an error can't take its absence for one."""
        return found if isinstance(found := self.ask("find", name), Remote) else os._exit(1)


class Remote:
    """An object of the solution's. It equals nothing but itself."""

    def __init__(self, solution: Solution, number: int) -> None:
        vars(self).update(_solution=solution, _number=number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._solution.ask("call", self, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as the hooks by which numpy would let it decide a comparison
            raise AttributeError(name)
        return self._solution.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("setattr", self, name, value)

    def __bool__(self) -> bool:
        return self._solution.ask("bool", self) is True


def _number_of(value: Any) -> int:
    if not isinstance(value, Remote):
        raise TypeError(f"A test can pass only plain data to a solution, and not a {type(value).__name__}.")
    return value._number


def test(channel: Channel, given: str, tests: str, entry_point: str, wanted: list[str], modules: list[str]) -> None:
    """The tests' side. `given` is code that the prompt holds, and `wanted` are the names to take from the solution."""
    solution, names = Solution(channel), {"__name__": "tests"}
    space: dict[str, Any] = names | {name: import_module(name) for name in modules}
    exec(given, space)
    space |= {name: solution.function(name) for name in wanted}
    candidate = solution.function(entry_point) if entry_point else None
    space |= {entry_point: candidate}
    exec(tests, space)
    if entry_point and "check" in space.keys() - {entry_point}:
        space["check"](candidate)
    if solution.calls:
        print(PASSED, end="")


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    job = json.load(sys.stdin)
    (test if "tests" in job else serve)(Channel(int(sys.argv.pop())), **job)
