"""How much of the machine this process may use: a container or a Slurm job gets only what its cgroup allows."""

import os
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from loaderbench.cgroups import cgroup_folders, memory_limits
from loaderbench.processes import cpu_seconds, tree

_LEAST_OWN_CORES = 0.5  # a trial that uses fewer mostly waits, and loses nothing to other programs
_MOST_IDLE = 0.5  # of the cores; with fewer idle, programs begin to share a core's two hardware threads


def usable_cores() -> int:
    """The cores that it may run on, within its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    cores = min(cores, max(1, round(quota / period)))
    return cores


def usable_memory() -> int:
    """The bytes that it may hold at most."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _ in memory_limits())])


def available_memory() -> int:
    """The bytes that it could take now without swapping. Cached files count as free, since they give way."""
    return min([int(psutil.virtual_memory().available), *(max(0, limit - held) for limit, held in memory_limits())])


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
