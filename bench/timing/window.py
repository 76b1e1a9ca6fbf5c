"""Which steps of an epoch are steady. Pure arithmetic on times that were already taken."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

FIRST_STEPS = 3  # a model compiles, tunes, allocates and starts its threads in these


@dataclass(frozen=True)
class Queue:
    """How a loader works ahead: it holds up to `depth` batches, and up to `burst` of them arrive together."""

    depth: int
    burst: int
    declared: bool = True  # or else a guess
    buffer: int = 0  # batches' worth that it has read and not yet decoded, as in a shuffle buffer

    @property
    def tail(self) -> int:
        """An epoch's last batches come cheaply, from a queue and a buffer that nobody refills."""
        return self.depth + self.buffer

    @property
    def warm_up_steps(self) -> int:
        return max(FIRST_STEPS, self.depth) + 1

    @property
    def window_steps(self) -> int:
        """A burst in which to start, one in which to end, and some steps between."""
        return 2 * self.burst + max(self.burst, 3)

    @property
    def epoch_batches(self) -> int:
        """The fewest with room for a window, between filling up and running out."""
        return max(20, self.warm_up_steps + self.window_steps + 2 * self.tail + self.burst)


@dataclass(frozen=True)
class Window:
    """Steps `first` up to `stop` of an epoch, timed from the end of the step before. Without `stop`, all of it."""

    epoch: int
    first: int = 0
    stop: int | None = None


def steady_steps(
    done: Floats, samples: Floats, warm_up: int, ended: bool, queue: Queue, margin_s: float
) -> tuple[int, int] | None:
    """A window's `first` and `stop` after `warm_up` steps, or None if there is no room for one."""
    usable = len(done)
    if ended:
        usable -= queue.tail
        warm_up = max(queue.warm_up_steps, min(warm_up, usable // 4))
    if usable - warm_up < queue.window_steps:
        return None
    done, samples = done[warm_up:usable], samples[warm_up:usable]
    steps_in_margin = int(margin_s * len(done) / max(done[-1] - done[0], 1e-9)) + 1
    zone = max(queue.burst, min(steps_in_margin, len(done) // 4))
    start, end = 0, len(done) - 1
    for _ in range(3):  # the pace depends on the ends, and the ends on the pace
        lateness = _lateness(done, samples, start, end)
        start, end = int(lateness[:zone].argmax()), len(done) - zone + int(lateness[-zone:].argmax())
    return warm_up + start + 1, warm_up + end + 1


def drift(done: Floats, samples: Floats) -> float:
    """How much faster the second half ran than the first. `done[0]` is the window's start."""
    end = len(done) - 1
    if end < 12:
        return 0.0
    middle = end // 3 + int(_lateness(done, samples, 0, end)[end // 3 : 2 * end // 3 + 1].argmax())
    first = samples[1 : middle + 1].sum() / (done[middle] - done[0])
    second = samples[middle + 1 :].sum() / (done[end] - done[middle])
    return float(second / first - 1)


def _lateness(done: Floats, samples: Floats, start: int, end: int) -> Floats:
    """How far each step is behind an even pace. It peaks at the same point of every burst: its first batch."""
    delivered = samples.cumsum()
    pace: float = (done[end] - done[start]) / max(delivered[end] - delivered[start], 1)
    return np.asarray(done - done[0] - delivered * pace)
