"""What a folder holds."""

import os
from collections.abc import Iterator
from pathlib import Path


def file_sizes(folder: Path) -> dict[str, int]:
    """The size of every file beneath the folder, by its relative path, in order."""
    return dict(sorted(_walk(str(folder), "")))


def _walk(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _walk(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry.stat().st_size
