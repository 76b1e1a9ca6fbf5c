"""The memory in which things are kept. It has no name, so the kernel frees it however the job ends."""

import fcntl
import hashlib
import importlib
import io
import os
import pickle
import socket
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import torch

from loaderbench.cgroups import memory_limits

_END, _LIMIT, _SLOTS, _DROPPED, _NEXT_CHECK = range(5)  # the header's fields. A hash table follows, and then the values
_FIELD, _PLACE = struct.Struct("q"), struct.Struct("qq")
_TABLE, _DIGEST, _SLOT, _WINDOW = 64, 16, 32, 16  # in bytes, but a key is looked for in a window of so many slots
_CHECK_SHARE = 0.02  # of one core, for comparing kept values with fresh ones
_SOONEST_CHECK_NS = 200_000_000
_SPARE_SHARE = 0.05  # of the job's memory. With less free, what was kept is given back


def job_memory() -> tuple[int, int]:
    """The bytes that this job may use, and how many of them are free."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = total // 2
    with suppress(OSError):  # not Linux
        free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    for limit, held in memory_limits():
        total, free = min(total, limit), min(free, limit - held)
    return total, max(0, free)


def room_to_keep(memory_mb: float | None) -> int:
    half = job_memory()[1] // 2
    return half if memory_mb is None else min(round(memory_mb * 1e6), 2 * half)


class Store:
    """Bytes by key, for all processes that have its descriptor. A value is written once, and every read is a copy.

    Args:
        descriptor: Of a file that `create` has set up.
        tell: Is given the reason if the store is dropped.
    """

    def __init__(self, descriptor: int, tell: Callable[[str], object]) -> None:
        self._descriptor, self._tell, self._lock = descriptor, tell, threading.Lock()
        self._slots = self._read(_SLOTS)

    @classmethod
    def create(cls, entries: int, limit: int, tell: Callable[[str], object]) -> "Store":
        """For about so many entries, in at most `limit` bytes."""
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("kept-samples")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        slots = max(1, min(4 * entries, limit // 4 // _SLOT))
        end = _TABLE + (slots + _WINDOW) * _SLOT
        os.ftruncate(descriptor, end)
        os.pwrite(descriptor, struct.pack("qqq", end, limit, slots), 0)
        return cls(descriptor, tell)

    @classmethod
    def for_host(cls, entries: int, limit: int, tell: Callable[[str], object]) -> "Store":
        """One store for all ranks on this host, since each rank gets other samples in each epoch."""
        distributed = torch.distributed
        if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
            return cls.create(entries, limit // int(os.environ.get("LOCAL_WORLD_SIZE") or 1), tell)
        own = cls.create(entries * int(os.environ.get("LOCAL_WORLD_SIZE") or distributed.get_world_size()), limit, tell)
        offer = f"/proc/{os.getpid()}/fd/{own._descriptor} {os.fstat(own._descriptor).st_ino}"
        key = f"kept-samples/{socket.gethostname()}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        # The first rank to get here wins. No collective is used, since other ranks may never come.
        first = distributed.distributed_c10d._get_default_store().compare_set(key, "", offer).decode()
        if first == offer:
            return own
        path, inode = first.split()
        with suppress(OSError):
            if Path(path).stat().st_ino == int(inode):
                shared = cls(os.open(path, os.O_RDWR), tell)
                own.close()
                return shared
        own.drop("this rank cannot reach the memory of the others")
        return own

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets the descriptor. Any other copy of the loader keeps nothing."""
        if context.get_spawning_popen():
            return _reopened, (reduction.DupFd(self._descriptor), self._tell)
        return Store.create, (0, 0, self._tell)

    @property
    def size(self) -> int:
        """The bytes of the values."""
        return self._read(_END) - _TABLE - (self._slots + _WINDOW) * _SLOT

    @property
    def is_full(self) -> bool:
        return self._read(_END) >= self._read(_LIMIT)

    @property
    def is_dropped(self) -> bool:
        return bool(self._read(_DROPPED))

    def get(self, key: str) -> bytes | None:
        digest, _, window = self._look_up(key)
        if (at := window.find(digest)) % _SLOT:  # -1 too
            return None
        offset, length = _PLACE.unpack_from(window, at + _DIGEST)
        value = os.pread(self._descriptor, length, offset)
        return value if len(value) == length and not self.is_dropped else None

    def put(self, key: str, value: bytes) -> None:
        with self._locked():
            digest, start, window = self._look_up(key)
            free = [at for at in range(0, len(window), _SLOT) if not any(window[at : at + _DIGEST])]
            if digest in window or not free or self.is_dropped:
                return
            offset = self._read(_END)
            try:
                fits = offset + len(value) <= self._read(_LIMIT)
                fits = fits and os.pwrite(self._descriptor, value, offset) == len(value)
            except OSError:  # a limit on memory or on a file's size
                fits = False
            if not fits:
                self.stop_growing()
                return
            self._write(_END, offset + len(value))
            # The digest comes last, so that a reader needs no lock.
            os.pwrite(self._descriptor, _PLACE.pack(offset, len(value)), start + free[0] + _DIGEST)
            os.pwrite(self._descriptor, digest, start + free[0])

    def stop_growing(self) -> None:
        self._write(_LIMIT, 0)

    def check(self, is_right: Callable[[], bool], reason: str) -> None:
        """Called for each use. From time to time it asks `is_right`, and drops everything if that says no."""
        if (began := time.monotonic_ns()) < self._read(_NEXT_CHECK):
            return
        self._write(_NEXT_CHECK, began + _SOONEST_CHECK_NS)
        total, free = job_memory()
        if free < _SPARE_SHARE * total:
            self.drop("the job is running out of memory")
        elif not is_right():
            self.drop(reason)
        pause = max(_SOONEST_CHECK_NS, round((time.monotonic_ns() - began) / _CHECK_SHARE))
        self._write(_NEXT_CHECK, began + pause)

    def drop(self, reason: str) -> None:
        """Frees the memory for good, in every process."""
        with self._locked():
            if self.is_dropped:
                return
            self._write(_DROPPED, 1)
            os.ftruncate(self._descriptor, _TABLE)
        self._tell(f"What was kept is dropped, since {reason}. Every sample is loaded afresh from here on.")

    def close(self) -> None:
        os.close(self._descriptor)

    def _look_up(self, key: str) -> tuple[bytes, int, bytes]:
        """The key's digest, and the offset and the bytes of the slots in which it may be."""
        digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=_DIGEST).digest()
        start = _TABLE + int.from_bytes(digest, "little") % self._slots * _SLOT
        return digest, start, os.pread(self._descriptor, _WINDOW * _SLOT, start)

    def _read(self, field: int) -> int:
        return int(_FIELD.unpack(os.pread(self._descriptor, _FIELD.size, field * _FIELD.size))[0])

    def _write(self, field: int, value: int) -> None:
        os.pwrite(self._descriptor, _FIELD.pack(value), field * _FIELD.size)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)  # the kernel releases it if this process is killed
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _reopened(descriptor: Any, tell: Callable[[str], object]) -> Store:
    return Store(descriptor.detach(), tell)


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """torch's own pickling is slow, and would take along all of the tensor that a sample is a slice of."""
        if type(value).__name__ == "Image" and type(value).__module__ == "PIL.Image" and value.mode == "RGB":
            return _picture, (value.size, [value.tobytes("raw", band) for band in "RGB"], value.info)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if type(value) is not torch.Tensor:  # such as torchvision's Image
            return torch.Tensor.as_subclass, (value.as_subclass(torch.Tensor), type(value)), vars(value) or None
        if value.dtype == torch.bfloat16:  # which NumPy lacks
            return torch.Tensor.bfloat16, (value.float(),)
        return torch.from_numpy, (value.numpy(),)


def _picture(size: tuple[int, int], planes: list[bytes], info: dict[str, Any]) -> Any:
    """Pillow joins planes nearly twice as fast as it unpacks pixels."""
    pillow = importlib.import_module("PIL.Image")
    picture = pillow.merge("RGB", [pillow.frombuffer("L", size, plane, "raw", "L", 0, 1) for plane in planes])
    picture.info = info
    return picture


def frozen(value: Any) -> bytes:
    """A pickle that is the same for equal values, so that a fresh one can be compared with a kept one."""
    pickler = _ValuePickler(buffer := io.BytesIO(), protocol=5)
    pickler.fast = True  # no memo, which depends on the identity of objects
    pickler.dump(value)
    return buffer.getvalue()
