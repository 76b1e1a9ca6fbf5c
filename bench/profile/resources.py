"""What the script's processes use of the machine, looked at from outside."""

import resource
import shutil
import statistics
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from loaderbench.cores import usable_cores, usable_memory
from loaderbench.profile.collector import Collector, Series
from loaderbench.trial.tree import CoreTimes, cpu_seconds, own_tree

_SOONEST_S = 0.25
_SHARE_AT_FIRST, _SHARE_LATER, _FIRST_S = 0.04, 0.004, 10  # of one core. Adding up a process's pages is slow


@dataclass
class Resources:
    cores: int
    memory_limit_mb: float
    cores_busy: float | None = None  # the median, while loaders ran
    others_share: float | None = None  # of the cores that the job may run on: the median that other programs took
    idle_share: float | None = None
    threads: int = 0  # these and the following are peaks
    shared_memory_mb: float | None = None  # of all on this machine
    shared_memory_limit_mb: float | None = None
    open_files: int = 0  # of the process that is nearest to its limit
    open_files_limit: int | None = None


@dataclass
class WorkerMemory:
    """The private memory of a worker, and of those that had its number before."""

    series: Series[tuple[float, float]] = field(default_factory=lambda: Series(lambda *two: max(two, key=_megabytes)))
    growth_mb: float = 0.0  # the most that one process gained, and still held at the next look
    _pid: int = 0
    _first_mb: float = 0.0
    _latest_mb: float = 0.0

    def add(self, pid: int, at_s: float, mb: float) -> None:
        if pid != self._pid:
            self._pid, self._first_mb, self._latest_mb = pid, mb, mb
        self.growth_mb, self._latest_mb = max(self.growth_mb, min(mb, self._latest_mb) - self._first_mb), mb
        self.series.add((at_s, mb))


def _megabytes(point: tuple[float, float]) -> float:
    return point[1]


class Monitor:
    def __init__(self, collector: Collector) -> None:
        self.resources = Resources(usable_cores(), usable_memory() / 1e6)
        self.memory: dict[str, dict[str, WorkerMemory]] = {}  # by recording and worker
        self._collector = collector
        self._first: float | None = None
        self._due, self._batches = 0.0, 0
        self._cpu: tuple[set[int], float, float] | None = None  # of which processes, when, and how much
        self._busy: deque[float] = deque(maxlen=1000)
        self._host: tuple[CoreTimes, float] | None = None  # and the CPU time of all our processes
        self._shares: deque[tuple[float, float]] = deque(maxlen=1000)  # others', and idle

    def update(self) -> None:
        now, spent = time.monotonic(), time.thread_time()
        if now < self._due or not self._collector.recordings:
            return
        self._first = self._first or now
        self._look(now)
        share = _SHARE_AT_FIRST if now < self._first + _FIRST_S else _SHARE_LATER
        self._due = now + max(_SOONEST_S, (time.thread_time() - spent) / share)

    def _look(self, now: float) -> None:
        recordings, found = self._collector.recordings.values(), self.resources
        ranks = _processes({recording.facts.pid for recording in recordings})
        workers = {}
        for recording in recordings:
            for worker, stages in recording.stages().items():
                for process in _processes({stages.pid} - ranks.keys()).values():
                    with suppress(psutil.Error):
                        if process.status() != psutil.STATUS_ZOMBIE and (pages := process.memory_full_info()).uss:
                            memory = self.memory.setdefault(recording.key, {}).setdefault(worker, WorkerMemory())
                            memory.add(process.pid, now - self._collector.began, pages.uss / 1e6)
                        workers[process.pid] = process
        everyone = [*ranks.values(), *workers.values()]
        self._count_handles(everyone)
        with suppress(OSError):  # not Linux
            total, used, _ = shutil.disk_usage("/dev/shm")
            found.shared_memory_mb = max(found.shared_memory_mb or 0, used / 1e6)
            found.shared_memory_limit_mb = total / 1e6
        cpu_s, batches = cpu_seconds(everyone), sum(recording.totals.batches for recording in recordings)
        if self._cpu and self._cpu[0] == ranks.keys() and batches > self._batches:
            self._busy.append(max(0.0, (cpu_s - self._cpu[2]) / (now - self._cpu[1])))
            found.cores_busy = min(found.cores, statistics.median(self._busy))
        self._look_at_host(batches > self._batches)
        self._cpu, self._batches = (set(ranks), now, cpu_s), batches

    def _look_at_host(self, has_loaded: bool) -> None:
        cores, own_s = CoreTimes.now(), cpu_seconds(own_tree())
        if self._host and has_loaded and (total := cores.total - self._host[0].total) > 0:
            idle = (cores.idle - self._host[0].idle) / total
            self._shares.append((max(0.0, 1 - idle - (own_s - self._host[1]) / total), idle))
            others, idles = zip(*self._shares, strict=True)
            self.resources.others_share, self.resources.idle_share = statistics.median(others), statistics.median(idles)
        self._host = cores, own_s

    def _count_handles(self, processes: list[psutil.Process]) -> None:
        found, threads = self.resources, 0
        for process in processes:
            with suppress(psutil.Error):
                threads += process.num_threads()
                of_process = getattr(process, "rlimit", resource.getrlimit)  # macOS tells only our own
                files, limit = process.num_fds(), of_process(resource.RLIMIT_NOFILE)[0]
                if limit > 0 and files / limit > found.open_files / (found.open_files_limit or 1):
                    found.open_files, found.open_files_limit = files, limit
        found.threads = max(found.threads, threads)


def _processes(pids: set[int]) -> dict[int, psutil.Process]:
    found = {}
    for pid in pids:
        with suppress(psutil.Error):
            found[pid] = psutil.Process(pid)
    return found
