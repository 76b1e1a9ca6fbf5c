"""Reading what the recorders write, into a size that does not grow with the run."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from loaderbench.profile import steps
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import Facts, Ring, Stages, Step, Totals

T = TypeVar("T")
MOST_LOADERS = 256
_MOST_POINTS, _MOST_STARTS, _RECENT_STEPS = 120, 200, 1000
_BIN, _SHORTEST_S = math.log(1.02), 1e-6


class Series(Generic[T]):
    """Between half and all of `_MOST_POINTS`: once it is full, neighbours are merged, and so are later points."""

    def __init__(self, merge: Callable[[T, T], T]) -> None:
        self.points: list[T] = []
        self._merge, self._each, self._room = merge, 1, 0

    def add(self, point: T) -> None:
        if self._room:
            self.points[-1] = self._merge(self.points[-1], point)
            self._room -= 1
            return
        if len(self.points) == _MOST_POINTS:
            self.points, self._each = list(map(self._merge, self.points[::2], self.points[1::2])), 2 * self._each
        self.points.append(point)
        self._room = self._each - 1


class Stretch(NamedTuple):
    """Some steps in a row. `from_s` and `to_s` count from the command's start."""

    from_s: float
    to_s: float
    wait_s: float
    step_s: float

    def then(self, later: "Stretch") -> "Stretch":
        return Stretch(self.from_s, later.to_s, self.wait_s + later.wait_s, self.step_s + later.step_s)


class Recording:
    """Of one loader in one process. Its times leave out the warm-up, which is known after its first steps."""

    def __init__(self, path: Path, began: float) -> None:
        self._path, self._began, self._ring = path, began, Ring(path.with_suffix(".ring"))
        self.key, self.totals, self.began_at = path.stem, Totals(), path.stat().st_mtime
        self.pause_s = 0.0  # of validation and saving between two batches, which `totals.step_s` leaves out
        self.steps_read = 0
        self.timeline = Series(Stretch.then)
        self.epoch_starts_s: list[float] = []
        self.recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self.longest_wait_s = 0.0
        self._waits: Counter[int] = Counter()  # in bins of 2%
        self._head: list[Step] = []  # until the warm-up is known
        self._usual: steps.UsualStep | None = None
        self._left_out = Totals()

    @property
    def facts(self) -> Facts:
        return Facts(**channel.read(self._path))

    def stages(self) -> dict[str, Stages]:
        """By the worker's number, or `main`."""
        files = sorted(self._path.parent.glob(f"{self.key}.*.stages"))
        return {file.suffixes[0][1:]: stages for file in files if (stages := channel.get_stages(file))}

    def load_shares(self) -> tuple[float | None, float | None]:
        """The shares of the loading time in which it computed, and in which it waited for a core."""
        stages = self.stages().values()
        if not (loading_s := sum(sum(each.seconds.values()) for each in stages)):
            return None, None
        cpu = min(1.0, sum(each.cpu_s for each in stages) / loading_s)
        return cpu, min(1 - cpu, sum(each.queued_s for each in stages) / loading_s)

    def latest(self) -> list[Step]:
        return [*self._head, *self.recent][-3:]

    def update(self) -> None:
        totals = self._ring.totals()
        new, self.steps_read = self._ring.steps(self.steps_read, totals.timed_batches), totals.timed_batches
        if self._usual:
            for step in new:
                self._add(step, self._usual.without_pause(step))
        else:
            self._head += new
            if len(self._head) >= steps.HEAD:
                self._end_warm_up(totals)
        for name in ("timed_batches", "timed_samples", "wait_s", "step_s", "starts", "start_s"):
            setattr(totals, name, max(0, getattr(totals, name) - getattr(self._left_out, name)))
        self.totals = totals

    def finish(self) -> None:
        """No further step will come."""
        self.update()
        if self._head:
            self._end_warm_up(self.totals)
            self.update()

    def _end_warm_up(self, totals: Totals) -> None:
        head, self._head, out = self._head, [], self._left_out
        count = steps.warm_up(head[: steps.HEAD], totals.first_step_trained)
        for step in head[:count]:
            out.timed_batches += 1
            out.timed_samples += step.samples
            out.wait_s += step.wait_s
            out.step_s += step.step_s
            out.starts += step.starts_epoch
            out.start_s += step.starts_epoch * step.wait_s
        self._usual, one_off = steps.UsualStep(head[count:]), steps.one_off(head[count:])
        for step in head[count:]:
            self._add(step, self._usual.without_pause(step, step is one_off), step is one_off)

    def _add(self, step: Step, plain: Step, is_one_off: bool = False) -> None:
        """`plain` is the step without what else the script did in it."""
        at_s, beyond_s = step.arrived - self._began, step.step_s - plain.step_s
        self._left_out.step_s += beyond_s
        self.pause_s += 0 if is_one_off else beyond_s
        self.timeline.add(Stretch(at_s - step.wait_s, at_s + step.step_s, step.wait_s, step.step_s))
        self.recent.append(plain)
        if not step.starts_epoch:
            self._waits[round(math.log(max(step.wait_s, _SHORTEST_S)) / _BIN)] += 1
            self.longest_wait_s = max(self.longest_wait_s, step.wait_s)
        elif len(self.epoch_starts_s) < _MOST_STARTS:
            self.epoch_starts_s.append(step.wait_s)

    def wait_quantile_s(self, share: float) -> float | None:
        """Within epochs."""
        rank = share * self._waits.total()
        for bin in sorted(self._waits):
            if (rank := rank - self._waits[bin]) <= 0:
                return min(math.exp(bin * _BIN), self.longest_wait_s)
        return None


@dataclass
class Collector:
    folder: Path

    def __post_init__(self) -> None:
        self.began = time.monotonic()
        self.recordings: dict[str, Recording] = {}
        self.is_full = False

    def update(self) -> None:
        for path in sorted(self.folder.glob("*.loader")):
            if path.stem not in self.recordings:
                if len(self.recordings) < MOST_LOADERS:
                    self.recordings[path.stem] = Recording(path, self.began)
                else:
                    self.is_full = True
                    path.with_suffix(".ring").unlink(missing_ok=True)
                    path.unlink()
        for recording in self.recordings.values():
            recording.update()
