"""A user's files: finding them, telling when they have changed, and which split they belong to."""

import hashlib
import logging
import marshal
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from loaderbench.datasets.parallel import CHUNK_BYTES, parallel_map
from loaderbench.errors import UsageError, unknown

log = logging.getLogger(__name__)

LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db"}
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation", "eval", "dev", "test", "testing")}

Stamp = tuple[int, int, int, int]
MISSING: Stamp = (0, 0, 0, 0)
PART = 5000  # files that are worth sending to another process
MAX_DEPTH = 64  # of folders within folders; real datasets have a handful


def require(path: str, expected: str) -> None:
    if is_url(path):
        raise UsageError(f"Only dataset=folder, shards and parquet read from a bucket: copy {path} to a disk.")
    try:
        Path(path).stat()
    except OSError as error:
        raise UsageError(f"Cannot read dataset.path {path} ({error.strerror}): {expected}.") from None


def is_url(path: str) -> bool:
    return path.startswith("s3://")


def is_file(path: str) -> bool:
    return stamp(path) != MISSING and not Path(path).is_dir()


def require_path(dataset: str, path: str, expected: str) -> None:
    if not path:
        raise UsageError(f"dataset={dataset} needs dataset.path: {expected}.")
    require(path, expected)


def stamp(file: str | Path, within: int | None = None) -> Stamp:
    """Size first. Any write changes the ctime, which unlike the mtime cannot be set back.

    `within` is an open folder, which saves looking up the way to it for each of its files.
    """
    try:
        status = os.stat(file, dir_fd=within)
    except (OSError, ValueError):
        return MISSING
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def is_litter(name: str) -> bool:
    """Hidden, or left behind by an operating system or a notebook."""
    return name.startswith(".") or name.lower() in LITTER


def is_split(name: str) -> bool:
    return any(name.lower() in names for names in SPLIT_NAMES.values())


def words_in(name: str) -> list[str]:
    """In lower case, and apart even in `TrainImages` or `testset`."""
    apart = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub("(train|val|test)(set|data|images)(?![a-z])", r"\1 \2", apart))


def split_in(name: str) -> str | None:
    """The word in a longer name that tells its split: `train` in `instances_train2017`."""
    return next(filter(is_split, words_in(name)), None)


def phase_in(name: str) -> str | None:
    """That word in one spelling: `train`, `val` or `test`."""
    word = split_in(name)
    return word and next((phase for phase in ("train", "test") if word.startswith(phase)), "val")


def is_test(name: str | None) -> bool:
    return phase_in(name or "") == "test"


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


def listing(folder: Path, ours: Path) -> tuple[list[str], list[str]]:
    """The names of the folders and of the files in `folder`, through links, without litter or `ours`."""
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_file() or not os.path.exists(entry):  # noqa: PTH110 (a broken link, named later)
                    files.append(entry.name)
                elif entry.is_dir() and not (ours.exists() and ours.samefile(entry)):
                    folders.append(entry.name)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
    return sorted(folders), sorted(files)


def walk(folder: Path, ours: Path, above: frozenset[Path] = frozenset()) -> Iterator[tuple[Path, list[str]]]:
    """Each folder from `folder` down, with its files. A link that leads back up is not followed."""
    real = folder.resolve()
    if not any(ancestor.is_relative_to(real) for ancestor in above):
        if len(above) > MAX_DEPTH:
            raise UsageError(
                f"The folders in {folder.parents[MAX_DEPTH]} are nested more than {MAX_DEPTH} deep, which is the "
                "limit: move them out of dataset.path, or their files further up."
            )
        folders, files = listing(folder, ours)
        yield folder, files
        for name in folders:
            yield from walk(folder / name, ours, above | {real})


def state(tree: Iterable[tuple[Path, list[str]]]) -> str:
    """A hash of the names and stamps of all these files. Every run waits for it, so it uses all cores."""
    parts = ((folder, names[at : at + PART]) for folder, names in tree for at in range(0, len(names), PART))
    hashes = parallel_map(_state_of_part, parts, lambda part: CHUNK_BYTES * len(part[1]) // PART)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _state_of_part(part: tuple[Path, list[str]]) -> bytes:
    folder, names = str(part[0]), part[1]
    within = os.open(folder, os.O_RDONLY)
    try:
        return checksum((folder, names, [stamp(name, within) for name in names]))
    finally:
        os.close(within)


def checksum(values: tuple[Any, ...]) -> bytes:
    # Several times faster than JSON, and this version of the format writes equal values alike.
    return hashlib.sha256(marshal.dumps(values, 2)).digest()
