"""A result folder's source of truth: a record and a trace per trial. Everything else in it is derived."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.errors import UsageError

Arrays = Mapping[str, NDArray[Any]]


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


@dataclass(frozen=True)
class ResultFolder:
    """
    trials/ID.json   `row`: the trial's cells of trials.csv; `config`: its keys, typed; `machine`; `breakdown`
    traces/ID.npz    an entry per rank and step: `rank`, `epoch`, `samples`, `in_window`, and the seconds since the
                     loader was first asked at which the batch was `asked` for and `arrived`, and the step `began` and
                     was `done`
    predictions/ID.npz  with `phase=eval` and a real model, per sample: `id`, `label`, `score` and `loss`
    logs/ID.log      what the trial's processes printed
    machine.json     the machine that started the sweep
    commands.json    the command lines that were run into this folder, without credentials
    """

    path: Path

    def records(self) -> Iterator[dict[str, Any]]:
        for file in sorted(self.path.glob("trials/*.json")):
            try:
                yield json.loads(file.read_text(encoding="utf-8"))
            except ValueError as error:
                raise UsageError(f"{file} is not a trial record ({error}): restore it or delete it.") from None

    def save(self, record: Mapping[str, Any], trace: Arrays | None, predictions: Arrays | None = None) -> None:
        trial_id = record["row"]["trial_id"]
        for path, arrays in ((self._trace_path(trial_id), trace), (self.predictions_path(trial_id), predictions)):
            if arrays is None:
                path.unlink(missing_ok=True)  # of an earlier attempt
                continue
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
        write_json(self._record_path(trial_id), record)

    def remove(self, trial_id: str) -> None:
        for path_of in (self._record_path, self._trace_path, self.predictions_path, self.log_path):
            path_of(trial_id).unlink(missing_ok=True)

    def trace(self, trial_id: str) -> dict[str, NDArray[Any]] | None:
        if not self._trace_path(trial_id).is_file():
            return None
        with np.load(self._trace_path(trial_id)) as arrays:
            return dict(arrays)

    def predictions_path(self, trial_id: str) -> Path:
        return self.path / "predictions" / f"{trial_id}.npz"

    def log_path(self, trial_id: str) -> Path:
        return self.path / "logs" / f"{trial_id}.log"

    def commands(self) -> list[str]:
        file = self.path / "commands.json"
        return list(json.loads(file.read_text(encoding="utf-8"))) if file.is_file() else []

    def begin(self, command: str, machine: Mapping[str, Any]) -> None:
        write_json(self.path / "machine.json", machine)
        write_json(self.path / "commands.json", list(dict.fromkeys([*self.commands(), command])))

    def _record_path(self, trial_id: str) -> Path:
        return self.path / "trials" / f"{trial_id}.json"

    def _trace_path(self, trial_id: str) -> Path:
        return self.path / "traces" / f"{trial_id}.npz"
