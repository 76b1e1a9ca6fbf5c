"""Keeps the user's files safe: from the script that is being stopped (`FileGuard`), and from the race (the sandbox).

A pre-existing file is one that was there before the command. This code runs within every `open`, so it uses `os.path`,
which is several times as quick as `pathlib`.
"""

import ctypes
import mmap
import os
import shutil
import struct
import sys
import tempfile
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from loaderbench.profile.recorder import file_ops
from loaderbench.profile.recorder.channel import Journal
from loaderbench.profile.recorder.file_ops import (
    APPEND,
    CREATE,
    DELETE,
    EDIT,
    FILL,
    MOVE,
    OVERWRITE,
    REPLACE,
    RUN,
    SHARE,
    UPLOAD,
    FileOp,
    MemoryMap,
)

# Not guarded: Python, multiprocessing and the compilers replace files there at will, and rebuild what is missing.
_CACHES = ("/__pycache__", "/pymp-", "/torchinductor_", "/.triton/", "/torch_extensions/")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTHONPYCACHEPREFIX")
_LOCKS = (".lock", ".pid")
_MOST_CREATED = 10_000  # new files that are remembered for each thread
_HEARTBEAT_BYTES = 2**16
_LARGEST_EDITED_BYTES = 2**28  # a larger file that is opened for update, such as a mapped dataset, is not backed up


def resolved(op: FileOp) -> FileOp | None:
    """The operation with absolute paths, or None if it touches nothing that could be lost."""
    if op.verb in (UPLOAD, RUN, SHARE):
        return op
    # Writing follows a symlink, while deleting and moving act on the link itself.
    path = os.path.realpath(op.path) if op.verb in (OVERWRITE, EDIT, APPEND, FILL) else _unfollowed(op.path)
    caches = tuple(os.path.join(os.path.realpath(os.environ[name]), "") for name in _CACHE_VARIABLES if os.getenv(name))
    if path.startswith(("/proc/", "/sys/", "/memfd:", *caches)) or any(part in path for part in _CACHES):
        return None
    if op.verb in (DELETE, MOVE):
        return FileOp(op.verb, path, op.target and _unfollowed(op.target)) if os.path.lexists(path) else None
    has_no_effect = op.verb != FILL and os.path.lexists(path) and (op.verb == CREATE or not os.path.isfile(path))
    return None if has_no_effect else FileOp(op.verb, path)


def _unfollowed(path: str) -> str:
    """`realpath`, except that a symlink in the last place is not followed."""
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _files_in(path: str) -> Iterator[str]:
    """The files beneath a folder, or the path itself if it is a file or a symlink."""
    if os.path.islink(path) or os.path.isfile(path):
        yield path
    else:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


class FileGuard:
    """Tracks what one process does to files. A file counts as pre-existing unless the journal says the job wrote it."""

    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder)
        self.opened: set[str] = set()  # the paths that this process has opened for writing
        self._edited: set[str] = set()  # those of them that are pre-existing, and are written in place
        # The rest are by thread.
        self.step_began: dict[int, float] = {}
        self.recent: defaultdict[int, Counter[str]] = defaultdict(Counter)  # operations on each path, in this step
        self._deleting: set[int] = set()  # their latest operation was a deletion
        self._created: defaultdict[int, deque[tuple[float, str]]] = defaultdict(lambda: deque(maxlen=_MOST_CREATED))

    def at_risk(self, op: FileOp) -> list[FileOp]:
        """What the operation would do to pre-existing files. Of a bucket or another program, the worst is assumed."""
        if op.verb in (UPLOAD, RUN):
            return [op]
        if op.verb in (OVERWRITE, EDIT, FILL):  # an empty file, such as a lock, has nothing to lose
            verb = EDIT if op.verb == EDIT else OVERWRITE
            return [FileOp(verb, path) for path in self._pre_existing(op.path) if os.path.getsize(path)]
        replaced = [FileOp(REPLACE, path) for path in self._pre_existing(op.target)] if op.target else []
        return replaced + [FileOp(op.verb, path) for path in self._pre_existing(op.path) if op.verb in (DELETE, MOVE)]

    def _pre_existing(self, path: str) -> list[str]:
        if not (files := list(_files_in(path))):
            return []
        entries = self._journal.entries()  # read after the listing, since a rank writes its entry before its file
        return [file for file in files if entries.get(file) not in (Journal.OWN, Journal.TRANSIENT)]

    def open_in_place(self) -> FileOp | None:
        """A pre-existing file that is still open or mapped for writing. Writes to it raise no event to intercept."""
        if not self._edited:
            return None
        writable = file_ops.open_for_writing() | {each.path for each in file_ops.writable_maps()}
        return next((FileOp(EDIT, path) for path in sorted(self._edited & writable)), None)

    def record(self, op: FileOp, may_be_save: bool, in_loader: bool) -> None:
        """Records an operation that is about to be done.

        Args:
            op: With absolute paths.
            may_be_save: Whether a stop has to wait for the thread that does it.
            in_loader: Whether the dataset does it. Its files are never removed as part of a checkpoint.
        """
        is_new = not os.path.lexists(op.target or op.path)
        if op.verb == SHARE or (op.verb == CREATE and op.path.endswith(_LOCKS)):
            if is_new:
                self._journal.add(op.path, Journal.TRANSIENT)
            return
        if op.verb in (DELETE, MOVE):
            self._record_removal(op)
        elif op.verb != RUN:
            self._record_write(op, is_new)
        if may_be_save and op.verb != APPEND:
            thread = threading.get_ident()
            self.recent[thread].update(filter(None, (op.path, op.target)))
            self._deleting.add(thread) if op.verb == DELETE else self._deleting.discard(thread)
            if is_new and op.verb not in (UPLOAD, RUN) and not in_loader:
                self._created[thread].append((time.monotonic(), op.target or op.path))

    def _record_removal(self, op: FileOp) -> None:
        pre_existing = set(self._pre_existing(op.path))
        for file in _files_in(op.path):
            if op.verb == MOVE:
                state = Journal.CHANGED if file in pre_existing else Journal.OWN
                self._journal.add(op.target + file.removeprefix(op.path), state)
            if file in pre_existing:
                self._journal.add(file, Journal.DELETED)

    def _record_write(self, op: FileOp, is_new: bool) -> None:
        state = self._journal.entries().get(op.path)
        wanted = Journal.OWN if is_new or op.verb == OVERWRITE or state == Journal.OWN else Journal.CHANGED
        if state not in (wanted, Journal.TRANSIENT):
            self._journal.add(op.path, wanted)
        if op.verb == EDIT and self.at_risk(op):
            self._edited.add(op.path)
        self.opened.add(op.path)

    def record_temporary_folders(self) -> None:
        """Marks the folders of `TemporaryDirectory` for removal, since its exit hook will never run."""
        for finalizer in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
            is_temporary = getattr(finalizer.func, "__qualname__", "") == "TemporaryDirectory._cleanup"
            if is_temporary and self._journal.entries().get(path := os.path.realpath(finalizer.args[0])) == Journal.OWN:
                self._journal.add(path, Journal.TRANSIENT)

    def is_heartbeat(self, thread: int) -> bool:
        """Whether this thread only rewrites the same small files again and again. A stop does not wait for that."""
        paths = dict(self.recent.get(thread, {}))
        with suppress(OSError):
            is_small = all(os.path.getsize(path) < _HEARTBEAT_BYTES for path in paths if os.path.exists(path))
            return is_small and min(paths.values(), default=0) > 1 and thread not in self._deleting
        return False

    def begin_step(self) -> list[str]:
        """This thread starts a step, so its own saves are over. Returns the paths that it touched in the last step."""
        self.step_began[threading.get_ident()] = time.monotonic()
        return list(self.recent.pop(threading.get_ident(), ()))

    def undo_save(self, thread: int, since: float) -> None:
        """Removes a partial checkpoint: the job's own files that the thread has open, or has created since then."""
        unfinished = self.recent[thread].keys() & {file.path for file in file_ops.open_files()}
        for path in [*unfinished, *(path for at, path in reversed(self._created[thread]) if at >= since)]:
            with suppress(OSError):  # it has gone, or is a folder that another rank has still to empty
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                elif not self._pre_existing(path):
                    os.unlink(path)
                    if self._journal.entries().get(folder := os.path.dirname(path)) == Journal.OWN:
                        os.rmdir(folder)


def back_up(risk: FileOp, folder: str) -> None:
    """Keeps a copy of a pre-existing file that is about to be lost. Raises OSError if it cannot."""
    if risk.verb not in (OVERWRITE, EDIT, DELETE, REPLACE):
        return
    if risk.verb == EDIT and os.path.getsize(risk.path) > _LARGEST_EDITED_BYTES:
        raise OSError("it is too large")
    if os.path.lexists(copy := os.path.join(folder, risk.path.lstrip(os.sep))):
        return  # another rank has made it
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    if risk.verb in (DELETE, REPLACE):  # the contents stay as they are, so a hard link will do
        with suppress(OSError):  # the folder is on another file system
            os.link(risk.path, copy, follow_symlinks=False)
            return
    if 2 * os.lstat(risk.path).st_size > shutil.disk_usage(folder).free:
        raise OSError("there is no room for a copy")
    # Ranks may copy at once, and the first to finish goes on to truncate the file. So only its copy is kept.
    shutil.copy2(risk.path, partial := f"{copy}.{os.getpid()}", follow_symlinks=False)
    if os.path.lexists(copy):
        os.unlink(partial)
    else:
        os.replace(partial, copy)


# The race's sandbox. A candidate's settings may be wrong for the dataset, and so would be anything that it cached.

COULD_SPOIL = "which a race could spoil"  # ends every message of a `RaceWouldWrite`
# Left writable, since libraries need them even to read: LMDB's and SQLite's locks, semaphores, NCCL, CUDA and OpenMP.
_COORDINATION = ("lock.mdb", "-lock", ".lock", "-shm", "/dev/shm/sem.", "/dev/shm/torch_", "nccl", "cuda", "__KMP")
_MAP_FIXED, _MAP_NORESERVE, _PR_SET_NO_NEW_PRIVS = 0x10, 0x4000, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system calls
_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14  # and its access rights


class RaceWouldWrite(PermissionError):
    pass


def refuse_in_race(op: FileOp) -> None:
    """Raises for a change to any file outside the race's own temporary folders."""
    if op.verb not in (RUN, SHARE) and (found := resolved(op)):
        raise RaceWouldWrite(f"the dataset writes {found.path}, {COULD_SPOIL}")


@cache
def enter_sandbox(folder: Path) -> None:
    """Closes the ways of writing that raise no audit event, for this thread and the processes that it starts."""
    tempfile.tempdir = tempfile.tempdir or str(folder.parent)  # its own search writes a file, which is refused by now
    # multiprocessing's folder is made before TMPDIR gets longer, since a socket's path must be short.
    sockets = sys.modules["multiprocessing.util"].get_temp_dir()
    (temporary := folder / "tmp").mkdir(exist_ok=True)
    tempfile.tempdir = os.environ["TMPDIR"] = str(temporary)
    if sys.platform != "linux":
        return

    def is_data(path: str) -> bool:
        return not (path.startswith(str(folder)) or any(part in path for part in _COORDINATION))

    libc = ctypes.CDLL(None, use_errno=True)
    for mapped in file_ops.writable_maps():
        if is_data(mapped.path):
            _map_privately(libc, mapped)
    for file in file_ops.open_files():
        if file.access == os.O_WRONLY and is_data(file.path):
            file.reopen(os.devnull, os.O_WRONLY)
        elif file.access == os.O_RDWR and is_data(file.path):
            file.reopen(file.path, os.O_RDONLY)
    _landlock(libc, [str(folder), sockets, "/dev", "/proc"])


def _map_privately(libc: Any, mapped: MemoryMap) -> None:
    """Maps the file again at the same address, copy-on-write, so that writes stay in this process."""
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    with open(mapped.path, "rb") as file:
        if libc.mmap(mapped.address, mapped.length, access, flags, file.fileno(), mapped.offset) != mapped.address:
            raise RaceWouldWrite(f"the script has mapped {mapped.path} for writing, {COULD_SPOIL}")


def _landlock(libc: Any, writable: list[str]) -> None:
    """From Linux 5.13 on, has the kernel refuse other writes, also those of C code and of programs such as FFmpeg."""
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
