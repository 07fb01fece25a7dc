"""Tables in the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..config.errors import printable


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Cells are text, never markup, and none is cut short."""
    table = Table(*(Column(Text(title), overflow="fold") for title in header), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    (console if console.is_terminal else Console(width=160)).print(table)
