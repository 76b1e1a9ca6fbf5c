"""Dated folders, for the results of sweeps and profiles."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path


def timestamp() -> str:
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}"


def new_dated_folder(parent: Path, prefix: str = "") -> Path:
    """Numbered if need be: the nodes of one job start in the same second, often on one file system."""
    parent.mkdir(parents=True, exist_ok=True)
    name, number = prefix + timestamp(), 0
    while True:
        with suppress(FileExistsError):
            (folder := parent / (f"{name}_{number}" if number else name)).mkdir()
            return folder
        number += 1
