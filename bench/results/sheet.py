"""CSV files that never run in a spreadsheet, and that can be read again after one has saved them its own way."""

import csv
import io
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from loaderbench.datasets.sources import tables
from loaderbench.errors import UsageError
from loaderbench.results.columns import COLUMNS, STATUSES
from loaderbench.results.folder import replacing

# A spreadsheet that expects semicolons or tabs starts a cell after each of them, whatever our quotes say.
_CELL_START = r"(\A|[;\t\r\n])"
_FORMULA = r"""(?=['" ]*[=+\-@])"""
_UNGUARDED = re.compile(_CELL_START + _FORMULA)
_GUARDED = re.compile(_CELL_START + "'" + _FORMULA)
_TRUTH = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"), True)
_TRUTH |= dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), False)
_NOTHING = {"na", "n/a", "#n/a", "nan", "null", "none", "-"}
_KEYWORDS = [name for name, kind in COLUMNS.items() if kind is str and name not in ("message", "warnings")]
_TEXT_KNOBS = (".path", ".split", ".factory", ".python", ".url", ".endpoint", ".profile", ".region")
_NUMBER = {
    mark: re.compile(rf"[-+]?([1-9]\d{{0,2}}([{other} '\u2019\u00a0\u202f]\d{{3}})+|\d*)([{mark}]\d*)?(e[-+]?\d+)?%?")
    for mark, other in (".,", ",.")
}
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false"}


def write_sheet(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


@lru_cache(maxsize=4096, typed=True)  # most cells repeat
def _cell(value: Hashable) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return _UNGUARDED.sub(r"\1'", value) if isinstance(value, str) else value


def read_sheet(path: Path, required: Sequence[str]) -> dict[int, dict[str, str]]:
    """The filled cells of each row below the header, by line number."""
    content = path.read_bytes()
    if content.startswith(tables.WORKBOOK_SIGNATURES):
        raise UsageError(f"{path} is a workbook or an archive: save the trials as CSV.")
    titles, lines = tables.read_delimited(io.StringIO(tables.decode(content), newline=""), required, len(content) + 1)
    header = [title.lower().replace(" ", "_") for title in titles]
    if lacking := [name for name in required if name not in header]:
        raise UsageError(
            f"{path} has no column {', '.join(lacking)}: give a trials.csv with its header, or a result folder."
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"{path} has the column {twice[0]} twice: delete one of them.")
    rows = {}
    for line, cells, problem, _ in lines:
        if problem and cells:
            raise UsageError(f"{path}, line {line} has more cells than the header: quote those that hold a delimiter.")
        if problem:
            raise UsageError(f"{path}, line {line} is not CSV, since {problem}: save it again.")
        if any(header[len(cells) :]):
            raise UsageError(f"{path}, line {line} has fewer cells than the header: the file may be cut short.")
        named = zip(header, cells, strict=False)
        rows[line] = {name: _GUARDED.sub(r"\1", cell) for name, cell in named if name and cell.strip()}
    return rows


def typed_rows(path: Path, sheet: Mapping[int, Mapping[str, str]]) -> list[dict[str, Any]]:
    mark = _decimal_mark(path, sheet.values())
    rows = []
    for line, cells in sheet.items():
        row: dict[str, Any] = {}
        for column, text in cells.items():
            kind = COLUMNS.get(column, str if column.endswith(_TEXT_KNOBS) else None)
            try:
                row[column] = _value(text, kind, mark)
            except ValueError:
                expected = _EXPECTED[kind or float]
                raise UsageError(f"{path}, line {line}: {column} is {text!r}, which is not {expected}.") from None
        row |= {column: row[column].strip() for column in _KEYWORDS if column in row}
        row["status"], row["command"] = row.get("status", "").lower(), row.get("command", "run").lower()
        if row["command"] not in ("run", "verify"):
            raise UsageError(f"{path}, line {line}: command is {row['command']!r}, which is not run or verify.")
        if row["status"] not in STATUSES or "loader" not in row:
            raise UsageError(
                f"{path}, line {line} is no trial: it needs a loader and a status ({', '.join(STATUSES)})."
            )
        if (ranks := row.get("ranks")) is not None and ranks < 1:
            raise UsageError(f"{path}, line {line}: ranks cannot be {ranks}.")
        rows.append(row)
    return rows


def _value(text: str, kind: type | None, mark: str) -> object:
    """`kind` is None for a knob, whose type only its text tells."""
    if kind is str:
        return text
    word = text.strip().lower()
    if kind in (bool, None) and word in _TRUTH:
        return _TRUTH[word]
    number = _number(word, mark)
    if kind is None:
        return text if number is None else number
    if word in _NOTHING:
        return None
    if number is None or (kind is int and number % 1) or (kind is bool and number not in (0, 1)):
        raise ValueError(text)
    return kind(number)


def _number(word: str, mark: str) -> float | None:
    if word.isascii() and word.isdigit():
        return int(word)  # exact, however long: a seed
    word = word.replace("−", "-")
    if not _NUMBER[mark].fullmatch(word):
        return None
    try:
        number = float(re.sub(rf"[^-+e\d{mark}]", "", word).replace(mark, "."))
    except ValueError:
        return None
    return (number / 100 if word.endswith("%") else number) if math.isfinite(number) else None


def _decimal_mark(path: Path, rows: Iterable[Mapping[str, str]]) -> str:
    """A cell that can be read in only one way settles it for the file: 1,234 alone does not."""
    ambiguous = None
    for row in rows:
        for column, text in row.items():
            if COLUMNS.get(column) is float:
                marks = [mark for mark in ".," if _number(text.strip().lower(), mark) is not None]
                if len(marks) == 1:
                    return marks[0]
                if marks and "," in text:
                    ambiguous = f"{column} {text}"
    if ambiguous:
        raise UsageError(
            f"{path}: the comma in {ambiguous} may mark decimals or thousands: save it with decimal points."
        )
    return "."
