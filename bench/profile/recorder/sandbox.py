"""The race writes nothing. Its settings may be wrong for the dataset, and so would be what that then saved."""

import ctypes
import mmap
import os
import struct
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from loaderbench.profile.recorder import descriptors, guard
from loaderbench.profile.recorder.acts import RUN, SHARE, Act

COULD_SPOIL = "which a race could spoil"
# Libraries coordinate through these, also when they only read: LMDB's and SQLite's locks, semaphores, NCCL and CUDA.
_COORDINATION = ("lock.mdb", "-lock", ".lock", "-shm", "/dev/shm/sem.", "/dev/shm/torch_", "nccl", "cuda", "__KMP")
_MAP_FIXED, _MAP_NORESERVE, _PR_SET_NO_NEW_PRIVS = 0x10, 0x4000, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14


class RaceWouldWrite(PermissionError):
    pass


def refuse(act: Act) -> None:
    """Raises for a change to any file outside the race's own temporary folders."""
    if act.verb not in (RUN, SHARE) and (found := guard.resolved(act)):
        raise RaceWouldWrite(f"the dataset writes {found.path}, {COULD_SPOIL}")


@cache
def seal(folder: Path) -> None:
    """Closes the ways of writing that raise no audit event, for this thread and the processes that it starts."""
    sockets = sys.modules["multiprocessing.util"].get_temp_dir()  # before TMPDIR grows: a socket's path must be short
    (temporary := folder / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
    if sys.platform != "linux":
        return

    def is_data(path: str) -> bool:
        return not (path.startswith(str(folder)) or any(part in path for part in _COORDINATION))

    libc = ctypes.CDLL(None, use_errno=True)
    for address, length, offset, path in descriptors.shared_mappings():
        if is_data(path):
            _map_privately(libc, address, length, offset, path)
    for file in descriptors.open_files():
        if file.access == os.O_WRONLY and is_data(file.path):
            file.reopen(os.devnull, os.O_WRONLY)
        elif file.access == os.O_RDWR and is_data(file.path):
            file.reopen(file.path, os.O_RDONLY)
    _confine(libc, [str(folder), sockets, "/dev", "/proc"])


def _map_privately(libc: Any, address: int, length: int, offset: int, path: str) -> None:
    """What is then written to that memory stays in this process."""
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    with Path(path).open("rb") as file:
        if libc.mmap(address, length, access, flags, file.fileno(), offset) != address:
            raise RaceWouldWrite(f"the script has mapped {path} for writing, {COULD_SPOIL}")


def _confine(libc: Any, writable: list[str]) -> None:
    """With Landlock (Linux 5.13), the kernel also refuses C code and other programs, such as a decoder's."""
    if (version := libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)) < 1:
        return
    rights = _WRITE_FILE | _REMOVE_FILE | _MAKE_FILE | (_TRUNCATE if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for path in writable:
        with suppress(OSError):
            descriptor = os.open(path, os.O_PATH)
            libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)
