"""A user's files: finding them, telling when they have changed, and which split they belong to."""

import logging
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from loaderbench.datasets.errors import UsageError, unknown

log = logging.getLogger(__name__)

LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db"}
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "eval", "test", "testing")}

Stamp = tuple[int, int, int, int]
MISSING: Stamp = (0, 0, 0, 0)


def require(path: str, expected: str) -> None:
    try:
        Path(path).stat()
    except OSError as error:
        raise UsageError(f"Cannot read dataset.path {path} ({error.strerror}): {expected}.") from None


def stamp(file: str | Path) -> Stamp:
    """Size first. Any write changes the ctime, which unlike the mtime cannot be set back."""
    try:
        return _stamp(os.stat(file))  # noqa: PTH116 (making a Path takes longer than the call)
    except (OSError, ValueError):
        return MISSING


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def is_litter(name: str) -> bool:
    """Hidden, or left behind by an operating system or a notebook."""
    return name.startswith(".") or name.lower() in LITTER


def is_split(name: str) -> bool:
    return any(name.lower() in names for names in SPLIT_NAMES.values())


def split_in(name: str) -> str | None:
    """The word in a longer name that tells its split: `train` in `instances_train2017`."""
    return next(filter(is_split, re.findall("[a-z]+", name.lower())), None)


def choose_split(split: str, present: Collection[str]) -> str:
    """The name that this data has for a split. Data with a single split serves both phases."""
    if split in present:
        return split
    for word in SPLIT_NAMES.get(split, [split]):
        name, *others = [name for name in present if split_in(name) == word] or [""]
        if others:
            raise UsageError(f"Both {name} and {others[0]} may be the {split} split: set dataset.split to one of them.")
        if name:
            return name
    if split in SPLIT_NAMES and len(present) == 1:
        (only,) = present
        if split_in(only):
            log.warning("The data has no %s split, so its only one, %s, is used.", split, only)
        return only
    raise unknown("dataset.split", split, sorted(present))


def require_phase(split: str, path: object) -> None:
    """Data without splits serves both phases, but has no other split to offer."""
    if split not in SPLIT_NAMES:
        raise UsageError(f"{path} has no splits: leave out dataset.split={split}.")


def listing(folder: str | Path, ours: Path) -> tuple[list[str], dict[str, Stamp]]:
    """The names of the folders and the stamps of the files in `folder`, through links, without litter or `ours`."""
    folders, files = [], {}
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UsageError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    try:
        for name in sorted(os.listdir(descriptor)):  # noqa: PTH208 (names relative to a descriptor resolve faster)
            if is_litter(name):
                continue
            try:
                status = os.stat(name, dir_fd=descriptor)
            except OSError:  # a broken link, which is named later if it stands for an image
                files[name] = MISSING
                continue
            if stat.S_ISREG(status.st_mode):
                files[name] = _stamp(status)
            elif stat.S_ISDIR(status.st_mode) and not (ours.exists() and os.path.samestat(status, ours.stat())):
                folders.append(name)
    finally:
        os.close(descriptor)
    return folders, files


def walk(folder: Path, ours: Path, above: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, dict[str, Stamp]]]:
    """Each folder from `folder` down, with its files. A link that leads back up is not followed."""
    real = folder.resolve()
    if not any(ancestor.is_relative_to(real) for ancestor in above):
        folders, files = listing(folder, ours)
        yield folder, files
        for name in folders:
            yield from walk(folder / name, ours, above | {real})
