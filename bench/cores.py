"""How much of the machine this process may use: a container or a Slurm job gets only what its cgroup allows."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from loaderbench.processes import cpu_seconds, tree

_PROCESS = Path("/proc/self")
# A limit, the bytes in use, and the entries of memory.stat for the cached files among them, under cgroup v2 and v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.high", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)
_LEAST_OWN_CORES = 0.5  # a trial that uses fewer mostly waits, and loses nothing to other programs
_MOST_IDLE = 0.5  # of the cores; with fewer idle, programs begin to share a core's two hardware threads


def usable_cores() -> int:
    """The cores that it may run on, within its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, max(1, round(quota / period)))
    return cores


def usable_memory() -> int:
    """The bytes that it may hold at most."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in _memory_limits())])


def available_memory() -> int:
    """The bytes that it could take now without swapping. Cached files count as free, since they give way."""
    return min([int(psutil.virtual_memory().available), *(max(0, limit - held) for limit, held in _memory_limits())])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit over this process, and the bytes that are held against it."""
    for group in _cgroups("memory"):
        for limit_file, usage_file, cached in _MEMORY_FILES:
            limit, held = None, 0
            with suppress(OSError, ValueError):
                limit = int((group / limit_file).read_text())
                held = int((group / usage_file).read_text())
                statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                held -= sum(int(statistics.get(name, 0)) for name in cached)
            if limit is not None:
                yield limit, max(0, held)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it. Slurm limits the job, some levels above a task."""
    try:
        memberships, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:  # not Linux
        return
    # Version 1 has a hierarchy for each controller. Version 2 has one for all, without a name.
    own = {name: path for names, path in re.findall(r"(?m)^\d+:(.*?):(.*)", memberships) for name in names.split(",")}
    for root, place, kind, options in re.findall(r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", mounts):
        name = "" if kind == "cgroup2" else controller
        if name in own and name in ("", *options.split(",")) and Path(own[name]).is_relative_to(root):
            group = Path(own[name]).relative_to(root)  # a container sees only its own part of the hierarchy
            yield from (place / level for level in (group, *group.parents))


class CoreShares(NamedTuple):
    """Where the cores' time went, each from 0 to 1."""

    own: float
    others: float  # to other programs
    idle: float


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

    def shares_since(self, before: "CoreTimes", own_s: float) -> CoreShares:
        """`own_s` is the CPU time that our own processes used between the two readings."""
        if (total := self.total - before.total) <= 0:  # both readings fell within one tick of the kernel's clock
            return CoreShares(0.0, 0.0, 1.0)
        own, idle = own_s / total, (self.idle - before.idle) / total
        return CoreShares(own, max(0.0, 1 - own - idle), idle)


class OtherPrograms:
    """Watches the CPU time that goes to programs outside this process's tree, from when it is made."""

    def __init__(self) -> None:
        self._cores, self._own_s = CoreTimes.now(), cpu_seconds(tree())

    def share(self, most_idle: float = _MOST_IDLE) -> float:
        """Their share of the cores' time so far. It is 0 with more idle than `most_idle`: they then slowed nothing."""
        shares = CoreTimes.now().shares_since(self._cores, cpu_seconds(tree()) - self._own_s)
        return shares.others if shares.idle < most_idle else 0.0


def others_share(seconds: float) -> float:
    """The share that other programs take while this one sleeps for so long."""
    others = OtherPrograms()
    time.sleep(seconds)
    return others.share(most_idle=1)


def contention(before: CoreTimes, after: CoreTimes, own_s: float) -> float:
    """The share of the cores' time that went to other programs, or 0 where that cannot have slowed the trial."""
    shares = after.shares_since(before, own_s)
    return 0.0 if shares.own * after.cores < _LEAST_OWN_CORES or shares.idle > _MOST_IDLE else shares.others
