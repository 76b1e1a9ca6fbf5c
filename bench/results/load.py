"""Reading trials from result folders and from trials.csv files."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from loaderbench.errors import UsageError
from loaderbench.results.columns import COLUMNS, CONFIGURATION, TrialRow
from loaderbench.results.folder import ResultFolder, check_speeds, check_version
from loaderbench.results.sheet import read_sheet, typed_rows

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)


LONG_RUNS_CSV = "long_runs.csv"
_REQUIRED = ("trial_id", "status", "loader", "samples_per_s")
_DTYPES: dict[type, Any] = {int: "Int64", float: "float64", bool: "boolean", str: "string"}


@dataclass
class Results:
    """The trials of one or more sources, and what their folders hold beside them."""

    sources: Sequence[Path]
    rows: list[TrialRow] = field(default_factory=list)
    machines: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    origins: dict[tuple[Any, ...], tuple[ResultFolder, Mapping[str, Any]]] = field(default_factory=dict)

    def trace(self, row: TrialRow) -> dict[str, NDArray[Any]] | None:
        folder, _ = self.origins[_identity(row)]
        return folder.trace(Path(row.get("trial_id", "")).name)

    def breakdown(self, row: TrialRow) -> Mapping[str, Mapping[str, float]]:
        _, record = self.origins[_identity(row)]
        return record.get("breakdown") or {}


def load_results(path: str | os.PathLike[str]) -> "pd.DataFrame":
    """Read stored trials into a DataFrame.

    Args:
        path: A result folder, or a trials.csv.

    Returns:
        A row for each trial, with the columns of trials.csv. What was not measured is missing, never zero.

    Raises:
        UsageError: The path holds no results, or they cannot be read.
    """
    import pandas as pd  # late: this module is also imported in environments whose numpy is too old for pandas

    rows = read_results([Path(path)]).rows
    columns = {}
    for name in columns_of(rows):
        values = [row.get(name) for row in rows]
        is_too_long = any(type(value) is int and abs(value) >= 2**63 for value in values)  # as a seed may be
        columns[name] = pd.Series(values, dtype=_DTYPES[str if is_too_long else COLUMNS.get(name) or _kind_of(values)])
    return pd.DataFrame(columns)


def columns_of(rows: Sequence[TrialRow]) -> list[str]:
    """The documented columns in their order, each key followed by its knobs, and then any others."""
    further = sorted({name for row in rows for name in row} - COLUMNS.keys())
    ordered = [name for key in COLUMNS for name in (key, *(knob for knob in further if knob.startswith(f"{key}.")))]
    return list(dict.fromkeys([*ordered, *further]))


def read_results(sources: Sequence[Path]) -> Results:
    """A trial that several sources hold, such as a folder and its own trials.csv, counts once."""
    results = Results(sources)
    for source in sorted(
        sources, key=lambda source: sheet_of(source) is not None
    ):  # records first: they win over a CSV
        folder = ResultFolder(source if source.is_dir() else source.parent)
        try:
            sheet = sheet_of(source)
            _add(results, folder, _sheet_records(sheet) if sheet else list(folder.records()))
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read the results in {source}: {error}.") from None
    results.rows.sort(key=lambda row: row.get("started_at", ""))
    return results


def sheet_of(source: Path) -> Path | None:
    """The CSV file that a source's trials come from, or None where they come from records."""
    if not source.exists():
        raise UsageError(f"{source} does not exist: give a result folder or a trials.csv.")
    if not source.is_dir():
        return source
    if any(source.glob("trials/*.json")):
        return None
    if (source / "trials.csv").is_file():
        return source / "trials.csv"
    if (source / "machine.json").is_file():
        return None  # a sweep that ended before its first trial did
    raise UsageError(f"{source} holds neither trial records nor a trials.csv: give the folder that a run wrote.")


def _sheet_records(path: Path) -> list[dict[str, Any]]:
    sheet = read_sheet(path, _REQUIRED)
    for cells in sheet.values():  # before the other cells, whose types a newer format may have changed
        if cells.get("schema_version", "").isdecimal():
            check_version(path, int(cells["schema_version"]))
    rows = typed_rows(path, sheet)
    present = {name for row in rows if row["status"] == "ok" for name in row}
    if present and (absent := [name for name in ("machine_id", "model", "storage", "ranks") if name not in present]):
        log.warning("%s has no %s: trials that differ in that cannot be told apart.", path, ", ".join(absent))
    check_version(path, max((row.get("schema_version") or 0 for row in rows), default=0))  # also if written as 2.0
    return [{"row": row} for row in rows]


def _add(results: Results, folder: ResultFolder, records: Sequence[Any]) -> None:
    machine_ids = set()
    for record in records:
        row: TrialRow = {"command": "run", **filled(record["row"])}
        if _identity(row) not in results.origins:
            results.origins[_identity(row)] = (folder, record)
            results.rows.append(row)
        machine_ids.add(row.get("machine_id"))
        if record.get("machine"):
            results.machines.setdefault(row.get("machine_id", ""), record["machine"])
    machine = folder.machine()
    if machine.get("machine_id") in machine_ids - {None}:
        results.machines.setdefault(machine["machine_id"], machine)
    results.commands = list(dict.fromkeys([*results.commands, *folder.commands()]))


def _identity(row: TrialRow) -> tuple[Any, ...]:
    """A trial has the same id in every run, so its start time is part of what identifies it."""
    start = row.get("started_at", "")
    with suppress(ValueError):
        start = datetime.fromisoformat(start)  # a spreadsheet may have rewritten its format
    return start, *(row.get(name) for name in ("trial_id", "machine_id", "repeat", *CONFIGURATION))


def filled(row: Mapping[Any, Any]) -> dict[str, Any]:
    """The row without its empty cells, and with lists and mappings as JSON."""
    filled = {}
    for name, value in row.items():
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False)
        if value is not None and value == value and value != "":  # NaN differs from itself
            filled[name] = value
    return filled


def _kind_of(values: Sequence[object]) -> type:
    kinds = {type(value) for value in values if value is not None}
    if len(kinds) == 1:
        return kinds.pop()
    return float if kinds == {int, float} else str


def folder_of_long_runs(folder: ResultFolder) -> ResultFolder:
    return ResultFolder(folder.path / "long_runs")


def read_long_runs(sources: Sequence[Path]) -> list[TrialRow]:
    """From the records where there are any, and else from the CSV beside the trials."""
    found = []
    for folder in (source if source.is_dir() else source.parent for source in sources):
        records = folder_of_long_runs(ResultFolder(folder)).path
        if any(records.glob("trials/*.json")):
            found.append(records)
        elif (folder / LONG_RUNS_CSV).is_file() and _is_readable(folder / LONG_RUNS_CSV):
            found.append(folder / LONG_RUNS_CSV)
    return read_results(found).rows


def _is_readable(sheet: Path) -> bool:
    try:
        for row in read_results([sheet]).rows:
            check_speeds(row)
    except (UsageError, ValueError) as error:
        cause = str(error).removeprefix(str(sheet)).strip(", ").partition(": ")[0]
        log.warning("%s is damaged (%s), so its long runs were left out.", sheet, cause, extra={"once": True})
        return False
    return True
