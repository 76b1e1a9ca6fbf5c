"""What a sample costs in CPU time: arithmetic on the readings that `CpuMeter` took.

A loader works ahead, so the time between two readings is that of the samples delivered between them only if its queue
was equally full at both. Each kind of window has its own way to such a pair.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Self

from loaderbench.results.columns import Metrics
from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.cpu_meter import CpuReading
from loaderbench.timing.loop import Epoch
from loaderbench.timing.protocols import Method

_IN_PROCESSES = 0.1  # a loader whose processes do more of its work has them as its workers, and not threads


@dataclass(frozen=True)
class _Spent:
    """The CPU seconds of some samples."""

    samples: float = 0.0
    total_s: float = 0.0
    consumer_s: float = 0.0
    children_s: float = 0.0
    busiest_thread_s: float = 0.0  # among the loader's own threads in the training process

    @classmethod
    def between(cls, epoch: Epoch, start: CpuReading, end: CpuReading) -> Self:
        stepped = epoch.table()["samples"][start.step + 1 : end.step + 1].sum()
        threads = start.by_thread.keys() & end.by_thread.keys()
        return cls(
            float(stepped) + end.skipped - start.skipped,
            end.total_s - start.total_s,
            end.consumer_s - start.consumer_s,
            end.children_s - start.children_s,
            max((end.by_thread[thread] - start.by_thread[thread] for thread in threads), default=0.0),
        )

    @classmethod
    def across(cls, epoch: Epoch, readings: Sequence[CpuReading]) -> Self:
        return cls.between(epoch, readings[0], readings[-1]) if readings[1:] else cls()

    def __add__(self, other: "_Spent") -> "_Spent":
        return _Spent(*(own + theirs for own, theirs in zip(astuple(self), astuple(other), strict=True)))

    def ms_each(self, seconds: float) -> float:
        return 1000 * max(seconds, 0) / self.samples


def cpu_costs(aggregator: Aggregator, method: Method) -> Metrics:
    """`cpu_ms_per_sample`, `consumer_ms_per_sample` and `serial_ms_per_sample`, over all ranks."""
    is_steady, burst = aggregator.timing.timed_as == "steady", method.queue.burst
    work = steps = everything = _Spent()
    for epochs, windows in zip(aggregator.ranks, aggregator.slices, strict=True):
        # The first epoch pays for start-up, so later ones count alone, unless a cache may have served them.
        later = [] if method.once else [number for number in windows if number]
        for number in windows if is_steady else later or list(windows)[:1]:
            epoch, window = epochs[number], windows[number]
            stop = len(epoch) if window.stop is None else window.stop
            readings = [each for each in epoch.readings if window.start - 1 <= each.step < stop]
            steps += _Spent.across(epoch, readings)
            everything += (whole := _Spent.across(epoch, epoch.edges))
            if is_steady:  # its ends lie at the same point of a burst
                work += _Spent.across(epoch, readings)
            elif number and window.stop is None:  # with the workers that start and end with it
                work += whole
            else:
                work += _Spent.across(epoch, _whole_bursts(readings, len(epoch), burst))
    # Epochs of very few batches have readings only at their edges, so their start cannot be left out.
    work = next((spent for spent in (work, everything, steps) if spent.samples), work)
    if not work.samples:
        return Metrics()
    cpu_ms = work.ms_each(work.total_s)
    if is_steady:
        cpu_ms = min(cpu_ms, _with_queue_emptied(aggregator.ranks, burst) or cpu_ms)
    if not steps.samples:
        return Metrics(cpu_ms_per_sample=cpu_ms, consumer_ms_per_sample=work.ms_each(work.consumer_s))
    # Beside worker processes, a thread hands on every batch, however many they are. Otherwise the threads are the
    # workers. Threads are not added up: they overlap wherever they release the GIL, so their sum would be no bound.
    relay_s = steps.busiest_thread_s if steps.children_s > _IN_PROCESSES * steps.total_s else 0.0
    return Metrics(
        cpu_ms_per_sample=cpu_ms,
        consumer_ms_per_sample=steps.ms_each(steps.consumer_s),
        serial_ms_per_sample=steps.ms_each(max(steps.consumer_s, relay_s)),
    )


def _whole_bursts(readings: Sequence[CpuReading], batches: int, burst: int) -> list[CpuReading]:
    """Readings a whole number of bursts apart, from when every worker has started to before any runs out of work."""
    busy = [each for each in readings if each.step <= batches - burst]
    started = [each for each in busy if each.step >= burst]
    for candidates in (started, busy):
        if (found := [each for each in candidates if each.step % burst == 0])[1:]:
            return found
    return started


def _with_queue_emptied(ranks: Sequence[Sequence[Epoch]], burst: int) -> float | None:
    """A ceiling on the milliseconds of a sample, from the last epoch's first batch to an empty queue.

    Behind a slightly slower step, the queue goes on filling within the window, which then pays for undelivered samples.
    """
    spent = _Spent()
    for epoch in (epochs[-1] for epochs in ranks):
        if epoch.ended is not None:
            spent += _Spent.across(epoch, epoch.edges)
        elif epoch.emptied and epoch.readings and epoch.readings[0].step == 0:
            under_way = (burst - 1) * float(epoch.table()["samples"].mean())  # at the first batch, and perhaps done
            spent += _Spent.between(epoch, epoch.readings[0], epoch.emptied) + _Spent(-under_way)
        else:
            return None
    return spent.ms_each(spent.total_s) if spent.samples > 0 else None
