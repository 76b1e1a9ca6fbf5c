"""Whether memory grows as samples are delivered, and where that leads within an epoch."""

import math
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from loaderbench.processes import descendants, memory_by_kind
from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.timing.loop import Loop
from loaderbench.timing.window import Queue

_FEWEST_READINGS = 6  # for a slope
_NOISE_MB = 10.0  # for each process: Python's own heap settles by about that much
_MATERIAL_MB = 50.0  # for each process, within an epoch
_SHORTEST_S, _LONGEST_S, _SLOWING = 0.1, 1.5, 1.2  # between readings, each of which takes some milliseconds
_MOST_READINGS = 64


def fit_growth(readings: Sequence[tuple[float, float]], processes: int = 1) -> tuple[float, float]:
    """The MB that were gained and kept, or 0 if noise explains them, and the latest MB for each unit of progress.

    Readings are (progress, MB), and progress rises from each to the next: batches, say, or seconds.
    """
    if len(readings) < 3:
        return 0.0, 0.0
    # The latter half gives the slope: pages are copied fastest at first, and that ends once all have been.
    x, y = np.array(readings[len(readings) // 2 :], float).T
    earlier, later = np.triu_indices(len(x), 1)
    # Theil and Sen's estimator. Importing scipy.stats for it would delay every run by half a second.
    slope = float(np.median((y[later] - y[earlier]) / (x[later] - x[earlier])))
    if len(readings) < _FEWEST_READINGS or slope * (x[-1] - x[0]) <= 2 * np.ptp(y - slope * x):
        slope = 0.0
    # Batches under way come and go, so it is the floor that counts, and only beyond their swing.
    at_end = y + slope * (x[-1] - x)
    gained = float(at_end.min() - readings[0][1])
    return gained if gained > max(_NOISE_MB * processes, float(np.ptp(at_end))) else 0.0, slope


@dataclass(frozen=True)
class Growth:
    """Of one rank."""

    seen_mb: float
    epoch_mb: float | None  # None if the epoch's length is unknown, or too little of it was seen
    share: float | None  # of the epoch that was seen
    processes: int

    @classmethod
    def of(cls, readings: Sequence[tuple[int, float]], length: float, processes: int) -> "Growth | None":
        """From (batches, MB), the first of them taken after warm-up. `length` is the batches of an epoch."""
        readings = list(dict(readings).items())
        if len(readings) < _FEWEST_READINGS:
            return None
        (seen, slope), batches = fit_growth(readings, processes), readings[-1][0]
        if length == math.inf:
            return cls(seen, None, None, processes)
        to_come, share = slope * max(length - batches, 0), min(batches / length, 1)
        if not seen:  # a slow leak looks like a heap that settles, so the epoch's growth is unknown unless it is small
            return cls(0.0, 0.0 if to_come < _MATERIAL_MB * processes else None, share, processes)
        return cls(seen, seen + to_come, share, processes)


def growth_figures(ranks: Sequence[Growth | None], is_custom: bool = True) -> tuple[Metrics, list[CodedWarning]]:
    """`is_custom` is for a user's own loader, whose dataset may be the cause."""
    known = [rank for rank in ranks if rank]
    if len(known) < len(ranks):
        return Metrics(), []
    seen = most = sum(rank.seen_mb for rank in known)
    metrics, text = Metrics(memory_growth_mb=seen), f"The loader's private memory grew by {seen:,.0f} MB"
    if all(rank.epoch_mb is not None for rank in known):
        metrics["epoch_growth_mb"] = most = sum(rank.epoch_mb or 0 for rank in known)
        text += f" in {known[0].share:.0%} of an epoch, and at its latest pace by {most:,.0f} MB in a whole one"
    elif any(rank.share is None for rank in known):
        text += ", in an epoch of unknown length"
    if most < _MATERIAL_MB * sum(rank.processes for rank in known):
        return metrics, []
    remedy = "Forked workers copy each Python object that they touch: keep long lists in numpy or Arrow arrays"
    remedy += ", and look for a cache without a limit"
    if not is_custom:  # our datasets hold no lists of Python objects
        remedy = "Leave memory for that: docs/loaders.md says what makes each library grow, and where that ends"
    return metrics, [CodedWarning("memory_growth", f"{text}. {remedy}.")]


class MemoryWatch:
    """Reads the private memory of a rank's workers now and then, during the loop's first epoch. Linux only."""

    def __init__(self, loop: Loop, queue: Queue, is_on: bool = True) -> None:
        self._loop, self._queue, self._is_on = loop, queue, is_on
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)
        self._readings: list[tuple[int, float]] = []
        self._workers: list[int] = []

    def __enter__(self) -> Self:
        if self._is_on and "Pss_Anon" in memory_by_kind(os.getpid()):
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.ident:
            self._thread.join()

    def growth(self, length: float) -> Growth | None:
        """`length` is the batches that an epoch should have."""
        readings = self._readings
        if readings and self._loop.epochs[0].ended is not None:  # towards its end, buffers drain and workers leave
            length = self._batches()
            readings = [reading for reading in readings if reading[0] < length - self._queue.tail]
        return Growth.of(readings, length, max(len(self._workers), 1))

    def _batches(self) -> int:
        return sum(len(epoch) + len(epoch.skipped_ids) for epoch in self._loop.epochs[:1])

    def _watch(self) -> None:
        while self._batches() < self._queue.warm_up_steps + self._queue.buffer:
            if self._stop.wait(0.02):
                return
        self._workers = [pid for pid in descendants() if not _is_resource_tracker(pid)]
        pause, longest = _SHORTEST_S, _LONGEST_S
        while True:
            with suppress(KeyError):  # a worker has left
                reading = self._batches(), self._private_mb()
                if self._is_over():  # perhaps while it was read
                    return
                self._readings.append(reading)
            if len(self._readings) > _MOST_READINGS:
                self._readings, longest = self._readings[::2], 2 * longest
            if self._stop.wait(pause := min(pause * _SLOWING, longest)) or self._is_over():
                return

    def _is_over(self) -> bool:
        """A long run may leave its first epoch to time a second start, whose new workers share the pages anew."""
        return self._loop.epochs[0].ended is not None or len(self._loop.epochs) > 1

    def _private_mb(self) -> float:
        """The tree's anonymous pages that this process does not map; its own, if the loader runs within it.

        A worker's USS would also count mapped files and the batches in shared memory, which come and go.
        """
        own = memory_by_kind(os.getpid())
        if not self._workers:
            return own["Anonymous"]
        return sum(memory_by_kind(pid)["Pss_Anon"] for pid in self._workers) + own["Pss_Anon"] - own["Anonymous"]


def _is_resource_tracker(pid: int) -> bool:
    with suppress(OSError):
        return b"resource_tracker" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return True
