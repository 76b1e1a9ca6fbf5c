"""The timed loop. It only records each step: `protocols.py` decides which of them count."""

import math
import time
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.errors import UsageError
from loaderbench.ranks.barrier import StalenessBarrier
from loaderbench.ranks.communicator import Communicator
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.cpu_meter import CpuMeter, CpuReading

# The batch is asked for and arrives; once every rank has one the step begins, and is done.
_FIELDS = ("asked", "arrived", "began", "done", "samples")
STEP = np.dtype([(name, np.float64) for name in _FIELDS])
pack_step = Struct(f"{len(_FIELDS)}d").pack


@dataclass
class Epoch:
    started: float
    ended: float | None = None  # None if the pass was left before its end
    steps: "array[float]" = field(default_factory=lambda: array("d"))  # flat, so that the loop makes no garbage
    ids: list[Any] = field(default_factory=list)  # per step, as `BatchReader` copied them
    skipped_ids: list[Any] = field(default_factory=list)  # per batch that got no step
    skipped: int = 0  # the samples of those batches
    dropped: int = 0  # of these samples, those left over when another rank's epoch ended
    skipped_wait_s: float = 0.0  # the wait for those that warm-up passed over
    empty: int = 0  # skipped batches that had no samples
    # Where the loop has a `CpuMeter`:
    readings: list[CpuReading] = field(default_factory=list)  # as some of its batches arrived
    edges: list[CpuReading] = field(default_factory=list)  # before its start, and after its end
    emptied: CpuReading | None = None  # after `Loop.empty_queue`

    def __len__(self) -> int:
        return len(self.ids)

    def set_aside(self, samples: int, ids: Any, dropped: bool) -> None:
        self.skipped_ids.append(ids)
        self.skipped += samples
        self.empty += not samples
        self.dropped += samples if dropped else 0

    def bring_ids_to_host(self) -> None:
        for copies in (self.ids, self.skipped_ids):
            copies[:] = [ids.tolist() if getattr(ids, "is_cuda", False) else ids for ids in copies]

    def table(self) -> NDArray[Any]:
        """A copy of the steps, with the fields of `STEP`."""
        return np.array(self.steps).view(STEP)


Step = Callable[[Any], object]
_END: Any = object()
MOST_STEPS = 40_000  # in a stretch that runs for a time; more would only fill the memory and the trace
_LEAST_WAIT = 0.125  # of a step's time; a batch that takes less to get was ready


class Endless(UsageError):
    """An epoch went on far beyond where it should have ended."""


class Loop:
    def __init__(
        self,
        loader: Iterable[Any],
        step: Step | None,
        reader: BatchReader,
        comm: Communicator,
        *,
        lockstep: bool = True,
        staleness: StalenessBarrier | None = None,
        settle: Callable[[], object] = lambda: None,
        wrap_up: Callable[[], object] = lambda: None,
        on_warm: Callable[[], object] = lambda: None,
        heartbeat: Any = None,
        meter: CpuMeter | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """
        Args:
            lockstep: Whether the ranks synchronise before each step. In validation they run freely.
            staleness: A looser barrier, in place of that.
            settle: Waits for the device.
            wrap_up: Is called at each epoch's end, and timed with it.
            on_warm: Is called when warm-up is over.
            heartbeat: Its first item is set after each step, for a watchdog to read.
            meter: Reads the loader's CPU time.
        """
        self.loader, self.step, self.reader, self.comm, self.clock = loader, step, reader, comm, clock
        self.settle, self.wrap_up, self.on_warm, self.meter = settle, wrap_up, on_warm, meter
        self.staleness, self.lockstep = staleness, lockstep and comm.size > 1 and not staleness
        self._sync_step = self._sync_loosely if staleness else comm.sync_step if self.lockstep else None
        self.heartbeat = [0.0] if heartbeat is None else heartbeat
        self.epochs: list[Epoch] = []
        self.longest_epoch = math.inf, math.inf  # in batches and seconds: beyond either, it is taken to be endless
        self._batches: Iterator[Any] = iter(())

    def run(self, steps: float = 1, seconds: float = 0.0, most: int = MOST_STEPS) -> bool:
        """Take `steps`, and up to `most` further ones until `seconds` have passed. False: the epoch ended first."""
        epoch, batches, reader, step = self.epochs[-1], self._batches, self.reader, self.step
        sync_step, clock, heartbeat = self._sync_step, self.clock, self.heartbeat
        note, keep = epoch.steps.frombytes, epoch.ids.append
        meter, thread_time = self.meter, time.thread_time
        done = clock()
        deadline, more, floor = done + seconds, True, -most
        while more:
            asked = done
            if meter:  # as `_charged` does, without the cost of a call
                before = thread_time()
                batch = next(batches, _END)  # this also frees the last batch, which is part of a loader's cost
                meter.consumer_s += thread_time() - before
            else:
                batch = next(batches, _END)
            began = arrived = clock()
            if batch is _END:
                if sync_step:
                    sync_step(False, False)
                return self._end_epoch()
            samples, ids = reader.read(batch)
            if not samples:  # its time goes to the wait for the next
                epoch.set_aside(0, None, dropped=False)
                self._check_length()
                continue
            if meter and arrived >= meter.due:
                epoch.readings.append(meter.read_at_arrival(arrived, len(epoch), epoch.skipped))
                began = arrived = clock()  # it is no part of the step, whose time gives the demand
            steps -= 1
            more = steps > 0 or (arrived < deadline and steps > floor)
            if sync_step:
                everyone_has_a_batch, more = sync_step(True, more)
                if not everyone_has_a_batch:
                    epoch.set_aside(samples, ids, dropped=True)
                    return self._end_epoch()
                began = clock()
            if step:
                step(batch)
            heartbeat[0] = done = clock()
            note(pack_step(asked, arrived, began, done, samples))
            keep(ids)
        return True

    def finish_epoch(self, with_steps: bool = True) -> None:
        while not with_steps and self.skip():
            self._check_length()
        while self.run(100):
            self._check_length()

    def start_epoch(self) -> Epoch:
        if self.staleness:
            self.staleness.restart()
        edges = [self.meter.read_untimed(-1, 0)] if self.meter else []
        self.comm.barrier()
        epoch = Epoch(started=self.clock(), edges=edges)
        self.epochs.append(epoch)
        self._batches = self._charged(iter, self.loader)
        return epoch

    def skip(self, dropped: bool = False) -> bool:
        """Take a batch for the audit alone, without a step. False means that there was none."""
        asked, epoch = self.clock(), self.epochs[-1]
        batch = self._charged(next, self._batches, _END)
        if batch is _END:
            self._batches = iter(())  # not every iterator can be asked twice at its end
            return False
        epoch.set_aside(*self.reader.read(batch), dropped=dropped)
        self.heartbeat[0] = arrived = self.clock()
        epoch.skipped_wait_s += 0 if dropped else arrived - asked
        return True

    def empty_queue(self, most: int) -> None:
        """After the timing: take up to `most` batches, unrecorded, until one is waited for, and read the meter there.

        It does nothing where the epoch has ended, or its steps waited for their batches.
        """
        epoch, steps = self.epochs[-1], self.epochs[-1].table()[-most:]
        if not self.meter or epoch.ended is not None or not len(steps):
            return
        step_s = float(np.mean(steps["done"] - steps["began"]))
        if np.mean(steps["arrived"] - steps["asked"]) > _LEAST_WAIT * step_s:
            return
        taken = epoch.skipped
        for _ in range(most):
            asked = self.clock()
            if (batch := self._charged(next, self._batches, _END)) is not _END:
                taken += self.reader.read(batch)[0]
            if batch is _END or self.clock() - asked > 2 * _LEAST_WAIT * step_s:
                epoch.emptied = self.meter.read_untimed(len(epoch) - 1, taken)
                return

    def _charged(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call the loader, and add this thread's CPU time to the meter."""
        before = time.thread_time()
        result = call(*arguments)
        if self.meter:
            self.meter.consumer_s += time.thread_time() - before
        return result

    def _sync_loosely(self, has_batch: bool, wants_more: bool) -> tuple[bool, bool]:
        assert self.staleness is not None
        self.settle()  # the barrier counts completed steps, and the last one may still be running on the device
        return self.staleness.sync_step(has_batch, wants_more)

    def _check_length(self) -> None:
        epoch, (most_batches, most_s) = self.epochs[-1], self.longest_epoch
        batches, seconds = len(epoch) + len(epoch.skipped_ids), self.clock() - epoch.started
        if batches > most_batches or seconds > most_s:
            remedy = "raise timeout_s if it is only long" if seconds > most_s else "mend its len() if it is only long"
            raise Endless(
                f"The loader seems endless: its epoch has not ended after {batches:,} batches and {seconds:.0f} s, "
                f"so whole epochs cannot be timed or verified. Use protocol=steady, or {remedy}."
            )

    def _end_epoch(self) -> bool:
        epoch = self.epochs[-1]
        self.wrap_up()
        self.settle()
        self.comm.barrier()
        epoch.ended = self.clock()
        if self.meter:
            epoch.edges.append(self.meter.read_untimed(len(epoch) - 1, epoch.skipped))
        # Another rank's epoch ended first. The rest is read untimed, so that the audit can tell dropped from lost.
        while epoch.dropped and self.skip(dropped=True):
            pass
        return False
