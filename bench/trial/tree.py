"""A trial's tree of processes: what it costs, and how Linux lets us keep hold of it."""

import ctypes
import os
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STAT_FIELDS = 50  # after the name, up to the exit status


@dataclass(frozen=True)
class ResourceUsage:
    memory_mb: float = 0.0
    processes: int = 0
    threads: int = 0

    def peak_with(self, other: "ResourceUsage") -> "ResourceUsage":
        return ResourceUsage(*map(max, astuple(self), astuple(other)))


def own_tree() -> list[psutil.Process]:
    me = psutil.Process()
    return [me, *me.children(recursive=True)]


def resource_usage(processes: Iterable[psutil.Process]) -> ResourceUsage:
    """Memory is proportional: a page that several processes share counts once. Outside Linux it is their own pages."""
    memory = count = threads = 0
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                pages = process.memory_full_info()
                memory += getattr(pages, "pss", pages.uss)
                threads += process.num_threads()
                count += 1
    return ResourceUsage(memory / 1e6, count, threads)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Of these processes, and of the children that they have already waited for."""
    seconds = 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, so it can still be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def unreaped_signal(pid: int) -> int | None:
    """The signal that ended a process whose parent has not yet asked after it."""
    with suppress(OSError):
        state, *_, status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:_STAT_FIELDS]
        if state == b"Z":
            return int(status) & 0x7F or None
    return None


_LEAST_OWN_CORES = 0.5  # a trial that mostly waits loses nothing to them
_MOST_IDLE = 0.5  # with fewer idle, the two threads of a core begin to be shared


class CoreTimes(NamedTuple):
    """In seconds, summed over the cores that this process may run on."""

    cores: int
    total: float
    idle: float

    @classmethod
    def now(cls) -> "CoreTimes":
        every = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
        own = [times for core, times in enumerate(every) if core in allowed] or every
        return cls(len(own), sum(map(sum, own)), sum(times.idle + getattr(times, "iowait", 0) for times in own))


def contention(before: CoreTimes, after: CoreTimes, own_s: float) -> float:
    """The share of the cores' time that went to others, or 0 where that cannot have slowed the trial."""
    total, idle = max(after.total - before.total, 1e-9), after.idle - before.idle
    if own_s * after.cores / total < _LEAST_OWN_CORES or idle > _MOST_IDLE * total:
        return 0.0
    return max(0.0, 1 - (idle + own_s) / total)
