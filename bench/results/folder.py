"""A result folder's source of truth: a record and a trace per trial. Everything else in it is derived."""

import json
import logging
import math
import os
import platform
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from loaderbench.cores import usable_cores
from loaderbench.datasets.cache import digest
from loaderbench.errors import UsageError
from loaderbench.loaders.setup import cuda
from loaderbench.results.columns import COLUMNS, SCHEMA_VERSION, SPEED, STATUSES

log = logging.getLogger(__name__)

Arrays = Mapping[str, NDArray[Any]]
T = TypeVar("T")

_REWRITTEN = "the next run into this folder writes it anew"
_IN_EVERY_ROW = ("trial_id", "config_id", "repeat", "command", "status", "loader", "workers", "batch_size", "ranks")
_MACHINE: dict[str, type] = {"machine_id": str, "cpu": str, "usable_cores": int, "gpus": list, "versions": dict}
_TRACE_COUNTS, _TRACE_TIMES = ("rank", "epoch", "samples"), ("asked", "arrived", "began", "done")
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` in one step, so that no reader sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
        json.dump(value, file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def check_version(path: Path, version: object) -> None:
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise UsageError(
            f"{path} has schema_version {version}, and this loaderbench reads up to {SCHEMA_VERSION}: upgrade it."
        )


@dataclass(frozen=True)
class ResultFolder:
    """The files of one run.

    trials/ID.json   `row`: the trial's cells of trials.csv; `config`: its keys, typed; `machine`; `breakdown`
    traces/ID.npz    an entry per rank and step: `rank`, `epoch`, `samples`, `in_window`, and the seconds since the
                     loader was first asked at which the batch was `asked` for and `arrived`, and the step `began` and
                     was `done`
    predictions/ID.npz  with `phase=eval` and a real model, per sample: `id`, `label`, `score` and `loss`
    logs/ID.log      what the trial's processes printed
    machine.json     the machine that started the sweep
    commands.json    the command lines that were run into this folder, without credentials

    A file that is damaged is named in a warning, and then counts as absent.
    """

    path: Path

    def records(self) -> Iterator[dict[str, Any]]:
        for file in sorted(self.path.glob("trials/*.json")):
            if record := _read(file, _record, "run its command again with this `out`, or delete it"):
                yield record

    def save(self, record: Mapping[str, Any], trace: Arrays | None, predictions: Arrays | None = None) -> None:
        trial_id = record["row"]["trial_id"]
        for path, arrays in ((self._trace_path(trial_id), trace), (self.predictions_path(trial_id), predictions)):
            if arrays is None:
                path.unlink(missing_ok=True)  # a failed attempt at this trial may have left one
                continue
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
        write_json(self._record_path(trial_id), record)

    def remove(self, trial_id: str) -> None:
        for path_of in (self._record_path, self._trace_path, self.predictions_path, self.log_path):
            path_of(trial_id).unlink(missing_ok=True)

    def trace(self, trial_id: str) -> dict[str, NDArray[Any]] | None:
        remedy = f"to measure it anew, delete trials/{trial_id}.json and run its command again with this `out`"
        return _read(self._trace_path(trial_id), _trace, remedy)

    def predictions_path(self, trial_id: str) -> Path:
        return self.path / "predictions" / f"{trial_id}.npz"

    def log_path(self, trial_id: str) -> Path:
        return self.path / "logs" / f"{trial_id}.log"

    def commands(self) -> list[str]:
        return _read(self.path / "commands.json", _commands, _REWRITTEN) or []

    def machine(self) -> dict[str, Any]:
        return _read(self.path / "machine.json", _machine, _REWRITTEN) or {}

    def begin(self, command: str, machine: Mapping[str, Any]) -> None:
        write_json(self.path / "machine.json", machine)
        write_json(self.path / "commands.json", list(dict.fromkeys([*self.commands(), command])))

    def _record_path(self, trial_id: str) -> Path:
        return self.path / "trials" / f"{trial_id}.json"

    def _trace_path(self, trial_id: str) -> Path:
        return self.path / "traces" / f"{trial_id}.npz"


def _read(file: Path, parse: Callable[[Path], T], remedy: str) -> T | None:
    try:
        return parse(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except UsageError:
        raise
    except Exception as error:  # json, zipfile and numpy raise many kinds of error for a damaged file
        cause = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        log.warning("%s is damaged (%s) and was left out: %s.", file, cause, remedy, extra={"once": True})
        return None


def _record(file: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(file.read_bytes())  # given bytes, json accepts a byte-order mark
    with suppress(KeyError, TypeError):  # first, since a newer format may have other types
        check_version(file, record["row"]["schema_version"])
    _check_record(record, file.stem)
    return record


def _trace(file: Path) -> dict[str, NDArray[Any]]:
    with file.open("rb") as stream, NpzFile(stream) as arrays:
        trace = dict(arrays)
    _check_trace(trace)
    return trace


def _commands(file: Path) -> list[str]:
    commands: list[str] = json.loads(file.read_bytes())
    _check_commands(commands)
    return commands


def _machine(file: Path) -> dict[str, Any]:
    machine: dict[str, Any] = json.loads(file.read_bytes())
    _check_machine(machine)
    return machine


def _check_record(record: Any, trial_id: str) -> None:
    _expect("it", record, dict)
    row = _expect("row", record.get("row"), dict)
    for name, value in row.items():
        if name in COLUMNS and value is not None and (name, type(value)) != ("seed", int):  # which may have any length
            _expect(name, value, COLUMNS[name])
    if lacking := [name for name in _IN_EVERY_ROW if row.get(name) in (None, "")]:
        raise ValueError(f"it has no {lacking[0]}")
    if row["trial_id"] != trial_id:
        raise ValueError("its trial_id is not its name")
    if row["status"] not in STATUSES:
        raise ValueError(f"status is not one of {', '.join(STATUSES)}")
    if (row["command"], row["status"]) == ("run", "ok") and not 0 < (row.get("samples_per_s") or 0) < math.inf:
        raise ValueError("it is ok, but has no speed")
    if row["ranks"] < 1:
        raise ValueError(f"ranks cannot be {row['ranks']}")
    check_speeds(row)
    _check_machine(record.get("machine") or {})
    _expect("code", record.get("code") or {}, dict)
    for parts in _expect("breakdown", record.get("breakdown") or {}, dict).values():
        for speed in _expect("a part of breakdown", parts, dict).values():
            _expect("a speed in breakdown", speed, float)


def check_speeds(row: Mapping[str, Any]) -> None:
    for name in (name for name in SPEED if name.endswith("per_s")):
        if (speed := row.get(name) or 0) < 0 or speed == math.inf:
            raise ValueError(f"{name} cannot be {speed}")


def _check_machine(machine: Any) -> None:
    for name in _expect("machine", machine, dict).keys() & _MACHINE:
        _expect(name, machine[name], _MACHINE[name])


def _check_commands(commands: Any) -> None:
    for command in _expect("it", commands, list):
        _expect("a command", command, str)


def _check_trace(trace: Mapping[str, NDArray[Any]]) -> None:
    kinds = dict.fromkeys(_TRACE_COUNTS, "iu") | dict.fromkeys(_TRACE_TIMES, "f") | {"in_window": "b"}
    for name, kind in kinds.items():
        if name not in trace or trace[name].dtype.kind not in kind or trace[name].shape != (trace["rank"].size,):
            raise ValueError(f"it lacks `{name}` for some step")
    is_sound = all(np.isfinite(trace[name]).all() for name in _TRACE_TIMES) and (trace["samples"] >= 0).all()
    if not is_sound or (trace["arrived"] < 0).any() or (trace["done"] < trace["asked"]).any():
        raise ValueError("it has a step that cannot have happened")


def _expect(name: str, value: Any, kind: type) -> Any:
    is_whole = type(value) in (int, float) and abs(value) < 2**63 and value % 1 == 0
    if not (is_whole if kind is int else type(value) is kind or (kind is float and is_whole)):
        raise ValueError(f"{name} is not {_EXPECTED.get(kind, 'a mapping')}")
    return value


_PACKAGES = ("loaderbench", "torch", "torchvision", "numpy", "pillow", "boto3")


@cache
def describe_machine() -> dict[str, Any]:
    """The id covers the hardware and not the host's name, so identical nodes of a cluster count as one machine."""
    hardware = {
        "cpu": _cpu_name(),
        "usable_cores": usable_cores(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30),
        "gpus": gpu_names(),
        "architecture": platform.machine(),
    }
    return {
        "machine_id": digest(hardware)[:8],
        **hardware,
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "versions": {name: metadata.version(name) for name in _PACKAGES},
    }


def gpu_names() -> list[str]:
    """The visible CUDA devices, whether or not torch can use them."""
    return list(driver.gpus) if (driver := cuda.driver()) else []


def _cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
