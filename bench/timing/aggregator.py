"""From every rank's observations to the figures of a trial: samples delivered, over the time that it took."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.errors import UsageError
from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.timing.batches import joined_ids
from loaderbench.timing.loop import Epoch, Step
from loaderbench.timing.protocols import Timing
from loaderbench.timing.sustained import stall_share, sustained
from loaderbench.timing.window import Floats, Window, drift

_DRIFT_LIMIT = 0.1
_DRIFT_SECONDS = 2.0  # the halves of a shorter window differ by as much on any shared machine


@dataclass(frozen=True)
class Measurement:
    """What `measure` found.

    Attributes:
        timed_as: "steady", "epochs" or "cutoff": what was really done.
        samples, seconds, samples_per_s: What was delivered in the timed part, how long that took, and their ratio.
        first_batch_s: From asking for the first batch to its arrival.
        total_s: The whole run, warm-up included.
        wait_p50_ms, wait_p99_ms: Percentiles of the wait for a batch.
        utilization: The step's share of `seconds`, from 0 to 1.
        warnings: Sentences on what may make the speed misleading.
        units, units_per_s, padding_share: The same in tokens or the like, if `measure` was given `units`.
    """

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
    units: float | None = None
    units_per_s: float | None = None
    padding_share: float | None = None


class Aggregator:
    """Rank 0's clock bounds the windows, and the hosts' clocks need not agree.

    Ranks `in_step` share their steps' numbers. Others are matched by the time since they met at the epoch's start.
    """

    def __init__(self, ranks: Sequence[Sequence[Epoch]], timing: Timing, in_step: bool = True) -> None:
        self.ranks, self.timing, self.in_step = ranks, timing, in_step
        self.tables = [[epoch.table() for epoch in epochs] for epochs in ranks]
        self.spans = [self._span(window) for window in timing.windows]
        self.seconds = sum(end - start for start, end in self.spans)
        # Per rank: the counted steps of each epoch that has a window.
        self.slices = [{w.epoch: self._slice(rank, w) for w in timing.windows} for rank in range(len(ranks))]
        self.counted = [
            np.concatenate([tables[epoch][steps] for epoch, steps in slices.items()])
            for tables, slices in zip(self.tables, self.slices, strict=True)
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
            warnings=tuple(warning.text for warning in self.warnings()),
        )

    def warnings(self) -> list[CodedWarning]:
        return [*self.timing.warnings, *self._drift_warning()]

    def totals(self) -> Metrics:
        """Over the whole run, warm-up included. The times are rank 0's."""
        steps = np.concatenate(self.tables[0])
        skipped_wait_s = sum(epoch.skipped_wait_s for epoch in self.ranks[0])
        stepped = sum(table["samples"].sum() for tables in self.tables for table in tables)
        return {
            "total_samples": int(stepped) + sum(epoch.skipped for epochs in self.ranks for epoch in epochs),
            "total_wait_s": float((steps["began"] - steps["asked"])[1:].sum()) + skipped_wait_s,
            "total_step_s": float((steps["done"] - steps["began"]).sum()),
        }

    def long_run_figures(self, early: tuple[float, float]) -> Metrics:
        """On rank 0's timeline, with the other ranks' samples in proportion. `early` is where a window would lie."""
        found = sustained(self.ranks[0], self.timing.length, early)
        delivered = [sum(float(table["samples"].sum()) for table in tables) for tables in self.tables]
        scale = sum(delivered) / delivered[0]
        figures: Metrics = {
            "epoch_start_s": found.epoch_start_s,
            "sustained_samples_per_s": scale * found.samples_per_s,
            "epochs_seen": found.epochs_seen,
        }
        if self.timing.timed_as == "long":
            return figures | {
                "stall_share": found.stall_share,
                "early_samples_per_s": scale * found.early_samples_per_s,
            }
        return figures | {"stall_share": stall_share(self.counted[0]["done"] - self.counted[0]["asked"])}

    def first_and_later_epochs(self) -> Metrics:
        """The speeds of the first whole epoch and of those after it, which a cache may have served."""
        numbers = range(len(self.ranks[0]))
        if self.timing.timed_as != "epochs" or len(numbers) < 2:
            return {}
        samples = [sum(float(tables[number]["samples"].sum()) for tables in self.tables) for number in numbers]
        seconds = [end - start for start, end in (self._span(Window(number)) for number in numbers)]
        first, later = samples[0] / seconds[0], sum(samples[1:]) / sum(seconds[1:])
        return {"first_epoch_samples_per_s": first, "later_epochs_samples_per_s": later}

    def barrier_figures(self) -> Metrics:
        steps, spreads = np.concatenate(self.counted), []
        for window, (start, end) in zip(self.timing.windows, self.spans, strict=True):
            instants = np.linspace(start, end, 1000) - self.ranks[0][window.epoch].started
            progress = [
                self._since_start(rank, window.epoch, "arrived").searchsorted(instants)
                for rank in range(len(self.ranks))
            ]
            spreads.append(np.ptp(progress, axis=0).mean() * (end - start))
        return {
            "barrier_wait_ms": float((steps["began"] - steps["arrived"]).mean()) * 1000,
            "step_spread": float(sum(spreads)) / self.seconds,
        }

    def by_rank(self) -> dict[str, float]:
        return {str(rank): float(steps["samples"].sum()) / self.seconds for rank, steps in enumerate(self.counted)}

    def by_class(self, labels: NDArray[np.int64], names: Sequence[str]) -> dict[str, float]:
        counts = np.bincount(labels[self.counted_ids()], minlength=len(names))
        return {name: int(count) / self.seconds for name, count in zip(names, counts, strict=True) if count}

    def counted_ids(self) -> NDArray[Any]:
        ranks = zip(self.ranks, self.slices, strict=True)
        return joined_ids(
            ids for epochs, slices in ranks for n, steps in slices.items() for ids in epochs[n].ids[steps]
        )

    def trace(self) -> dict[str, NDArray[Any]]:
        """Every step, as `ResultFolder` describes it."""
        parts = []
        for rank, tables in enumerate(self.tables):
            for epoch, steps in enumerate(tables):
                in_window = np.zeros(len(steps), np.bool_)
                in_window[self.slices[rank].get(epoch, slice(0))] = True
                part = {
                    name: steps[name] - self.ranks[rank][0].started for name in ("asked", "arrived", "began", "done")
                }
                part["rank"], part["epoch"] = (np.full(len(steps), value, np.int32) for value in (rank, epoch))
                parts.append(part | {"samples": steps["samples"].astype(np.int32), "in_window": in_window})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _span(self, window: Window) -> tuple[float, float]:
        if window.stop is None:
            epoch = self.ranks[0][window.epoch]
            assert epoch.ended is not None
            return epoch.started, epoch.ended
        done = self.tables[0][window.epoch]["done"]
        return float(done[window.first - 1]), float(done[window.stop - 1])

    def _slice(self, rank: int, window: Window) -> slice:
        if self.in_step or window.stop is None:
            return slice(window.first, window.stop)
        ends = self._since_start(0, window.epoch, "done")[[window.first - 1, window.stop - 1]]
        return slice(*self._since_start(rank, window.epoch, "done").searchsorted(ends, "right").tolist())

    def _since_start(self, rank: int, epoch: int, moment: str) -> NDArray[np.float64]:
        return np.asarray(self.tables[rank][epoch][moment] - self.ranks[rank][epoch].started)

    def _first_batch_s(self) -> float:
        """Until the last rank had one."""
        firsts = (self._since_start(rank, 0, "arrived")[:1] for rank in range(len(self.ranks)))
        return float(np.concatenate(list(firsts)).max())

    def _total_s(self) -> float:
        passes = zip(self.ranks[0], self.tables[0], strict=True)
        return sum((epoch.ended or float(steps["done"][-1])) - epoch.started for epoch, steps in passes)

    def _drift_warning(self) -> list[CodedWarning]:
        if self.timing.timed_as != "steady" or self.seconds < _DRIFT_SECONDS:
            return []
        pieces = [self.tables[0][w.epoch][w.first - 1 : w.stop] for w in self.timing.windows]
        # Joined end to end, without the warm-ups between them.
        intervals = np.concatenate([[0], *(np.diff(piece["done"]) for piece in pieces)])
        change = drift(intervals.cumsum(), np.concatenate([[0], self.counted[0]["samples"]]))
        if abs(change) <= _DRIFT_LIMIT:
            return []
        remedy = "close other programs, or raise protocol.seconds or protocol.warmup_s"
        return [CodedWarning("drift", f"Speed drifted by {change:+.0%} within the window: {remedy}.")]


def units_by_id(aggregator: Aggregator, lengths: NDArray[Any], padded_to: float | None) -> Metrics:
    """Looked up afterwards, so the loop pays nothing. Without `padded_to`, a batch is padded to its longest sample."""
    own = lengths[aggregator.counted_ids()]
    sizes = np.concatenate(aggregator.counted)["samples"].astype(np.int64)
    widths = padded_to or np.maximum.reduceat(own, sizes.cumsum() - sizes)
    return _metrics(float(own.sum()), float((sizes * widths).sum()), aggregator.seconds)


class UnitCounter:
    """A step that first asks the user's function for the batch's units, or for those and the same with padding."""

    def __init__(self, count: Callable[[Any], Any], step: Step | None) -> None:
        self._count, self._step = count, step
        self._answers: list[Any] = []  # read only at the end, since one may be on a device

    def __call__(self, batch: Any) -> None:
        self._answers.append(self._count(batch))
        if len(self._answers) == 1:
            self.counts()  # a wrong answer is refused at once
        if self._step:
            self._step(batch)

    def counts(self) -> Floats:
        """A row for each step: its units, and the same with padding or else NaN."""
        return np.array([_as_pair(answer) for answer in self._answers], np.float64).reshape(-1, 2)


def units_as_counted(aggregator: Aggregator, ranks: Sequence[Floats]) -> Metrics:
    """From each rank's `UnitCounter.counts`."""
    units, padded = np.concatenate(ranks)[aggregator.trace()["in_window"]].sum(0).tolist()
    if not units:
        raise UsageError("The `units` function counted nothing in any timed batch.")
    return _metrics(units, padded, aggregator.seconds)


def _as_pair(answer: Any) -> tuple[float, float]:
    units, padded = answer if isinstance(answer, tuple) and len(answer) == 2 else (answer, np.nan)
    is_number = all(hasattr(each, "__float__") and not getattr(each, "shape", ()) for each in (units, padded))
    if not is_number or not 0 <= float(units) < np.inf or float(padded) < float(units):
        raise UsageError(f"`units` must return a batch's units, or (units, units with padding), not {answer!r}.")
    return float(units), float(padded)


def _metrics(units: float, padded: float, seconds: float) -> Metrics:
    share = None if np.isnan(padded) else max(0.0, round(1 - units / padded, 12))
    return Metrics(units=units, units_per_s=units / seconds, padding_share=share)
