"""A user's program as a command line, whose script travels to other nodes."""

import hashlib
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.errors import InputError
from ..storage.bundles import Bundle
from .functions import bundle_around

_INTERPRETERS = ("python", "python3", "node", "sh", "bash", "ruby")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    script: int | None  # its place among them
    bundles: list[Bundle]

    @staticmethod
    def of(words: Sequence[str], files: Sequence[str], role: str) -> "Command":
        """`files` are further files or patterns, relative to the script, that it opens."""
        named = [at for at, word in enumerate(words) if word.endswith(_SCRIPTS)]
        scripts = [at for at in named if Path(words[at]).is_file()]
        if words[0] in _INTERPRETERS and 1 in named and 1 not in scripts:
            raise InputError(f"The {role}'s file {words[1]} does not exist.")
        if files and not scripts:
            raise InputError(f"The {role}'s files are found beside its script, and its command names none.")
        bundles = [bundle_around(Path(words[at]), files, role) for at in scripts[:1]]
        return Command(tuple(words), next(iter(scripts), None), bundles)

    @property
    def fingerprint(self) -> str:
        named = [self.bundles[0].digest if at == self.script else word for at, word in enumerate(self.words)]
        return f"sha256:{hashlib.sha256(repr(named).encode()).hexdigest()}"

    def arguments(self) -> list[str]:
        """On this node. `python` is the one that runs kleash, whether or not its environment is activated."""
        words = [sys.executable if self.words[0] == "python" else self.words[0], *self.words[1:]]
        if self.script is not None:
            words[self.script] = str(self.bundles[0].folder() / Path(words[self.script]).name)
        if not shutil.which(words[0]):
            raise InputError(f"Can't run {words[0]}: it is not an executable file, nor a program on the PATH.")
        return words
