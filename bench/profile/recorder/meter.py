"""One loader's waits and steps in one process."""

import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loaderbench.profile.recorder import channel, hazards, inspection
from loaderbench.profile.recorder.channel import Facts, HostStep, Ring, Totals
from loaderbench.profile.recorder.clocks import Clock, DeviceClock, HostClock, Training, Usage
from loaderbench.timing import counting
from loaderbench.timing.counting import Batching, counter

Span = tuple[Clock, Any, Any]  # two marks of one clock
_EACH_AT_FIRST, _THEN_EVERY_S = 32, 0.2  # after a step the caches are cold, so adding up many at once is far cheaper
_HANDLE_BATCHES = 100  # in which it is seen whether the dataset reads through a shared handle
_CACHE_BATCHES = 4  # in which it is seen whether the dataset keeps its samples


@dataclass(slots=True)
class Batch:
    """A batch that has arrived. Its step lasts until the next one is asked for."""

    clock: Clock
    waits: list[Span]
    began: Any
    arrived: float
    samples: int
    starts_epoch: bool
    is_first: bool
    copies: list[Span]  # to the device, within `waits`
    usage: Usage | None
    ended: Any = None
    trained: bool = False
    interrupted: bool = False
    host: HostStep = HostStep()  # noqa: RUF009 (immutable)


@dataclass(slots=True)
class Epoch:
    """One pass over a loader."""

    meter: "Meter"
    loader: Any  # until its first batch. `for batch in DataLoader(…)` keeps only the iterator
    waits: list[Span]  # for its next batch, so far
    batches: int = 0
    samples: int = 0
    number: int = 0
    in_step: Batch | None = None
    asked: Any = None
    repeat_check: hazards.RepeatCheck | None = None
    samples_if_repeated: int = 0  # which also shows workers that each shuffle all the data in their own way


class Meter:
    def __init__(self, folder: Path, key: str, facts: Facts, training: Training, times_host: bool) -> None:
        self.key, self.facts, self.totals = key, facts, Totals()
        self.clock: Clock = HostClock()
        self.handles = hazards.SharedHandles()
        self.thread = 0  # that took the latest batch
        self.host = HostStep()  # the sum of its steps, with `times_host`
        self._training, self._times_host = training, times_host
        self._copies: list[Span] = []
        self._kept: tuple[Any, dict[str, int]] | None = None  # the dataset, and what it held after its first batch
        self._watches_handles = bool(self.handles.files)
        self._folder, self._ring = folder, Ring(folder / f"{key}.ring", create=True)
        self._unread: deque[Batch] = deque()
        self._shutdown: list[Span] = []  # of the last epoch, which the next one pays for
        self._latest: Epoch | None = None
        self._peeks = 0
        self._batching = Batching()
        self._count: counting.Count | None = None
        self._orders: set[object] = set()  # the first two
        self._position, self._due = (0, 0), 0.0

    def open(self, loader: Any, opening: Span) -> Epoch:
        """`iter(loader)` has returned."""
        latest = self._latest
        # A single batch is a peek at the data, unless it goes on: then each step calls next(iter(loader)).
        self._peeks = self._peeks + 1 if latest and latest.batches == 1 and latest.in_step else 0
        if latest and latest.in_step and self._peeks > 1 and latest.in_step.clock is opening[0]:
            self._end_host_step(latest)
            self._end_step(latest, opening[1])
        waits, self._shutdown = [*self._shutdown, opening], []
        return Epoch(self, loader, waits)

    def ask(self, epoch: Epoch) -> None:
        self._end_host_step(epoch)  # before the mark, or reading the clocks would count as waiting
        epoch.asked = self.clock.mark()
        if epoch.in_step:
            self._end_step(epoch, epoch.asked if epoch.in_step.clock is self.clock else epoch.in_step.clock.mark())
        # Only now and then, since it is slow: a script may start CUDA in its first steps.
        if self.totals.batches.bit_count() == 1 and self._look_for_gpu():
            epoch.asked = self.clock.mark()
        if self._watches_handles and self.totals.batches:
            self.handles.mark()

    def copied(self, began: Any, blocking: bool) -> None:
        """Accelerate has copied a batch to the device while it was waited for. That is a part of the step."""
        self._copies.append((self.clock, began, self.clock.mark()))
        if blocking and self.facts.on_gpu:
            self._learn(blocking_copy=True)

    def interrupt(self) -> None:
        """This thread validates or saves."""
        if self._latest and self._latest.in_step and self.thread == threading.get_ident():
            self._latest.in_step.interrupted = True

    def arrive(self, epoch: Epoch, batch: Any) -> None:
        clock, totals = self.clock, self.totals
        mark, now = clock.mark(), time.monotonic()
        waits, epoch.waits = [*epoch.waits, (clock, epoch.asked, mark)], []
        if not epoch.batches:
            self._begin_epoch(epoch)
        samples = 0 if self.facts.uncounted else self._samples(batch)
        copies, self._copies, self.thread = self._copies, [], threading.get_ident()
        step = Batch(clock, waits, mark, now, samples, not epoch.batches, not totals.batches, copies, None)
        epoch.in_step = step
        epoch.batches += 1
        epoch.samples += samples
        totals.batches += 1
        totals.samples += samples
        totals.first_epoch_batches += epoch.number == 1
        if totals.batches == 1:
            totals.first_start_s = _seconds(waits)
        if epoch.repeat_check and (repeats := epoch.repeat_check.add(batch)) is not None:
            epoch.repeat_check = None
            self._learn(repeats=repeats or self.facts.repeats)
        if self._watches_handles:
            self._look_at_handles()
        if self._kept and totals.batches == _CACHE_BATCHES:
            self._look_for_cache(*self._kept)
        self._position = self._training_position()
        if totals.batches <= _EACH_AT_FIRST or now >= self._due:
            self._due = now + _THEN_EVERY_S
            self.read_steps()
        else:
            self._ring.put_totals(totals)  # the counts stay exact if the process is killed
        if self._times_host:
            step.usage = Usage.now()

    def exhaust(self, epoch: Epoch) -> None:
        if epoch.batches and not epoch.waits:
            self._shutdown = epoch.waits = [(self.clock, epoch.asked, self.clock.mark())]
            self.totals.first_epoch_ended |= epoch.number == 1
            if epoch.samples and epoch.samples == epoch.samples_if_repeated:
                self._learn(repeats=True)
        self.read_steps()

    def read_steps(self) -> bool:
        """Adds up the steps that their clock has passed, and publishes the totals. Returns whether that was all."""
        totals, unread = self.totals, self._unread
        while unread and (batch := unread[0]).clock.has_passed(batch.ended):
            if not all(clock.has_passed(later) for clock, _, later in batch.waits):
                break
            unread.popleft()
            if batch.is_first:
                totals.first_step_trained = batch.trained
                continue
            copy_s = _seconds(batch.copies) if batch.copies else 0.0
            wait_s = max(0.0, _seconds(batch.waits) - copy_s)
            step_s = batch.clock.between(batch.began, batch.ended) + copy_s
            kind = batch.starts_epoch, batch.trained, batch.interrupted
            self._ring.put_step(totals.timed_batches, batch.arrived, wait_s, step_s, batch.samples, *kind, *batch.host)
            totals.copy_s += copy_s
            totals.timed_batches += 1
            totals.timed_samples += batch.samples
            totals.wait_s += wait_s
            totals.step_s += step_s
            if batch.starts_epoch:
                totals.starts += 1
                totals.start_s += wait_s
        self._ring.put_totals(totals)
        return not unread

    def look_for_training(self) -> bool:
        """In the step since the latest batch."""
        if (trained := self._training_position() != self._position) and not self.facts.builds_graph:
            self._learn(builds_graph=True)
        return trained

    def _training_position(self) -> tuple[int, int]:
        return self._training.passes, inspection.autograd_position()

    def _look_for_gpu(self) -> bool:
        """Whether it has just changed clocks. The first start is always the host's: no step has been queued yet."""
        self._learn(untimed_device=self._training.untimed_device)
        stream = None if self.facts.in_background else self._training.stream()
        if stream is None or (isinstance(self.clock, DeviceClock) and self.clock.stream == stream):
            return False
        self.clock = DeviceClock(stream)
        self._learn(on_gpu=True)
        return True

    def _look_at_handles(self) -> None:
        if file := self.handles.moved():
            self._learn(shared_file=file.path)
        self._watches_handles = not file and self.totals.batches < _HANDLE_BATCHES

    def _look_for_cache(self, dataset: Any, before: dict[str, int]) -> None:
        least, self._kept = max(_CACHE_BATCHES, self.totals.samples) / 2, None
        grown = (name for name, count in hazards.kept_samples(dataset).items() if count - before.get(name, 0) >= least)
        self._learn(memory_cache=next(grown, None))

    def _end_host_step(self, epoch: Epoch) -> None:
        if (batch := epoch.in_step) and batch.usage:
            batch.host = Usage.now().since(batch.usage)
            self.host = HostStep(*map(sum, zip(self.host, batch.host, strict=True)))

    def _end_step(self, epoch: Epoch, mark: Any) -> None:
        if (batch := epoch.in_step) is None:
            return
        batch.ended, batch.trained, epoch.in_step = mark, self.look_for_training(), None
        self._unread.append(batch)

    def _begin_epoch(self, epoch: Epoch) -> None:
        loader, facts, epoch.loader, self._latest = epoch.loader, self.facts, None, epoch
        self.totals.epochs += 1
        epoch.number = self.totals.epochs
        inner = inspection.unwrapped(loader)
        self._batching, self._count = Batching.of(inner, None), inspection.own_count(loader)
        if epoch.number == 1:
            inspection.describe(loader, facts)
            if facts.settings:
                hazards.describe(inner, facts)
                self._kept = None if inner.num_workers else (inner.dataset, hazards.kept_samples(inner.dataset))
            self._watches_handles &= bool(facts.settings) and hazards.forks(inner)
            channel.write(self._folder / f"{self.key}.loader", facts)
        if len(self._orders) < 2 and not self._peeks and (order := inspection.sampler_order(loader)):
            is_later = bool(self._orders)
            self._orders.add(order)
            self._learn(same_order=is_later and len(self._orders) == 1)
        if epoch.number <= 2 and facts.is_iterable and inner.num_workers > 1:
            epoch.repeat_check = hazards.RepeatCheck(inner.num_workers, facts.unsharded)
            epoch.samples_if_repeated = inner.num_workers * (inspection.length(inner.dataset) or 0)

    def _samples(self, batch: Any) -> int:
        if self._count:
            try:
                return int(self._count(batch))
            except Exception:  # it is not like the first
                pass
        if counting.is_empty(batch):
            return 0
        try:
            count, doubt = counter(batch, self._batching)
            if doubt is None:
                self._count = self._count or count
                return count(batch)
        except Exception:  # a refusal, or an object that objects to being looked at
            pass
        self._learn(uncounted=counting.describe(batch))
        return 0

    def _learn(self, **facts: Any) -> None:
        if any(getattr(self.facts, name) != value for name, value in facts.items()):
            vars(self.facts).update(facts)
            channel.write(self._folder / f"{self.key}.loader", self.facts)


def _seconds(spans: list[Span]) -> float:
    return sum([clock.between(earlier, later) for clock, earlier, later in spans])
