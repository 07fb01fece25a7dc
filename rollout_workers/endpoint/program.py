"""The user's agent, as its child process runs it. Each episode has a fork of that process."""

import gc
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from numbers import Real
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from ...storage.bundles import Bundle
from ...usercode.calling import Waiter, call_by_name
from ...usercode.commands import Command
from ...usercode.faults import Raised
from ...usercode.functions import UserFunction, load_function
from ...usercode.seeding import seed_global_generators, seed_held_generators

_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python\d")
_ERROR_END = 2000  # characters of a command's stderr


class Outcome(NamedTuple):
    result: float | str | None
    imported: list[str]  # modules that the episode had to import


def variables_for(url: str, key: str) -> dict[str, str]:
    """The user's real key is replaced too. The Agents SDK would send each episode's trace to OpenAI."""
    unproxied = ",".join(filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1"]))
    return {
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], url),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], unproxied),
        "OPENAI_API_KEY": key,
        "OPENAI_AGENTS_DISABLE_TRACING": os.environ.get("OPENAI_AGENTS_DISABLE_TRACING", "1"),
    }


class Program:
    def __init__(self, code: UserFunction | Command, is_scored: bool, home: Bundle | None) -> None:
        """The user's files run once here, for their imports; and anew in each fork, since they may make a client.

        With a `home`, it works in that folder, wherever this node has it.
        """
        if home:
            os.chdir(home.folder())
        self._code, self._is_scored = code, is_scored
        if isinstance(code, Command):
            code.arguments()
        else:
            load_function(code, "agent")
            self.preload(())

    def preload(self, modules: Sequence[str]) -> None:
        """Libraries import much of themselves only when they are used, and each fork would do so again."""
        for name in modules:
            with suppress(Exception):
                import_module(name)
        for name in self._own_modules():
            del sys.modules[name]
        gc.freeze()  # else a fork's first collection would copy all its pages

    def run(self, arguments: dict[str, Any]) -> Outcome:
        os.environ.update(variables_for(arguments["base_url"], arguments["api_key"]))
        if isinstance(self._code, Command):
            return Outcome(self._run_command(self._code, arguments), [])
        before = set(sys.modules)
        seed_global_generators(seed := str(arguments["seed"]))
        function = load_function(self._code, "agent")
        seed_held_generators(seed, [getattr(function, "__globals__", {})])
        result = call_by_name(function, arguments, "agent", Waiter())
        before.update(self._own_modules())
        return Outcome(_checked(result), [name for name in list(sys.modules) if name not in before])

    def close(self) -> None:
        pass

    def _own_modules(self) -> list[str]:
        """The user's: those that are neither Python's nor installed, unless as editable."""
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        return [
            name
            for name, file in files.items()
            if str(file).endswith(".py") and not _INSTALLED.search(str(file)) and not name.startswith("kleash.")
        ]

    def _run_command(self, command: Command, row: Mapping[str, Any]) -> float | str | None:
        """Its output goes to files: a pipe would stay open for as long as any child that it leaves."""
        with TemporaryFile("w+", errors="replace") as output, TemporaryFile("w+", errors="replace") as errors:
            given = json.dumps(row, default=str).encode()
            status = subprocess.run(command.arguments(), input=given, stdout=output, stderr=errors).returncode
            for file in (output, errors):
                file.seek(0)
            line, error = output.read().strip().rpartition("\n")[2].strip(), errors.read().strip()[-_ERROR_END:]
        if status == -signal.SIGKILL:  # as for memory, so another try may help
            os._exit(1)
        if status:
            text = f"{Path(command.words[0]).name} ended with status {status}. {error}".strip()
            raise Raised(text, text, ())
        return self._result_in(line, row["api_key"])

    def _result_in(self, line: str, key: str) -> float | str | None:
        """Beside a scorer, the line may be the policy's own words. So a reward needs the key, which it never sees."""
        with suppress(ValueError, RecursionError):
            value = json.loads(line or "null")
            if isinstance(value, dict) and value.get("api_key") == key:
                return _checked(value.get("reward"))
            if isinstance(value, str | None) or (isinstance(value, Real) and not self._is_scored):
                return _checked(value)
        return line


def _checked(result: Any) -> float | str | None:
    if isinstance(result, str):
        return result.encode(errors="backslashreplace").decode()
    with suppress(TypeError, ValueError, OverflowError):
        return None if result is None else float(result)
    text = f"It must return a number as its reward, text as its answer, or None; and returned {ascii(result)[:80]}."
    raise Raised(text, text, ())
