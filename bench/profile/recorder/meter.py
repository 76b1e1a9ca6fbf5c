"""Times one loader's waits and steps in one process, on the host's clock or on a GPU's."""

import os
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from loaderbench.profile.recorder import channel, inspection
from loaderbench.profile.recorder.channel import HostTimes, LoaderFacts, StepRing, Totals
from loaderbench.profile.recorder.equivalence import RepeatCheck, SharedHandles
from loaderbench.timing import counting
from loaderbench.timing.counting import Batching, counter

# The first steps are published one by one, and later ones in bulk, which is far cheaper with cold CPU caches.
_EACH_AT_FIRST, _THEN_EVERY_S = 32, 0.2
_HANDLE_BATCHES = 100  # are watched for reads through a shared file handle
_CACHE_BATCHES = 4  # are watched for a cache of samples that grows


class HostClock:
    def mark(self) -> float:
        return time.monotonic()

    def has_passed(self, mark: float) -> bool:
        return True

    def between(self, earlier: float, later: float) -> float:
        return later - earlier


class DeviceClock:
    """CUDA events in the step's stream. They are read only once the GPU has passed them, so nothing synchronises.

    No work is queued between the two marks of a wait, so a GPU that is still busy passes both at once. The time between
    them is therefore the GPU's idle time, and not the host's wait.
    """

    def __init__(self, stream: Any) -> None:
        self._cuda, self.stream = sys.modules["torch"].cuda, stream

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def has_passed(self, mark: Any) -> bool:
        return bool(mark.query())

    def between(self, earlier: Any, later: Any) -> float:
        return max(0.0, float(earlier.elapsed_time(later)) / 1000)


Clock = HostClock | DeviceClock
Span = tuple[Clock, Any, Any]  # two marks of one clock


class ThreadClocks(NamedTuple):
    """A reading of this thread's clocks on the host."""

    wall_s: float
    thread_s: float  # its CPU time
    queued_s: float  # it was ready to run, and waited for a core
    process_s: float  # the CPU time of all threads

    @classmethod
    def now(cls) -> "ThreadClocks":
        queued_s = 0.0
        with suppress(OSError):  # not Linux
            descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)  # far quicker than a file object
            text = os.read(descriptor, 128)
            os.close(descriptor)
            queued_s = int(text.split()[1]) / 1e9
        return cls(time.monotonic(), time.thread_time(), queued_s, time.process_time())

    def since(self, earlier: "ThreadClocks") -> HostTimes:
        wall, thread, queued, process = (now - then for now, then in zip(self, earlier, strict=True))
        return HostTimes(wall, min(wall, thread + queued), max(0.0, process - thread), min(wall, queued))


class BackwardPasses:
    """How many backward passes this process has run, and on which device. Replays of CUDA graphs count as such."""

    def __init__(self) -> None:
        self.count = 0
        self.untimed_device: str | None = None
        self.cuda_stream: Any = None  # on which they ran

    def add(self, device: Any) -> None:
        """`device` is the loss's, or None for a CUDA graph, which runs on the current one."""
        self.count += 1
        if self.count > 8 and self.count.bit_count() > 1:  # asking for the stream is slow, so only at powers of two
            return
        if device is None or device.type == "cuda":
            self.cuda_stream = sys.modules["torch"].cuda.current_stream(device)
        elif device.type not in ("cpu", "meta"):
            self.untimed_device = device.type

    def position(self) -> tuple[int, int]:
        """Changes with each pass and each operation that autograd records, and so tells training from mere reading."""
        sequence_number = getattr(sys.modules.get("torch.autograd"), "_get_sequence_nr", None)
        return self.count, int(sequence_number()) if sequence_number else 0

    def stream(self) -> Any:
        """The step's CUDA stream. Before any pass on a GPU, the current stream of the GPU with most memory in use.

        An event on any other GPU would create a CUDA context there, which takes memory.
        """
        cuda = getattr(sys.modules.get("torch"), "cuda", None)
        if self.cuda_stream is not None or not (cuda and cuda.is_initialized()):
            return self.cuda_stream
        used = [cuda.memory_allocated(device) for device in range(cuda.device_count())]
        return cuda.current_stream(used.index(max(used))) if any(used) else None


@dataclass(slots=True)
class PendingStep:
    """A step that is not yet published. It lasts from its batch's arrival until the next batch is asked for."""

    clock: Clock
    waits: list[Span]  # for its batch
    began: Any
    arrived: float
    samples: int
    starts_epoch: bool
    is_first: bool  # of all this loader's steps
    copies: list[Span]  # to the device, within `waits`
    host_began: ThreadClocks | None = None
    ended: Any = None
    trained: bool = False
    interrupted: bool = False
    host: HostTimes = HostTimes()  # noqa: RUF009 (immutable)


@dataclass(slots=True)
class LoaderPass:
    """One epoch of a loader: the state that belongs to one `iter(loader)`."""

    meter: "Meter"
    loader: "weakref.ref[Any]"
    kept: Any  # the loader until the first batch, by when that of `for batch in DataLoader(…)` would be gone
    waits: list[Span]  # for the next batch, so far
    batches: int = 0
    samples: int = 0
    number: int = 0  # from 1
    step: PendingStep | None = None  # the one that is running
    asked: Any = None  # when the next batch was asked for
    repeat_check: RepeatCheck | None = None
    samples_if_repeated: int = 0  # if every worker reads all the data. It catches workers that each shuffle it, too


class Meter:
    """The hooks call `open` for each epoch, `ask` and `arrive` around each batch, and `exhaust` at the end.

    `key` names its files in the scratch folder. With `times_host`, it also measures how each step uses the cores.
    """

    def __init__(self, folder: Path, key: str, facts: LoaderFacts, backward: BackwardPasses, times_host: bool) -> None:
        self.key, self.facts, self.totals = key, facts, Totals()
        self.clock: Clock = HostClock()
        self.handles = SharedHandles()
        self.thread = 0  # the one that took the latest batch
        self.host = HostTimes()  # summed over its steps
        self._backward, self._times_host = backward, times_host
        self._copies: list[Span] = []
        self._cached: tuple[Any, dict[str, int]] | None = None  # the dataset, and what it held after its first batch
        self._watches_handles = bool(self.handles.files)
        self._folder, self._ring = folder, StepRing(folder / f"{key}.ring", create=True)
        self._unpublished: deque[PendingStep] = deque()
        self._shutdown: list[Span] = []  # the last epoch's, which counts as a wait for the next one's first batch
        self._latest: LoaderPass | None = None
        self._peeks = 0  # epochs in a row that were dropped after one batch
        self._batching = Batching()
        self._count: counting.Count | None = None
        self._orders: set[object] = set()  # the sampler's first two
        self._position, self._due = (0, 0), 0.0

    @property
    def gpu(self) -> int | None:
        """The index of the GPU whose clock is read."""
        return int(self.clock.stream.device_index) if isinstance(self.clock, DeviceClock) else None

    def open(self, loader: Any, opening: Span) -> LoaderPass:
        """`iter(loader)` has returned, and took the time of `opening`."""
        latest = self._latest
        # One `next(iter(loader))` is a peek at the data. If it is repeated, that is how each step gets its batch.
        self._peeks = self._peeks + 1 if latest and latest.batches == 1 and latest.step else 0
        if latest and latest.step and self._peeks > 1 and latest.step.clock is opening[0]:
            self._end_host_step(latest)
            self._end_step(latest, opening[1])
        waits, self._shutdown = [*self._shutdown, opening], []
        return LoaderPass(self, weakref.ref(loader), loader, waits)

    def ask(self, epoch: LoaderPass) -> None:
        """The script asks for a batch, which ends the step on the previous one."""
        self._end_host_step(epoch)  # before the mark, or reading the clocks would count as waiting
        epoch.asked = self.clock.mark()
        if epoch.step:
            self._end_step(epoch, epoch.asked if epoch.step.clock is self.clock else epoch.step.clock.mark())
        # A script may start CUDA in any of its first steps. Looking is slow, so only at powers of two.
        if self.totals.batches.bit_count() == 1 and self._switch_to_gpu_clock():
            epoch.asked = self.clock.mark()
        if self._watches_handles and self.totals.batches:
            self.handles.mark()

    def arrive(self, epoch: LoaderPass, batch: Any) -> None:
        """The batch is there, which ends the wait and begins a step."""
        clock, totals = self.clock, self.totals
        mark, now = clock.mark(), time.monotonic()
        waits, epoch.waits = [*epoch.waits, (clock, epoch.asked, mark)], []
        if not epoch.batches:
            self._begin_epoch(epoch)
        samples = 0 if self.facts.uncounted else self._samples(batch)
        copies, self._copies, self.thread = self._copies, [], threading.get_ident()
        epoch.step = step = PendingStep(clock, waits, mark, now, samples, not epoch.batches, not totals.batches, copies)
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
        if self._cached and totals.batches == _CACHE_BATCHES:
            self._look_for_cache(*self._cached)
        self._position = self._backward.position()
        if totals.batches <= _EACH_AT_FIRST or now >= self._due:
            self._due = now + _THEN_EVERY_S
            self.publish_steps()
        else:
            self._ring.put_totals(totals)  # so that the counts are exact even if the process is killed
        if self._times_host:
            step.host_began = ThreadClocks.now()

    def exhaust(self, epoch: LoaderPass) -> None:
        """The iterator has raised StopIteration."""
        if epoch.batches and not epoch.waits:
            self._shutdown = epoch.waits = [(self.clock, epoch.asked, self.clock.mark())]
            self.totals.first_epoch_ended |= epoch.number == 1
            if epoch.samples and epoch.samples == epoch.samples_if_repeated:
                self._learn(repeats=True)
        self.publish_steps()

    def copied(self, began: Any, blocking: bool) -> None:
        """Accelerate has copied a batch to the device inside `next()`. That time is moved from the wait to the step."""
        self._copies.append((self.clock, began, self.clock.mark()))
        if blocking and self.facts.on_gpu:
            self._learn(blocking_copy=True)

    def interrupt(self) -> None:
        """This thread validates or saves, so the step that it is in is not a plain one."""
        if self._latest and self._latest.step and self.thread == threading.get_ident():
            self._latest.step.interrupted = True

    def look_for_training(self) -> bool:
        """Whether the script has trained since the latest batch."""
        if (trained := self._backward.position() != self._position) and not self.facts.trains:
            self._learn(trains=True)
        return trained

    def publish_steps(self) -> bool:
        """Writes the steps that their clock has passed into the ring, with the totals. Returns whether none is left."""
        totals, pending = self.totals, self._unpublished
        while pending and (step := pending[0]).clock.has_passed(step.ended):
            if not all(clock.has_passed(later) for clock, _, later in step.waits):
                break
            pending.popleft()
            if step.is_first:
                totals.first_step_trained = step.trained
                continue
            copy_s = _seconds(step.copies) if step.copies else 0.0
            wait_s = max(0.0, _seconds(step.waits) - copy_s)
            step_s = step.clock.between(step.began, step.ended) + copy_s
            kind = step.starts_epoch, step.trained, step.interrupted
            self._ring.put_step(totals.timed_batches, step.arrived, wait_s, step_s, step.samples, *kind, *step.host)
            totals.copy_s += copy_s
            totals.timed_batches += 1
            totals.timed_samples += step.samples
            totals.wait_s += wait_s
            totals.step_s += step_s
            if step.starts_epoch:
                totals.starts += 1
                totals.start_s += wait_s
        self._ring.put_totals(totals)
        return not pending

    def _begin_epoch(self, epoch: LoaderPass) -> None:
        loader, facts, epoch.kept, self._latest = epoch.loader(), self.facts, None, epoch
        self.totals.epochs += 1
        epoch.number = self.totals.epochs
        inner = inspection.unwrapped(loader)
        self._batching, self._count = Batching.of(inner, None), inspection.own_count(loader)
        if epoch.number == 1:
            inspection.describe(loader, facts)
            if facts.settings and not inner.num_workers:
                self._cached = inner.dataset, inspection.cached_samples(inner.dataset)
            self._watches_handles &= bool(facts.settings) and inspection.forks_workers(inner)
            channel.write(self._folder / f"{self.key}.loader", facts)
        if len(self._orders) < 2 and not self._peeks and (order := inspection.sampler_order(loader)):
            is_later = bool(self._orders)
            self._orders.add(order)
            self._learn(same_order=is_later and len(self._orders) == 1)
        if epoch.number <= 2 and facts.is_iterable and inner.num_workers > 1:
            epoch.repeat_check = RepeatCheck(inner.num_workers, facts.unsharded)
            epoch.samples_if_repeated = inner.num_workers * (inspection.length(inner.dataset) or 0)

    def _end_host_step(self, epoch: LoaderPass) -> None:
        if (step := epoch.step) and step.host_began:
            step.host = ThreadClocks.now().since(step.host_began)
            self.host = HostTimes(*map(sum, zip(self.host, step.host, strict=True)))

    def _end_step(self, epoch: LoaderPass, mark: Any) -> None:
        if step := epoch.step:
            step.ended, step.trained, epoch.step = mark, self.look_for_training(), None
            self._unpublished.append(step)

    def _switch_to_gpu_clock(self) -> bool:
        """Returns whether the clock has changed. The first wait is always the host's, as no step is queued yet."""
        self._learn(untimed_device=self._backward.untimed_device)
        stream = None if self.facts.in_background else self._backward.stream()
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
        least, self._cached = max(_CACHE_BATCHES, self.totals.samples) / 2, None
        now = inspection.cached_samples(dataset)
        self._learn(memory_cache=next((name for name in now if now[name] - before.get(name, 0) >= least), None))

    def _samples(self, batch: Any) -> int:
        """The batch's size. If that is ambiguous, the loader is marked as uncounted instead of guessing."""
        if self._count:
            try:  # not `suppress`, which is slower, and this runs for every batch
                return int(self._count(batch))
            except Exception:  # this batch is not like the first
                pass
        if counting.is_empty(batch):
            return 0
        with suppress(Exception):  # the counter refuses, or the batch raises when it is looked at
            count, ambiguity = counter(batch, self._batching)
            if ambiguity is None:
                self._count = self._count or count
                return count(batch)
        self._learn(uncounted=counting.describe(batch))
        return 0

    def _learn(self, **facts: Any) -> None:
        """Updates the facts, and publishes them if they have changed."""
        if any(getattr(self.facts, name) != value for name, value in facts.items()):
            vars(self.facts).update(facts)
            channel.write(self._folder / f"{self.key}.loader", self.facts)


def _seconds(spans: list[Span]) -> float:
    return sum([clock.between(earlier, later) for clock, earlier, later in spans])
