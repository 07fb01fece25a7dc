"""Find, carry and load a user's function: a scorer, a loss, an advantage, a tool or an environment's factory."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from ..config.errors import InputError, KleashError, first_line
from ..storage.bundles import Bundle

Modules = dict[tuple[str, str], ModuleType]


@dataclass(frozen=True)
class FileFunction:
    """`file.py:name`, bundled with the neighbours that it imports."""

    bundle: Bundle
    file: str
    name: str

    @property
    def fingerprint(self) -> str:
        return f"sha256:{self.bundle.digest}"

    def load(self, modules: Modules | None = None) -> Callable[..., Any]:
        """Functions of one file that are loaded with the same `modules` share its globals, and it runs once."""
        modules, key = {} if modules is None else modules, (self.bundle.digest, self.file)
        module = modules[key] = modules.get(key) or self._run_file()
        if not callable(function := getattr(module, self.name, None)):
            items = vars(module).items()
            defined = [name for name, item in items if inspect.isfunction(item) or _is_class_of(item, module)]
            found = ", ".join(defined) or "none"
            raise InputError(f"{self.bundle.root / self.file} has no function {self.name} (found: {found}).")
        return function

    def _run_file(self) -> ModuleType:
        path = self.bundle.folder() / self.file
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        # A name of its own, so that it neither hides a module nor is mistaken for one that is loaded.
        spec = importlib.util.spec_from_file_location(f"kleash_user_{self.bundle.digest[:12]}", path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module


def _is_class_of(item: Any, module: ModuleType) -> bool:
    return inspect.isclass(item) and item.__module__ == module.__name__


@dataclass(frozen=True)
class PythonFunction:
    """A callable passed to `kleash.api`. It is pickled only if it has to leave this process."""

    function: Callable[..., Any] | bytes

    @property
    def fingerprint(self) -> str | None:
        try:
            return f"sha256:{hashlib.sha256(inspect.getsource(self.load()).encode()).hexdigest()}"
        except (OSError, TypeError):
            return None

    def load(self, modules: Modules | None = None) -> Callable[..., Any]:
        return cloudpickle.loads(self.function) if isinstance(self.function, bytes) else self.function

    def pickled(self, other_way: str = ", or run with rollout.workers=0") -> "PythonFunction":
        """The user's own modules go by value, since other nodes can't import them."""
        if isinstance(self.function, bytes):
            return self
        registered = cloudpickle.list_registry_pickle_by_value()
        by_value = [module for module in _users_modules(self.function) if module.__name__ not in registered]
        for module in by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            return PythonFunction(cloudpickle.dumps(self.function))
        except Exception as error:
            raise InputError(
                f"The function {self.function!r} can't be sent to another process: {first_line(error)}. "
                f"Create such objects inside the function{other_way}."
            ) from None
        finally:
            for module in by_value:
                cloudpickle.unregister_pickle_by_value(module)


UserFunction = FileFunction | PythonFunction


def bundles_of(*functions: UserFunction | None) -> list[Bundle]:
    return [function.bundle for function in functions if isinstance(function, FileFunction)]


def load_function(code: UserFunction, title: str, modules: Modules | None = None) -> Callable[..., Any]:
    """`title` names it in messages, as in "scorer length"."""
    try:
        return code.load(modules)
    except KleashError:
        raise
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"Can't load the {title}: {place.filename}, line {place.lineno}: {type(error).__name__}: {error}"
        ) from None


def find_function(target: str | Callable[..., Any], files: Sequence[str] = (), role: str = "scorer") -> UserFunction:
    """`files` are further files or patterns, relative to the function's file, that it opens."""
    if callable(target):
        return PythonFunction(target)
    file, _, name = target.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise InputError(f"The {role}'s file {path} does not exist.")
    return FileFunction(bundle_around(path, files, role), path.name, name)


def find_portable(target: str | Callable[..., Any], files: Sequence[str], role: str) -> UserFunction:
    """For one that always runs in another process."""
    code = find_function(target, files, role)
    return code.pickled(other_way="") if isinstance(code, PythonFunction) else code


def bundle_around(path: Path, files: Sequence[str], role: str) -> Bundle:
    needed = _with_neighbours(path) if path.suffix == ".py" else {path}
    for pattern in files:
        is_inside = not Path(pattern).is_absolute() and ".." not in Path(pattern).parts
        matches = [match for match in path.parent.glob(pattern) if match.is_file()] if is_inside else []
        if not matches:
            raise InputError(f"The {role}'s files pattern {pattern} matches no file inside {path.parent}.")
        needed.update(matches)
    return Bundle.of(path.parent, needed)


def _with_neighbours(file: Path) -> set[Path]:
    found, waiting = {file}, [file]
    while waiting:
        for name in _imported_names(waiting.pop(), must_parse=len(found) == 1):
            neighbours = {*file.parent.glob(f"{name}.py"), *(file.parent / name).rglob("*.py")}
            waiting += neighbours - found
            found |= neighbours
    return found


def _imported_names(file: Path, must_parse: bool) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes(), str(file))
    except SyntaxError as error:
        if must_parse:
            raise InputError(f"{file}, line {error.lineno}: {error.msg}.") from None
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _users_modules(function: Any) -> list[Any]:
    """The loaded modules that lie beside or below the function's file, unless that file is installed."""
    function = getattr(function, "func", function)  # functools.partial
    file = getattr(inspect.getmodule(function), "__file__", None)
    folder = Path(file).parent if file else Path.cwd()
    installed = [Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib", "platlib")]

    def is_users(name: str, module: Any) -> bool:
        location = vars(module).get("__file__") if inspect.ismodule(module) else None
        if not location or module.__name__ != name or name.partition(".")[0] in ("kleash", "__main__"):
            return False
        path = Path(location)
        return path.is_relative_to(folder) and path.suffix == ".py" and not any(map(path.is_relative_to, installed))

    return [module for name, module in list(sys.modules.items()) if is_users(name, module)]
