"""The terminal: tables, and progress bars, which are drawn on standard error if that is a terminal."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from loaderbench.formatting import printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount done."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=hidden, refresh_per_second=2) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def tabulated(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """A line for each row, all equally wide, without the columns that are empty. No cell is read as markup."""
    filled = [at for at, column in enumerate(zip(*rows, strict=True)) if any(column)]
    table = Table.grid(*(Column(justify="right" if at in right else "left") for at in filled), padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(printable(row[at]).replace("\n", " ")) for at in filled))
    lines = Console(width=1_000_000).render_lines(table, pad=False)  # the caller wraps what is too wide
    return ["".join(segment.text for segment in line) for line in lines]
