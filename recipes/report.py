"""`report`: one page for one run or several."""

import os
from pathlib import Path

from ..config.errors import InputError
from ..data.run import AUDIT_FILE, Run, load_run, read_stored

_OUR_PAGE = b"kleash report</title>"


def report(*runs: Run | str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write report.html, and return its path. A folder of runs, such as a sweep's, stands for them all.

    Without `out`, the page goes into the deepest folder that holds every run.
    """
    given = [run.path if isinstance(run, Run) else Path(os.path.abspath(Path(run).expanduser())) for run in runs]  # noqa: PTH100
    if not given:
        raise InputError("Name at least one run to report on.")
    folders = list(dict.fromkeys(folder for path in given for folder in _reportable(path)))
    home = Path(os.path.commonpath(given))
    named = {str(folder.relative_to(home)) if folder != home else folder.name: folder for folder in folders}
    page = Path(out).expanduser().absolute() if out else home
    page = page / "report.html" if page.is_dir() else page
    trained = {name: load_run(folder) for name, folder in named.items() if _is_ppo_run(folder)}
    audits = {name: read_stored(path / AUDIT_FILE) for name, path in named.items() if (path / AUDIT_FILE).is_file()}

    from ..monitor.report import write_report

    try:
        if page.exists() and _OUR_PAGE not in page.read_bytes():
            raise InputError(f"{page} exists and is not a kleash report, so it is left alone. Choose another out.")
        write_report(page, trained, audits)
    except OSError as error:
        raise InputError(f"Can't write the report to {page}: {error.strerror}. Choose another out.") from None
    return page


def _reportable(path: Path) -> list[Path]:
    inside = [path] if (path / "summary.json").exists() else [path, *sorted(path.glob("[!.]*/"))]
    if not (found := [folder for folder in inside if _is_ppo_run(folder) or (folder / AUDIT_FILE).is_file()]):
        raise InputError(f"{path} {'holds no PPO run or audit' if path.exists() else 'does not exist'}.")
    return found


def _is_ppo_run(folder: Path) -> bool:
    return (folder / "summary.json").is_file() and "inputs" in load_run(folder).summary
