"""From every rank's observations to the figures of a trial: samples delivered, over the time that it took."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.timing.batches import joined_ids
from loaderbench.timing.epoch import Epoch
from loaderbench.timing.protocols import Timing
from loaderbench.timing.window import Window, drift

_DRIFT_LIMIT = 0.1


@dataclass(frozen=True)
class Measurement:
    """`samples` were delivered in `seconds`. `utilization` is the step's share of them, from 0 to 1."""

    timed_as: str
    samples: int
    seconds: float
    samples_per_s: float
    first_batch_s: float
    total_s: float
    wait_p50_ms: float
    wait_p99_ms: float
    utilization: float
    warnings: tuple[str, ...]


class Account:
    """Only rank 0's clock bounds the windows. The ranks meet at their ends, so the hosts' clocks need not agree."""

    def __init__(self, ranks: Sequence[Sequence[Epoch]], timing: Timing) -> None:
        self.ranks, self.timing = ranks, timing
        self.tables = [[epoch.table() for epoch in epochs] for epochs in ranks]
        self.spans = [self._span(window) for window in timing.windows]
        self.seconds = sum(end - start for start, end in self.spans)
        self.counted = [
            np.concatenate([tables[window.epoch][window.first : window.stop] for window in timing.windows])
            for tables in self.tables
        ]

    def measurement(self) -> Measurement:
        steps = np.concatenate(self.counted)
        samples = int(steps["samples"].sum())
        wait_p50_ms, wait_p99_ms = np.percentile(steps["arrived"] - steps["asked"], [50, 99]) * 1000
        return Measurement(
            timed_as=self.timing.timed_as,
            samples=samples,
            seconds=self.seconds,
            samples_per_s=samples / self.seconds,
            first_batch_s=self._first_batch_s(),
            total_s=self._total_s(),
            wait_p50_ms=float(wait_p50_ms),
            wait_p99_ms=float(wait_p99_ms),
            utilization=min(1.0, float((steps["done"] - steps["began"]).sum()) / self.seconds / len(self.ranks)),
            warnings=(*self.timing.warnings, *self._drift_warning()),
        )

    def totals(self) -> dict[str, Any]:
        """Over the whole run, warm-up included. The times are rank 0's."""
        steps = np.concatenate(self.tables[0])
        stepped = sum(table["samples"].sum() for tables in self.tables for table in tables)
        return {
            "total_samples": int(stepped) + sum(epoch.spare for epochs in self.ranks for epoch in epochs),
            "total_wait_s": float((steps["began"] - steps["asked"])[1:].sum()),
            "total_step_s": float((steps["done"] - steps["began"]).sum()),
        }

    def by_rank(self) -> dict[str, float]:
        return {str(rank): float(steps["samples"].sum()) / self.seconds for rank, steps in enumerate(self.counted)}

    def by_class(self, labels: NDArray[np.int64], names: Sequence[str]) -> dict[str, float]:
        counts = np.bincount(labels[self.counted_ids()], minlength=len(names))
        return {name: int(count) / self.seconds for name, count in zip(names, counts, strict=True) if count}

    def counted_ids(self) -> NDArray[Any]:
        windows = self.timing.windows
        return joined_ids(
            ids for epochs in self.ranks for w in windows for ids in epochs[w.epoch].ids[w.first : w.stop]
        )

    def trace(self) -> dict[str, NDArray[Any]]:
        """Every step, as `ResultFolder` describes it."""
        parts: dict[str, list[NDArray[Any]]] = {}
        for rank, tables in enumerate(self.tables):
            for epoch, steps in enumerate(tables):
                in_window = np.zeros(len(steps), np.bool_)
                for window in self.timing.windows:
                    in_window[window.first : window.stop] |= window.epoch == epoch
                origin = self.ranks[rank][0].started
                columns = {name: steps[name] - origin for name in ("asked", "arrived", "began", "done")} | {
                    "rank": np.full(len(steps), rank, np.int32),
                    "epoch": np.full(len(steps), epoch, np.int32),
                    "samples": steps["samples"].astype(np.int32),
                    "in_window": in_window,
                }
                for name, column in columns.items():
                    parts.setdefault(name, []).append(column)
        return {name: np.concatenate(columns) for name, columns in parts.items()}

    def _span(self, window: Window) -> tuple[float, float]:
        if window.stop is None:
            epoch = self.ranks[0][window.epoch]
            assert epoch.ended is not None
            return epoch.started, epoch.ended
        done = self.tables[0][window.epoch]["done"]
        return float(done[window.first - 1]), float(done[window.stop - 1])

    def _first_batch_s(self) -> float:
        """Until the last rank had one."""
        firsts = zip(self.ranks, self.tables, strict=True)
        return max(float(tables[0]["arrived"][0]) - epochs[0].started for epochs, tables in firsts if len(tables[0]))

    def _total_s(self) -> float:
        passes = zip(self.ranks[0], self.tables[0], strict=True)
        return sum((epoch.ended or float(steps["done"][-1])) - epoch.started for epoch, steps in passes)

    def _drift_warning(self) -> list[str]:
        if self.timing.timed_as != "steady":
            return []
        pieces = [self.tables[0][w.epoch][w.first - 1 : w.stop] for w in self.timing.windows]
        # Joined end to end, without the warm-ups between them.
        intervals = np.concatenate([[0], *(np.diff(piece["done"]) for piece in pieces)])
        change = drift(intervals.cumsum(), np.concatenate([[0], self.counted[0]["samples"]]))
        if abs(change) <= _DRIFT_LIMIT:
            return []
        return [
            f"Speed drifted by {change:+.0%} within the window: close other programs, "
            "or raise protocol.seconds or protocol.warmup_s."
        ]
