"""Read CSV and TSV as spreadsheets and people save them. Every cell stays text."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

from ..config.errors import InputError
from .rows import Rows, folded
from .text_files import MAX_ROW_CHARACTERS, lines

log = logging.getLogger(__name__)

Record = tuple[int, list[str]]  # the line it starts on, and its cells
_LOOK_AHEAD = 30  # the rows in which the header and the delimiter are looked for
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")


def read_table(
    file: TextIO, path: Path, *, is_tsv: bool, names: Collection[str], header: bool | Literal["auto"]
) -> Rows:
    """`names` are the columns that the caller would look for; a row that holds one is the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    text = list(lines(file, path))
    known = {folded(name) for name in names}
    delimiters = "\t,;" if is_tsv else ",;\t|"
    delimiter = max(delimiters, key=lambda delimiter: _fit(_head(text, delimiter, path), known))
    try:
        records = list(_records(text, delimiter, path, quoted=True))
    except InputError:
        if delimiter != "\t":
            raise
        # Tab-separated files are often written with no quoting, so a quote mark is just a character.
        records = list(_records(text, delimiter, path, quoted=False))
    else:
        if delimiter == "\t":
            _check_quotes_are_meant(records, text, path)
    if not records:
        return Rows(str(path), [])
    columns, body = _split_header(records, known, header, path)
    if short := [line for line, cells in body if len(cells) < len(columns) and not columns[len(cells)].isdecimal()]:
        log.warning(
            "%s: %d rows have fewer cells than the header; the first is on line %d.", path, len(short), short[0]
        )
    return Rows(str(path), [_row(columns, record, path) for record in body], [line for line, _ in body])


def _records(text: list[str], delimiter: str, path: Path, *, quoted: bool) -> Iterator[Record]:
    reader = csv.reader(text, delimiter=delimiter, strict=True, quoting=0 if quoted else csv.QUOTE_NONE)
    start = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {start}: a quoted cell is not closed properly ({error}).") from None


def _check_quotes_are_meant(records: list[Record], text: list[str], path: Path) -> None:
    """A quoted cell of several lines could also be several rows, if each of those lines is a full row."""
    for line, cells in records:
        spanned = text[line - 1 : line + "".join(cells).count("\n")]
        if min(len(cells), len(spanned)) > 1 and all(part.count("\t") + 1 == len(cells) for part in spanned):
            raise InputError(
                f"{path}, line {line}: a quote mark opens here and closes {len(spanned) - 1} lines later, but each "
                "of those lines also looks like a row. Save the file as JSON Lines, or quote its cells properly."
            )


def _head(text: list[str], delimiter: str, path: Path) -> list[Record]:
    try:
        return list(islice(_records(text, delimiter, path, quoted=True), _LOOK_AHEAD))
    except InputError:
        return list(islice(_records(text, delimiter, path, quoted=False), _LOOK_AHEAD))


def _fit(head: list[Record], known: set[str]) -> tuple[int, int]:
    """How well a delimiter explains the first rows: by the header it reveals, else by steady widths."""
    if (index := _header_index(head, known)) is not None:
        return 1, len(head[index][1])
    return 0, max(Counter(len(cells) for _, cells in head if len(cells) > 1).values(), default=0)


def _header_index(head: list[Record], known: set[str]) -> int | None:
    """The first row that names a known column, unless it is a title or a note above a fuller header."""
    found = [index for index, (_, cells) in enumerate(head) if any(folded(cell) in known for cell in cells)]
    if not found:
        return None
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    index = next((index for index in found if widths[index] > 1), found[0])
    # A title is narrower than the header, or set off by a blank line. Right below a full row, one known word
    # is only a cell that happens to match.
    if index == 0 or max(widths[:index]) < widths[index] or sum(folded(cell) in known for cell in head[index][1]) > 1:
        return index
    above_line, above = head[index - 1]
    is_set_off = head[index][0] > above_line + 1 + "".join(above).count("\n")
    return index if is_set_off and index <= 3 and _is_unlike_next(head, index) else None


def _is_unlike_next(head: list[Record], index: int) -> bool:
    """Data repeats itself down a column, and has numbers in it. A header does neither."""
    cells, below = head[index][1], [cell for _, row in head[index + 1 :] for cell in row]
    return not any(_NUMBER.fullmatch(cell) or (cell and cell in below) for cell in cells)


def _split_header(
    records: list[Record], known: set[str], header: bool | Literal["auto"], path: Path
) -> tuple[list[str], list[Record]]:
    head = records[:_LOOK_AHEAD]
    index = None if header is False else _header_index(head, {name for name in known if not name.isdecimal()})
    if index is None:
        by_number = any(name.isdecimal() for name in known)
        looks_like_data = any(_NUMBER.fullmatch(cell) for cell in head[0][1])
        if header == "auto" and by_number and not looks_like_data:
            raise InputError(
                f"{path}, line {head[0][0]}: this row could be a header or data. "
                "Say which with the data's header setting: true or false."
            )
        if header is False or (header == "auto" and looks_like_data):
            width = Counter(len(cells) for _, cells in head).most_common(1)[0][0]
            return [str(number + 1) for number in range(width)], records
        index = 0
    line, cells = records[index]
    if index:
        log.info("%s: the header is on line %d; the rows above it are not data.", path, line)
    columns = [cell.strip() or str(number + 1) for number, cell in enumerate(cells)]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise InputError(f"{path}, line {line}: two columns are named {twice[0]}. Rename one.")
    body = records[index + 1 :]
    if len(cells) > 1:  # joined exports repeat the header
        body = [record for record in body if record[1] != cells]
    if padded := [number for number, cell in enumerate(cells) if number and cell.startswith(" ")]:
        body = [_unpadded(record, padded) for record in body]  # typed as "a, b, c"
    return columns, body


def _unpadded(record: Record, padded: list[int]) -> Record:
    line, cells = record
    return line, [cell.removeprefix(" ") if number in padded else cell for number, cell in enumerate(cells)]


def _row(columns: list[str], record: Record, path: Path) -> dict[str, str]:
    line, cells = record
    if len(cells) > len(columns) and "".join(cells[len(columns) :]).strip():
        raise InputError(
            f"{path}, line {line}: {len(cells)} cells, but the table has {len(columns)} columns. "
            "Put quotes around text that contains the delimiter."
        )
    return dict(zip(columns, cells, strict=False))
