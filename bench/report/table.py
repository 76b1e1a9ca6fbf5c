"""Tables for the terminal."""

from collections.abc import Collection, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from loaderbench.formatting import printable


def tabulated(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """A line for each row, all equally wide, without the columns that are empty. No cell is read as markup."""
    filled = [at for at, column in enumerate(zip(*rows, strict=True)) if any(column)]
    table = Table.grid(*(Column(justify="right" if at in right else "left") for at in filled), padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(row[at]).replace("\n", " ")) for at in filled))
    lines = Console(width=1_000_000).render_lines(table, pad=False)  # the caller wraps what is too wide
    return ["".join(segment.text for segment in line) for line in lines]
