"""Read rows from wherever a data source points: a file, the Hub, a generator, or memory."""

import hashlib
import json
import logging
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ..config.data_files import SUFFIXES, ends_like_a_file, listed
from ..config.errors import InputError, first_line
from ..config.sections import DataSource
from .arrow_tables import read_parquet
from .gym import read_gym
from .json_files import read_json, read_json_lines
from .memory import read_memory
from .rows import Rows
from .tables import read_table
from .text_files import lines, parse_text

log = logging.getLogger(__name__)


def read_rows(source: DataSource, names: Collection[str]) -> Rows:
    """`names` are the columns that the caller will look for; they tell a header from a title."""
    if source.path is not None:
        files = [_read_file(path, source, names) for path in listed(source.path)]
    elif source.dataset is not None:
        files = [read_memory(source.dataset, _download(source))]
    elif source.gym is not None:
        files = [read_gym(source.gym, source.options)]
    else:
        files = [read_memory("The data passed in Python", source.rows)]
        texts = (row.get("prompt") if len(row) == 1 else None for row in files[0].rows)
        if files[0].rows and all(isinstance(text, str) and ends_like_a_file(text) for text in texts):
            log.warning("Every row ends like a file's name, but is read as text. For files, set path to a list.")
    if empty := next((file for file in files if not file.rows), None):
        raise InputError(f"{empty.name} is empty: it has no rows.")
    return Rows.joined(files)


def fingerprint(source: DataSource, rows: Rows) -> str:
    if source.path is None:
        # A generator's metadata may hold today's date.
        content = [(row["question"], row["answer"]) for row in rows.rows] if source.gym else rows.rows
        return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()
    digests = []
    for path in listed(source.path):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def _read_file(path: Path, source: DataSource, names: Collection[str]) -> Rows:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.exists():
        hint = "" if suffix else " For a dataset on the Hub, set dataset in place of path."
        if isinstance(source.path, tuple) and (len(source.path) > 1 or " " in str(path)):
            hint = " To read the list as texts, give it as rows in place of path."
        hint += " Several files go in brackets: [a.jsonl,b.csv]." * ("," in path.name)
        raise InputError(f"The data file {path} does not exist.{hint}")
    if path.is_dir() or suffix not in SUFFIXES:
        raise InputError(f"Can't read {path}: data must be a {', '.join(SUFFIXES)} file, which may be gzipped.")
    if source.header != "auto" and suffix not in (".csv", ".tsv"):
        raise InputError(f"The header setting applies only to CSV and TSV, not to {path}.")
    try:
        if suffix == ".parquet":
            return read_parquet(path)
        if suffix in (".csv", ".tsv"):
            return parse_text(path, partial(read_table, is_tsv=suffix == ".tsv", names=names, header=source.header))
        return parse_text(path, {".txt": _read_plain, ".json": read_json}.get(suffix, read_json_lines))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror or first_line(error)}.") from None


def _read_plain(file: TextIO, path: Path) -> Rows:
    numbered = [(number, line) for number, line in enumerate(lines(file, path), 1) if line.strip()]
    rows = [{"text": line.removesuffix("\n")} for _, line in numbered]
    return Rows(str(path), rows, [number for number, _ in numbered])


def _download(source: DataSource) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError("Reading a dataset by name needs the datasets package: pip install datasets") from None
    try:
        return datasets.load_dataset(str(source.dataset), source.subset, split=source.split or "train")
    except Exception as error:
        raise InputError(f"Can't load the dataset {source.dataset}: {first_line(error)}") from None
