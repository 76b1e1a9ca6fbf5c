"""A loader's measured batch times, and an endless stream of them for each projected rank."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from operator import sub
from random import Random
from statistics import median

Batch = tuple[float, int]  # the seconds since the batch before, and its samples


def worker_times(waits: Sequence[float], workers: int, depth: int) -> list[float]:
    """The time that each batch took its worker, from the waits for a `DataLoader` that nothing else held up.

    Workers take turns, and a batch is asked for when the one `depth` before it is delivered. One that was not waited
    for was finished at some unseen time: halfway, or as soon as the usual batch if it stood behind a stall.
    """
    arrived, mean_wait = list(accumulate(waits)), sum(waits) / len(waits)
    free, times, usual = [0.0] * workers, [], median(map(sub, arrived[workers:], arrived))
    for index, wait in enumerate(waits):
        begun = max(free[index % workers], arrived[index - depth] if index >= depth else 0)
        seconds = arrived[index] - begun
        times.append(seconds if wait > mean_wait / 10 else min(seconds / 2, usual))
        free[index % workers] = begun + times[-1]
    return times


class Trace:
    """
    The batches stay in their measured order, so bursts and stalls come as they did.

    A rank goes round them in laps. Each lap starts at a random burst, lest two ranks stay in phase for good.
    """

    def __init__(self, windows: Iterable[Sequence[Batch]]) -> None:
        self._batches: list[Batch] = []
        self._bursts: list[int] = []
        for window in windows:
            # A burst is a long wait and the short ones after it. Joins fall only between bursts.
            times = [seconds for seconds, _ in window]
            long = min(sum(times) / len(times), max(times))
            starts = [index for index, seconds in enumerate(times) if seconds >= long]
            self._bursts += [len(self._batches) + start - starts[0] for start in starts]
            self._batches += [*window[starts[0] :], *window[: starts[0]]]

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def samples_per_s(self) -> float:
        return sum(samples for _, samples in self._batches) / sum(seconds for seconds, _ in self._batches)

    def stream(self, rng: Random) -> Iterator[Batch]:
        batches, size = self._batches, len(self)
        gone = rng.randrange(size)  # of the first lap: ranks do not all start with a long wait
        while True:
            start = rng.choice(self._bursts)
            for index in range(start + gone, start + size):
                yield batches[index % size]
            gone = 0
