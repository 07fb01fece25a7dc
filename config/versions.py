"""The versions that every node of a run must share."""

from importlib import metadata


def versions() -> dict[str, str]:
    """Without the build tag, since CPU and CUDA nodes may work together."""
    found = {}
    for package in ("kleash", "torch", "transformers"):
        try:
            found[package] = metadata.version(package).partition("+")[0]
        except metadata.PackageNotFoundError:
            found[package] = "none"
    return found
