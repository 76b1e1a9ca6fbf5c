"""Brings a folder's files into the page cache or out of it, and checks that it worked. Neither needs root."""

import ctypes
import mmap
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from loaderbench.cores import available_memory
from loaderbench.datasets.cache import file_sizes
from loaderbench.datasets.manifest import Manifest
from loaderbench.errors import Unavailable

SPOT_CHECKS = 256

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
MAP_FAILED = ctypes.c_void_p(-1).value
LOWEST_BIT = bytes(value & 1 for value in range(256))

File = tuple[str, int]  # path and size


def require_eviction() -> None:
    if not hasattr(os, "posix_fadvise"):
        raise Unavailable("cache=cold needs posix_fadvise, which this system lacks: use Linux, or cache=warm.")


class Pages:
    """`warm` and `evict` return the share of the pages that is then cached, or None if the system will not say."""

    def __init__(self, folder: Path, sizes: Mapping[str, int] | None = None) -> None:
        """By default all the files beneath the folder."""
        self.folder = folder
        self.files = [(f"{folder}/{name}", size) for name, size in (sizes or file_sizes(folder)).items() if size]
        self._was_warm = False

    @classmethod
    def in_place(cls, manifest: Manifest) -> "Pages":
        """Of the user's folder, only the files that are read."""
        origin = manifest.origin
        assert origin is not None
        if origin.shards:
            return cls(Path(origin.root), {key: Path(origin.root, key).stat().st_size for key in origin.shards})
        return cls(Path(origin.root), {manifest.key(id): size for id, size in enumerate(manifest.nbytes.tolist())})

    def warm(self) -> float | None:
        if (
            sum(size for _, size in self.files) >= available_memory()
        ):  # it cannot fit, and checking millions of files is slow
            return cached_share(self._spots())
        # Memory pressure evicts widely, so a spot check notices it at a fraction of the cost.
        if self._was_warm and cached_share(self._spots()) == 1:
            return 1.0
        share = cached_share(self.files)
        if share != 1:
            for path, _ in self.files:
                with _opened(path) as descriptor:
                    while os.read(descriptor, 2**20):
                        pass
            share = cached_share(self.files)
        self._was_warm = share == 1
        return share

    def evict(self) -> float | None:
        self._was_warm = False
        if (share := self._drop()) == 0:
            return share
        with _opened(str(self.folder)) as descriptor:
            libc.syncfs(descriptor)  # pages that are not yet on the disk cannot be dropped
        return self._drop()

    def _spots(self) -> list[File]:
        return random.sample(self.files, min(len(self.files), SPOT_CHECKS))

    def _drop(self) -> float | None:
        for path, _ in self.files:
            with _opened(path) as descriptor:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        return cached_share(self.files)


def cached_share(files: Sequence[File]) -> float | None:
    # Linux calls every page cached when asked about a file that one neither owns nor may write.
    if not files or not (Path(files[0][0]).stat().st_uid == os.geteuid() or os.access(files[0][0], os.W_OK)):
        return None
    cached = total = 0
    for path, size in files:
        flags = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
        with _opened(path) as descriptor:
            address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == MAP_FAILED:
            return None
        failed = libc.mincore(address, size, flags)
        libc.munmap(address, size)
        if failed:
            return None
        cached += flags.raw.translate(LOWEST_BIT).count(1)
        total += len(flags)
    return cached / total


@contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
