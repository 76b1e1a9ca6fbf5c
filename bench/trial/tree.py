"""What a tree of processes costs, and how to end one."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import astuple, dataclass

import psutil


@dataclass(frozen=True)
class Census:
    memory_mb: float = 0.0
    processes: int = 0
    threads: int = 0

    def peak_with(self, other: "Census") -> "Census":
        return Census(*map(max, astuple(self), astuple(other)))


def own_tree() -> list[psutil.Process]:
    me = psutil.Process()
    return [me, *me.children(recursive=True)]


def census(processes: Iterable[psutil.Process]) -> Census:
    """Memory is proportional: a page that several processes share counts once. Outside Linux it is their own pages."""
    memory = count = threads = 0
    for process in processes:
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                pages = process.memory_full_info()
                memory += getattr(pages, "pss", pages.uss)
                threads += process.num_threads()
                count += 1
    return Census(memory / 1e6, count, threads)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Of these processes, and of the children that they have already waited for."""
    seconds = 0.0
    for process in processes:
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds
