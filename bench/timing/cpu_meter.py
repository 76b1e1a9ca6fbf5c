"""Reads the CPU time that a rank's loader has used, as batches arrive. `cpu_costs.py` makes figures of the readings."""

import math
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from loaderbench import processes
from loaderbench.timing.window import FIRST_STEPS

_SHARE = 0.002  # of the training thread's time, for reading the clocks, and as much for listing processes and threads
_FIRST_BATCH_SHARE = 0.02  # for listing at an epoch's first batch, when its workers and threads are new
_SHORTEST_GAP_S = 0.005  # between readings, which bounds their number
_TRIES = 5  # at a reading while processes keep ending


@dataclass(frozen=True, slots=True)
class CpuReading:
    """CPU seconds so far. Only the difference between two readings means anything."""

    step: int  # in its epoch, of the batch that had just arrived
    skipped: int  # the samples of that epoch that had got no step
    consumer_s: float  # the training thread's, within the loader
    threads_s: float  # of the loader's other threads in this process, ended ones included
    children_s: float  # of all processes beneath this one, ended ones included
    by_thread: dict[int, float]  # of the threads that were seen in this epoch

    @property
    def total_s(self) -> float:
        return self.consumer_s + self.threads_s + self.children_s


class CpuMeter:
    """Use it on the training thread only. The loop adds that thread's time within the loader to `consumer_s`.

    Listing the processes and threads takes far longer than reading their clocks, so it is done less often.

    Args:
        left_out: The ids of threads that are not the loader's.
    """

    def __init__(self, left_out: Collection[int] = ()) -> None:
        self.consumer_s = 0.0
        self.due = self._listed_at = -math.inf  # on the loop's clock
        self._listing_s = 0.0
        self._own = threading.get_native_id()
        self._left_out = dict.fromkeys(set(left_out) - {self._own}, 0.0)  # with each one's latest CPU time
        self._threads: set[int] = set()
        self._by_thread: dict[int, float] = {}
        self._children: list[int] = []
        self._unlisted_s = 0.0  # of the processes that had ended at the last listing

    @contextmanager
    def leaving_out_new_threads(self, native_only: bool = False) -> Iterator[None]:
        """Threads that start within the block are the model's or the harness's."""
        before = processes.thread_ids()
        yield
        kept = {thread.native_id for thread in threading.enumerate()} if native_only else set()
        self._left_out |= dict.fromkeys(processes.thread_ids() - before - kept, 0.0)

    def watching(self, step: Callable[[Any], object]) -> Callable[[Any], object]:
        """The same step, with the threads that it starts left out, such as those of autograd."""
        calls = 0

        def watched(batch: Any) -> object:
            nonlocal calls
            if (calls := calls + 1) > FIRST_STEPS:
                return step(batch)
            with self.leaving_out_new_threads(native_only=True):  # a loader's thread pool may grow meanwhile
                return step(batch)

        return watched

    def read_at_arrival(self, now: float, step: int, skipped: int) -> CpuReading:
        """Also sets when the next reading is `due`."""
        began = time.thread_time()
        if self._listing_s <= (now - self._listed_at) * (_SHARE if step else _FIRST_BATCH_SHARE):
            self.list_anew()
            self._listed_at, self._listing_s = now, time.thread_time() - began
            began = time.thread_time()
        reading = self._read(step, skipped)
        self.due = now + max(_SHORTEST_GAP_S, (time.thread_time() - began) / _SHARE)
        return reading

    def read_untimed(self, step: int, skipped: int) -> CpuReading:
        """For a moment outside the timed part, where the listing's cost does not matter."""
        self._by_thread = {}
        self.list_anew()
        return self._read(step, skipped)

    def list_anew(self) -> None:
        self._threads = processes.thread_ids() - {self._own}
        self._children = list(processes.children())
        waited_for = map(processes.waited_for_cpu_seconds, [os.getpid(), *self._children])
        self._unlisted_s = sum(waited_for)

    def _read(self, step: int, skipped: int) -> CpuReading:
        for _ in range(_TRIES):
            if None not in (children := [processes.own_cpu_seconds(pid) for pid in self._children]):
                break
            self.list_anew()  # a process has been waited for, so its time has moved to its parent's account
        clocks = {thread: processes.thread_cpu_seconds(thread) for thread in self._threads.union(self._left_out)}
        living = {thread: seconds for thread, seconds in clocks.items() if seconds is not None}
        self._left_out |= {thread: living.pop(thread) for thread in living.keys() & self._left_out}
        self._by_thread = self._by_thread | living  # a receiving thread ends before the last batch is taken
        threads_s = time.process_time() - time.thread_time() - sum(self._left_out.values())
        children_s = self._unlisted_s + sum(filter(None, children))
        return CpuReading(step, skipped, self.consumer_s, threads_s, children_s, self._by_thread)
