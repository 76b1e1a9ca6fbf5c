"""Stopping a trial's processes and its clock together, and telling whether that would flatter it. Linux only."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

HEARTBEAT, FROZEN_S, IS_WARM = 0, 1, 2  # the numbers that a trial shares with its watchdog
_STOPPING_S = 1.0
_AT_REST = {b"T", b"t", b"Z", b"X"}  # stopped or ended; a thread that only waits for a lock may yet fork


def can_freeze() -> bool:
    return Path(f"/proc/self/task/{os.getpid()}/children").exists()


def own_clock(shared: "memoryview[float]") -> Callable[[], float]:
    """A clock that stands still while the trial is frozen. One that never will be shares only its heartbeat."""
    if len(shared) <= FROZEN_S:
        return time.monotonic

    def clock() -> float:
        while True:
            frozen_s, now = shared[FROZEN_S], time.monotonic()
            if shared[FROZEN_S] == frozen_s:  # or it was frozen between the two readings
                return now - frozen_s

    return clock


def report_warm(shared: "memoryview[float]") -> None:
    if len(shared) > IS_WARM:
        shared[IS_WARM] = True


def descendants(without: Collection[int]) -> Iterator[int]:
    """Of this process, less those branches. A parent is yielded before its children are listed."""
    parents = [os.getpid()]
    for parent in parents:
        for child in (int(pid) for text in _of_threads(parent, "children") for pid in text.split()):
            if child not in without:
                yield child
                parents.append(child)


def send(pid: int, number: signal.Signals) -> int:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
    return pid


def stop_latecomers(stopped: Collection[int], without: Collection[int]) -> list[int]:
    """A signal takes a moment, in which a process may finish a fork. Returns `stopped` with such children."""
    found, patience = list(stopped), time.monotonic() + _STOPPING_S
    while True:
        while _states(found) - _AT_REST and time.monotonic() < patience:
            time.sleep(0.0005)
        if not (late := [send(pid, signal.SIGSTOP) for pid in descendants(without) if pid not in found]):
            return found
        found += late


def is_computing(pids: Collection[int]) -> bool:
    """Whether these processes wait for nothing but the CPU and each other. Freezing stops no timer and no disk."""
    states = _states(pids)
    if b"R" not in states or b"D" in states:
        return False
    return not any(b"nanosleep" in place for pid in pids for place in _of_threads(pid, "wchan"))


def uses_network(pids: Collection[int]) -> bool:
    for pid in pids:
        with suppress(psutil.Error):
            if psutil.Process(pid).net_connections("inet"):
                return True
    return False


def inherited_share_mb() -> float:
    """What each fork of this process is charged for the pages that they all share with it."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
    kb = {name: int(size) for name, size, _ in map(str.split, lines)}
    return max(0, kb.get("Pss_Anon:", 0) - kb["Private_Dirty:"]) * 1024 / 1e6


def count_threads(pids: Collection[int]) -> int:
    return sum(1 for pid in pids for _ in _of_threads(pid, "stat"))


def _states(pids: Collection[int]) -> set[bytes]:
    return {stat.rpartition(b")")[2][1:2] for pid in pids for stat in _of_threads(pid, "stat")}


def _of_threads(pid: int, name: str) -> Iterator[bytes]:
    with suppress(OSError):  # it has ended
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208  # pathlib would take as long as the reading
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
                yield file.read()
