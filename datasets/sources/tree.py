"""A user's files as sources see them, whether they lie on a disk or in a bucket. Paths are whole, and are text."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, ClassVar, TypeVar

from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources import files
from loaderbench.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class Folder:
    """What a folder held when it was listed, in sorted order and without litter."""

    path: str
    files: list[str] = field(default_factory=list)
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @classmethod
    def holding(cls, path: str, paths: Iterable[str]) -> "Folder":
        """With these files. A path that ends in a slash stands for a folder."""
        top = cls(path)
        for found in paths:
            *parts, name = found[len(path) + 1 :].split("/")
            if len(parts) > files.MAX_DEPTH:
                raise UsageError(f"{found} is nested more than {files.MAX_DEPTH} deep, which is the limit.")
            if not any(map(files.is_litter, (*parts, name))):
                top.make(parts).files += [name] if name else []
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
        """Of all files, at any depth."""
        return (f"{folder.path}/{name}" for folder in self.walk() for name in folder.files)

    def make(self, parts: Iterable[str]) -> "Folder":
        folder = self
        for name in parts:
            folder = folder.folders.get(name) or folder.folders.setdefault(name, Folder(f"{folder.path}/{name}"))
        return folder


class Tree(ABC):
    is_remote: ClassVar[bool] = False

    @abstractmethod
    def folder(self, path: str) -> Folder | None:
        """None if there is no such folder."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def glob(self, pattern: str) -> list[str]: ...

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def state(self, listed: Iterable[tuple[str, list[str]]]) -> str:
        """A hash that changes with any of these folders' files."""

    @abstractmethod
    def open(self, path: str, read_ahead: bool = False) -> IO[bytes]:
        """It can seek. `read_ahead` suits many small reads from the start onwards."""

    @abstractmethod
    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """In parallel and in order, for a function that reads a file."""

    def for_path(self, path: str) -> "Tree":
        """The tree that has it: the labels of data in a bucket may lie on the disk."""
        return self if files.is_url(path) == self.is_remote else Disk(Path(os.devnull))

    def read(self, path: str) -> bytes:
        with self.open(path) as stream:
            return stream.read()

    def state_of(self, paths: Sequence[str]) -> str:
        return self.state((folder or "/", [name]) for folder, _, name in (path.rpartition("/") for path in paths))


@dataclass(frozen=True)
class Disk(Tree):
    data_dir: Path  # which is no part of the data, even if it lies within

    def folder(self, path: str) -> Folder | None:
        if not Path(path).is_dir():
            return None
        if self.data_dir.resolve() == Path(path).resolve():
            raise UsageError(f"Prepared data would be taken for a part of {path}: set data_dir to another place.")
        top = Folder(path)
        for folder, names in files.walk(Path(path), self.data_dir):
            top.make(folder.relative_to(path).parts).files = names
        return top

    def is_file(self, path: str) -> bool:
        return files.is_file(path)

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207 (pathlib takes no absolute pattern)

    def size(self, path: str) -> int:
        return files.stamp(path)[0]

    def state(self, listed: Iterable[tuple[str, list[str]]]) -> str:
        return files.state((Path(folder), names) for folder, names in listed)

    def open(self, path: str, read_ahead: bool = False) -> IO[bytes]:
        return Path(path).open("rb")

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        return parallel_map(function, items, lambda _: 2**30)  # one at a time, as each is a whole shard
