"""What a box can see, as bubblewrap's command line; and how to get bubblewrap where it doesn't work."""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..config.errors import InputError

PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
FOLDER = "/tmp"  # a new one, in memory
_FOLDER_BYTES = 64 * 2**20
# Other installed packages stay hidden, since some hold a benchmark's solutions.
_PACKAGES = ("numpy", "sympy", "mpmath")
_SYSTEM = ("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/etc/alternatives")

_INSTALL = (
    "Install bubblewrap 0.8 or later, with `apt install bubblewrap`, `dnf install bubblewrap` or "
    "`conda install -c conda-forge bubblewrap`. It needs Linux."
)
_ALLOW = (
    "It needs bubblewrap 0.8 or later, and leave to make namespaces. On Ubuntu 24.04 and later, give bwrap an AppArmor "
    "profile with `userns`, or run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. In Docker, run as a "
    "user other than root, with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined`."
)


class NoSandboxError(InputError):
    """It stops the run even from inside a tool, whose other errors only the policy reads."""


def refusal(cause: str, cure: str = _ALLOW) -> NoSandboxError:
    return NoSandboxError(
        f"A model's code runs in a sandbox, and none starts on {socket.gethostname()}: {cause.rstrip('.')}. {cure} "
        "If the machine is itself disposable, set sandbox=none (outside a run, KLEASH_SANDBOX=none)."
    )


def command(packages: Sequence[Path]) -> list[str]:
    """Up to the program's own."""
    if not (program := shutil.which("bwrap")):
        raise refusal("bwrap is not on the PATH", _INSTALL)
    words = [program, "--die-with-parent", "--hostname", "box", "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev"]
    words += [f"--unshare-{kind}" for kind in ("pid", "net", "ipc", "uts", "cgroup-try")]
    if _is_root():  # the launcher needs these to become a `stranger`, and loses them by that
        words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        words += ["--unshare-user", "--disable-userns"]
    for folder in (FOLDER, "/dev/shm"):
        words += ["--perms", "1777", "--size", str(_FOLDER_BYTES), "--tmpfs", folder]
    system = [*map(Path, _SYSTEM), PYTHON, *(Path(sys.base_prefix, name) for name in ("lib", "lib64"))]
    sites = {site.resolve() for site in (*packages_folders(), *Path("/usr").glob("lib*/python3*/*-packages"))}
    hidden = [
        shown / site.relative_to(shown.resolve())
        for shown in dict.fromkeys(system)
        for site in sorted(sites)
        if site.is_relative_to(shown.resolve())
    ]
    words += _shown(system) + [word for site in hidden for word in ("--tmpfs", str(site))] + _shown(packages)
    words += [word for folder in (*hidden, "/dev", "/") for word in ("--remount-ro", str(folder))]
    return [*words, "--chdir", FOLDER, "--"]


def _shown(paths: Sequence[Path]) -> list[str]:
    """`--dir` lets any user through the folders on the way."""
    found = [path for path in dict.fromkeys(paths) if path.exists()]
    return [word for path in found for word in ("--dir", str(path.parent), "--ro-bind", str(path), str(path))]


def packages_folders() -> list[Path]:
    own = Path(os.__file__).with_name("site-packages")  # the interpreter's, which a virtual environment leaves out
    folders = dict.fromkeys([*map(Path, sys.path), own])
    return [folder for folder in folders if folder.name in ("site-packages", "dist-packages") and folder.is_dir()]


@cache
def packages(everything: bool) -> list[Path]:
    """The folders of the packages that a box may import; or for `everything`, those that hold all installed ones."""
    if everything:
        return packages_folders()
    found = [Path(spec.origin).parent for name in _PACKAGES if (spec := find_spec(name)) and spec.origin]
    return [*found, *(folder.with_suffix(".libs") for folder in found)]  # where a wheel keeps its C libraries


def stranger() -> int | None:
    """Root has no limit on processes, even in a user namespace. So each of its boxes runs as a user of its own."""
    return 2**30 + secrets.randbelow(2**29) if _is_root() else None


def _is_root() -> bool:
    """The machine's, and not that of a rootless container."""
    users = Path("/proc/self/uid_map")
    return os.getuid() == 0 and (not users.exists() or users.read_text().split() == ["0", "0", str(2**32 - 1)])
