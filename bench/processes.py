"""Process trees: starting them, listing them, what they use, and ending them with nothing left behind."""

import ctypes
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PROCESS_CLOCK, _THREAD_CLOCK = 2, 6  # the low bits of Linux's ids for CPU clocks, as clock_getcpuclockid makes them
_STAT_FIELDS = 50  # of /proc/PID/stat, after the name and up to the exit status
_STOPPING_S, _DYING_S = 1.0, 10.0  # how long a signal may take to act
_AT_REST = {b"T", b"t", b"Z", b"X"}  # stopped or ended; a thread that only waits for a lock may yet fork
# A subshell waits for our end of the pipe to close, and then kills its group. The program takes the shell's place.
_UNTIL_INPUT_CLOSES = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'


def start_daemon(command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Start a program in a session of its own, which ends when this process does, kill -9 included.

    End it sooner with `end_session`. `options` are `Popen`'s, except for `stdin`.
    """
    guarded = ["/bin/sh", "-c", _UNTIL_INPUT_CLOSES, "sh", *command]
    return subprocess.Popen(guarded, stdin=subprocess.PIPE, start_new_session=True, **options)


def free_port() -> int:
    """On loopback, for a child to listen on. For a minute the kernel gives it to nobody who asks for any free port.

    A closed connection holds it in TIME_WAIT, which is no obstacle to a server that names it and sets SO_REUSEADDR.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # the side that closes first is the one that waits
        return int(listener.getsockname()[1])


def die_with_parent(parent: int) -> None:
    """For a fork of `parent`, which cannot wait for a pipe as a daemon does: its siblings hold the other end open."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    else:
        threading.Thread(target=_exit_without, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _exit_without(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, so it can still be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def tree(root: int | None = None) -> list[psutil.Process]:
    """A process, by default this one, and then all beneath it. Empty if it is gone."""
    with suppress(psutil.Error):
        process = psutil.Process(root)
        return [process, *process.children(recursive=True)]
    return []


def find(pids: Iterable[int]) -> list[psutil.Process]:
    """Those of them that still exist."""
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def is_running(process: psutil.Process) -> bool:
    """One that is stopped counts, and a zombie does not."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def can_list_quickly() -> bool:
    return Path(f"/proc/self/task/{os.getpid()}/children").exists()


def descendants(without: Collection[int] = ()) -> Iterator[int]:
    """The pids beneath this process, less the branches `without`. Needs `can_list_quickly`.

    psutil reads every process of the host to find children, which is too slow between time slices.
    """
    parents = [os.getpid()]
    for parent in parents:
        for child in (int(pid) for text in thread_files(parent, "children") for pid in text.split()):
            if child not in without:
                yield child
                parents.append(child)


def children() -> Iterable[int]:
    """The pids beneath this process, by the quickest way that the system has."""
    return descendants() if can_list_quickly() else [process.pid for process in tree()[1:]]


def thread_ids() -> set[int]:
    """Of this process, native threads included. Empty outside Linux."""
    with suppress(OSError):
        return set(map(int, os.listdir("/proc/self/task")))  # noqa: PTH208  # pathlib would take as long as the listing
    return set()


def thread_files(pid: int, name: str) -> Iterator[bytes]:
    """That file of /proc, for each thread of a process. Nothing if it has ended, or outside Linux."""
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208  # pathlib would take as long as the reading
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                yield file.read()


def thread_states(pids: Iterable[int]) -> set[bytes]:
    """The kernel's letters, such as R for running and D for waiting on a disk."""
    return {stat.rpartition(b")")[2][1:2] for pid in pids for stat in thread_files(pid, "stat")}


def unreaped_signal(pid: int) -> int | None:
    """The signal that ended a process whose parent has not yet waited for it."""
    with suppress(OSError):
        state, *_, status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:_STAT_FIELDS]
        if state == b"Z":
            return int(status) & 0x7F or None
    return None


@dataclass(frozen=True)
class ResourceUsage:
    memory_mb: float = 0.0
    processes: int = 0
    threads: int = 0

    def peak_with(self, other: "ResourceUsage") -> "ResourceUsage":
        return ResourceUsage(*map(max, astuple(self), astuple(other)))


def resource_usage(processes: Iterable[psutil.Process]) -> ResourceUsage:
    """Memory is proportional: a page that several processes share counts once. Outside Linux it is their own pages."""
    memory = count = threads = 0
    for process in filter(is_running, processes):
        with suppress(psutil.Error):
            pages = process.memory_full_info()
            memory += getattr(pages, "pss", pages.uss)
            threads += process.num_threads()
            count += 1
    return ResourceUsage(memory / 1e6, count, threads)


def memory_by_kind(pid: int) -> dict[str, float]:
    """In MB, under the names of Linux's smaps_rollup, which psutil lacks. Empty if the process has ended."""
    with suppress(OSError):
        sizes = re.findall(r"(\w+): +(\d+) kB", Path(f"/proc/{pid}/smaps_rollup").read_text())
        return {name: int(size) * 1024 / 1e6 for name, size in sizes}
    return {}


def private_mb(process: psutil.Process) -> float:
    """The memory that is this process's alone, and no file's. 0 if it has ended.

    What it has read of a mapped file would look like a leak. Linux's totals count that as private, and as dirty too
    while the file is new or in /dev/shm, so each mapping is capped by its anonymous pages. psutil takes twice as long.
    """
    with suppress(OSError):
        maps = Path(f"/proc/{process.pid}/smaps").read_bytes()
        sizes = re.findall(rb"Private_Dirty: +(\d+)[^A]+Anonymous: +(\d+)", maps)
        return sum(min(int(private), int(anonymous)) for private, anonymous in sizes) * 1024 / 1e6
    with suppress(psutil.Error):  # not Linux
        return float(process.memory_full_info().uss / 1e6)
    return 0.0


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Of these processes, and of the children that they have already waited for."""
    return sum((own_cpu_seconds(process.pid) or 0) + waited_for_cpu_seconds(process.pid) for process in processes)


def own_cpu_seconds(pid: int) -> float | None:
    """Of all of a process's threads. None once it has been waited for. On Linux it is finer than /proc's 10 ms."""
    if sys.platform == "linux":
        with suppress(OSError):
            return time.clock_gettime(~pid << 3 | _PROCESS_CLOCK)
    with suppress(psutil.Error):
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    return None


def thread_cpu_seconds(thread: int) -> float | None:
    """Of one of `thread_ids`. None if it has ended."""
    with suppress(OSError):
        return time.clock_gettime(~thread << 3 | _THREAD_CLOCK)
    return None


def waited_for_cpu_seconds(pid: int) -> float:
    """Of the children that a process has waited for."""
    if pid == os.getpid():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime
    with suppress(psutil.Error):
        times = psutil.Process(pid).cpu_times()
        return float(times.children_user + times.children_system)
    return 0.0


def send(number: signal.Signals, pids: Iterable[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def freeze(members: Callable[[], Iterable[int]], signalled: Collection[int] = ()) -> list[int]:
    """Stop all that `members` lists, and return them with those that were `signalled` to stop already.

    A signal takes a moment, in which a process may finish a fork, so they are listed until none is new.
    """
    frozen, patience = list(signalled), time.monotonic() + _STOPPING_S
    while True:
        while thread_states(frozen) - _AT_REST and time.monotonic() < patience:
            time.sleep(0.0005)
        if not (new := [pid for pid in members() if pid not in frozen]):
            return frozen
        send(signal.SIGSTOP, new)
        frozen += new


def kill(processes: Collection[psutil.Process]) -> None:
    """Returns once they have ended. Their parents still have to wait for them."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    patience = time.monotonic() + _DYING_S
    while any(map(is_running, processes)) and time.monotonic() < patience:
        time.sleep(0.002)


def end_session(leader: subprocess.Popen[Any]) -> None:
    """Kill all that is left of a child that was started in a session of its own, and close its pipes."""
    patience = time.monotonic() + _DYING_S
    while (members := _session(leader.pid)) and time.monotonic() < patience:  # again, since one may have been forking
        kill(members)
    with suppress(BrokenPipeError), leader:
        leader.kill()


def _session(leader: int) -> list[psutil.Process]:
    pids = []
    for pid in filter(None, psutil.pids()):
        with suppress(OSError):
            pids += [pid] if os.getsid(pid) == leader else []
    return list(filter(is_running, find(pids)))
