"""A user's objects in S3. Nothing here does more than list and read."""

import hashlib
import io
import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from typing import IO, Any, TypeVar, cast

from loaderbench.console import progress
from loaderbench.datasets.location import ArchivedError, Location, S3Access, S3File, split_url
from loaderbench.datasets.sources import patterns
from loaderbench.datasets.sources.tree import Folder, Tree, checksum
from loaderbench.errors import UsageError
from loaderbench.formatting import counted

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

BUCKET_NAME = r"[A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9]"
UPLOADED = re.compile(r"-[0-9a-f]{16}-[0-9a-f]{8}(/|\.complete$)")  # in the keys of the copies that we upload
ARCHIVES = ("GLACIER", "DEEP_ARCHIVE")  # GLACIER_IR is read like any other class
THREADS = 16
SMALLEST_BLOCK, LARGEST_BLOCK = 2**14, 2**22
KEPT_BYTES = 2**27  # the first ranges are kept, since shards are read for their labels and again for their samples


def bucket_and_key(path: str) -> tuple[str, str]:
    """Of a `dataset.path`, which is checked."""
    bucket, key = split_url(path)
    if not re.fullmatch(BUCKET_NAME, bucket):
        raise UsageError(
            "dataset.path must look like s3://bucket/prefix, with no login or pattern in the bucket's name."
        )
    return bucket, key


def list_objects(
    access: S3Access, folder: str, is_deep: bool = True, **options: Any
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The URL and the listing's entry of each object in `s3://bucket/folder`."""
    bucket, prefix = bucket_and_key(f"{folder}/")  # a directory bucket lists only prefixes that end in a slash
    lister = access.client().get_paginator("list_objects_v2")
    for page in lister.paginate(Bucket=bucket, Prefix=prefix, **({} if is_deep else {"Delimiter": "/"}), **options):
        for entry in page.get("Contents", ()):
            yield f"s3://{bucket}/{entry['Key']}", entry


def is_archived(entry: dict[str, Any]) -> bool:
    """Whether a listing shows that the object must be restored. It does not show Intelligent-Tiering's archives."""
    return entry.get("StorageClass") in ARCHIVES and not entry.get("RestoreStatus", {}).get("RestoreExpiryDate")


class Bucket(Tree):
    is_remote = True

    def __init__(self, access: S3Access) -> None:
        self.access = access
        self._objects: dict[str, tuple[int, str]] = {}  # size and ETag
        self._archived: set[str] = set()
        self._listed: dict[tuple[str, bool], list[str]] = {}
        self._kept: dict[tuple[str, int, int], bytes] = {}
        self._kept_bytes = 0

    def folder(self, path: str) -> Folder | None:
        top = Folder.from_paths(path, self._list(path, is_deep=True))
        return top if top.files or top.folders else None

    def is_file(self, path: str) -> bool:
        folder = path.rpartition("/")[0]
        if path not in self._objects and folder != "s3:/" and not patterns.is_pattern(folder):
            self._list(folder, is_deep=False)
        return path in self._objects

    def glob(self, pattern: str) -> list[str]:
        folder = patterns.fixed_folder(pattern)
        is_deep = "/" in pattern[len(folder) + 1 :] or "**" in pattern
        top = Folder.from_paths(folder, self._list(folder, is_deep) if patterns.is_pattern(pattern) else [])
        return sorted(path for path in patterns.matches(top, pattern) if isinstance(path, str))

    def size(self, path: str) -> int:
        if path not in self._objects:
            bucket, key = bucket_and_key(path)
            reply = self.access.client().head_object(Bucket=bucket, Key=key)
            self._objects[path] = reply["ContentLength"], reply["ETag"]
        return self._objects[path][0]

    def state(self, listed: Iterable[tuple[str, list[str]]]) -> str:
        state = hashlib.sha256(str(self.access.endpoint).encode())
        for folder, names in listed:
            state.update(checksum((folder, names, [self._objects[f"{folder}/{name}"] for name in names])))
        return state.hexdigest()

    def open(self, path: str, read_ahead: bool = False) -> IO[bytes]:
        size = self.size(path)
        if not read_ahead:
            return cast(IO[bytes], S3File(partial(self._read_range, path), size))
        block_at = lru_cache(1)(partial(self._read_range, path))

        def read_at(position: int, most: int) -> memoryview:
            # Blocks grow with the position, to a quarter of it at most, so that a short read fetches little.
            length = min(max((1 << position.bit_length()) // 8, SMALLEST_BLOCK), LARGEST_BLOCK)
            start = position - position % length
            return memoryview(block_at(start, min(length, size - start)))[position - start :][:most]

        return io.BufferedReader(S3File(read_at, size))

    def read(self, path: str) -> bytes:
        folder, _, name = path.rpartition("/")
        return Location(folder, self.access).read(name)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        pool, pending = ThreadPoolExecutor(THREADS), deque[Future[R]]()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * THREADS:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def require_readable(self, paths: Iterable[str]) -> None:
        if archived := [path for path in paths if path in self._archived] if self._archived else []:
            try:
                self._read_range(archived[0], 0, 1)  # some stores use these classes' names for readable objects
            except ArchivedError as error:
                raise UsageError(f"{error} The listing shows {counted(len(archived), 'such object')}.") from None

    def _read_range(self, path: str, start: int, length: int) -> bytes:
        if (data := self._kept.get((path, start, length))) is None:
            folder, _, name = path.rpartition("/")
            data = Location(folder, self.access).read_range(name, start, length)
            if self._kept_bytes + length <= KEPT_BYTES:
                self._kept[path, start, length] = data
                self._kept_bytes += length
        return data

    def _list(self, folder: str, is_deep: bool) -> list[str]:
        if (folder, is_deep) not in self._listed:
            found, has_archived = [], False
            with progress(f"Listing {folder}", None):
                for path, entry in list_objects(self.access, folder, is_deep):
                    found.append(path)
                    self._objects[path] = entry["Size"], entry.get("ETag") or str(entry["LastModified"])
                    has_archived |= is_archived(entry)
                if has_archived:  # directory buckets lack this option, so it is not in the first listing
                    again = list_objects(self.access, folder, is_deep, OptionalObjectAttributes=["RestoreStatus"])
                    self._archived.update(path for path, entry in again if is_archived(entry) and entry["Size"])
            theirs = self._listed[folder, is_deep] = [path for path in found if not UPLOADED.search(path, len(folder))]
            if ours := len(found) - len(theirs):
                log.warning("Left out %s objects in %s, which loaderbench once uploaded there.", f"{ours:,}", folder)
        return self._listed[folder, is_deep]
