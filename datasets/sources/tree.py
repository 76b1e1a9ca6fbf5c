"""Listing, sizing and opening a user's files. `Disk` is here and `Bucket` in bucket.py. Paths are absolute strings."""

import glob
import hashlib
import marshal
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar

from loaderbench.datasets.parallel import CHUNK_BYTES, parallel_map
from loaderbench.errors import UsageError

T = TypeVar("T")
R = TypeVar("R")

LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db"}
MAX_DEPTH = 64  # of folders within folders; real datasets have a handful
PART = 5000  # files that are worth sending to another process

Stamp = tuple[int, int, int, int]
MISSING: Stamp = (0, 0, 0, 0)


def is_url(path: str) -> bool:
    return path.startswith("s3://")


def is_litter(name: str) -> bool:
    """Hidden, or left behind by an operating system or a notebook."""
    return name.startswith(".") or name.lower() in LITTER


def stamp(file: str | Path, dir_fd: int | None = None) -> Stamp:
    """A file's size, mtime, ctime and inode. Any write changes the ctime, which unlike the mtime cannot be set back."""
    try:
        status = os.stat(file, dir_fd=dir_fd)
    except (OSError, ValueError):
        return MISSING
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def checksum(values: tuple[Any, ...]) -> bytes:
    # marshal is several times faster than JSON, and its version 2 writes equal values alike.
    return hashlib.sha256(marshal.dumps(values, 2)).digest()


@dataclass(eq=False)
class Folder:
    """What a folder held when it was listed, in sorted order and without litter."""

    path: str
    files: list[str] = field(default_factory=list)
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @classmethod
    def from_paths(cls, path: str, paths: Iterable[str]) -> "Folder":
        """The folder `path` with these files beneath it. A path that ends in a slash stands for a folder."""
        top = cls(path)
        for found in paths:
            *parts, name = found[len(path) + 1 :].split("/")
            if len(parts) > MAX_DEPTH:
                raise UsageError(f"{found} is nested more than {MAX_DEPTH} deep, which is the limit.")
            if not any(map(is_litter, (*parts, name))):
                top._make(parts).files += [name] if name else []
        for folder in top.walk():
            folder.files.sort()
            folder.folders = dict(sorted(folder.folders.items()))
        return top

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def paths(self) -> Iterator[str]:
        """The paths of all files, at any depth."""
        return (f"{folder.path}/{name}" for folder in self.walk() for name in folder.files)

    def _make(self, parts: Iterable[str]) -> "Folder":
        folder = self
        for name in parts:
            folder = folder.folders.get(name) or folder.folders.setdefault(name, Folder(f"{folder.path}/{name}"))
        return folder


class Tree(ABC):
    """The place where a user's files lie, so that a source reads a disk and a bucket with the same code."""

    is_remote: ClassVar[bool] = False

    @abstractmethod
    def folder(self, path: str) -> Folder | None:
        """All that lies beneath `path`, or None if there is no such folder."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """The files that match, sorted."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def state(self, listed: Iterable[tuple[str, list[str]]]) -> str:
        """A hash that changes with any of these files, which are given as folders and the names in each."""

    @abstractmethod
    def open(self, path: str, read_ahead: bool = False) -> IO[bytes]:
        """A seekable file. `read_ahead` suits many small reads from the start onwards."""

    @abstractmethod
    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """In parallel and in order, for a function that reads a file."""

    def require_readable(self, paths: Iterable[str]) -> None:  # noqa: B027 (a disk archives nothing)
        """Refuse at once if the listing shows that any of these files is archived."""

    def for_path(self, path: str) -> "Tree":
        """The tree that has `path`: the labels of data in a bucket may lie on the disk."""
        return self if is_url(path) == self.is_remote else Disk()

    def read(self, path: str) -> bytes:
        with self.open(path) as stream:
            return stream.read()

    def state_of(self, paths: Iterable[str]) -> str:
        """`state`, for whole paths."""
        by_folder = groupby((path.rpartition("/") for path in paths), lambda parts: parts[0])
        return self.state((folder or "/", [name for *_, name in own]) for folder, own in by_folder)


@dataclass(frozen=True)
class Disk(Tree):
    data_dir: Path | None = None  # left out of listings, since it may lie within the user's data

    def folder(self, path: str) -> Folder | None:
        if not Path(path).is_dir():
            return None
        if self.data_dir and self.data_dir.resolve() == Path(path).resolve():
            raise UsageError(f"Prepared data would be taken for a part of {path}: set data_dir to another place.")
        return self._walk(path, {Path(path).resolve()})

    def listing(self, path: str | Path) -> tuple[list[str], list[str]]:
        """The names of the folders and of the files directly in `path`, sorted. Links are followed."""
        folders, files = [], []
        data_dir = self.data_dir if self.data_dir and self.data_dir.exists() else None
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if is_litter(entry.name):
                        continue
                    # A broken link counts as a file, so that it is named when it cannot be read.
                    if entry.is_file() or not os.path.exists(entry):  # noqa: PTH110
                        files.append(entry.name)
                    elif entry.is_dir() and not (data_dir and data_dir.samefile(entry)):
                        folders.append(entry.name)
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
        return sorted(folders), sorted(files)

    def is_file(self, path: str) -> bool:
        return stamp(path) != MISSING and not Path(path).is_dir()

    def glob(self, pattern: str) -> list[str]:
        found = glob.glob(pattern, recursive=True)  # noqa: PTH207 (pathlib takes no absolute pattern)
        return sorted(path for path in found if not Path(path).is_dir())

    def size(self, path: str) -> int:
        return stamp(path)[0]

    def state(self, listed: Iterable[tuple[str, list[str]]]) -> str:
        """Every run waits for this, so it uses all cores."""
        parts = ((folder, names[at : at + PART]) for folder, names in listed for at in range(0, len(names), PART))
        hashes = parallel_map(_state_of_part, parts, lambda part: CHUNK_BYTES * len(part[1]) // PART)
        return hashlib.sha256(b"".join(hashes)).hexdigest()

    def open(self, path: str, read_ahead: bool = False) -> IO[bytes]:
        return Path(path).open("rb")

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        return parallel_map(function, items)

    def _walk(self, path: str, ancestors: set[Path]) -> Folder:
        """`ancestors` are the real paths from the top down to `path`. A link that leads back up is not followed."""
        if len(ancestors) > MAX_DEPTH + 1:
            raise UsageError(
                f"The folders in {Path(path).parents[MAX_DEPTH]} are nested more than {MAX_DEPTH} deep, which is the "
                "limit: move them out of dataset.path, or their files further up."
            )
        names, files = self.listing(path)
        folder = Folder(path, files)
        for name in names:
            real = Path(path, name).resolve()
            if not any(ancestor.is_relative_to(real) for ancestor in ancestors):
                folder.folders[name] = self._walk(f"{path}/{name}", ancestors | {real})
        return folder


def _state_of_part(part: tuple[str, list[str]]) -> bytes:
    folder, names = str(Path(part[0])), part[1]
    try:
        dir_fd = os.open(folder, os.O_RDONLY)  # saves resolving the folder's path for each file
    except OSError:
        return checksum((folder, names, [stamp(f"{folder}/{name}") for name in names]))
    try:
        return checksum((folder, names, [stamp(name, dir_fd) for name in names]))
    finally:
        os.close(dir_fd)
