"""The protocols that drive the timed loop, and the choice among them. Each says which of its steps count."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from loaderbench.errors import Unsupported, UsageError
from loaderbench.results.columns import CodedWarning
from loaderbench.timing.loop import MOST_STEPS, Endless, Loop
from loaderbench.timing.window import FIRST_STEPS, Queue, Window, steady_steps

_PATIENCE = 5  # short epochs are mostly warm-up: stop at this many times the asked seconds
_MOST_EPOCHS = 1000  # of those that are added to fill the time
_MATERIAL = 0.02  # of an epoch's time: a shorter start is not timed twice
_MOST_BATCHES = 10**7  # in an epoch of unknown length


@dataclass(frozen=True)
class Timing:
    timed_as: str
    windows: list[Window]
    warnings: tuple[CodedWarning, ...] = ()
    length: float = math.inf  # the batches of an epoch on one rank, where that is known


def epochs(loop: Loop, count: int, seconds: float = 0.0) -> Timing:
    """Whole epochs, first batch included: `count` of them, and more until `seconds` have passed."""
    windows: list[Window] = []
    loop.on_warm()
    deadline = loop.clock() + seconds
    while len(windows) < count or loop.comm.broadcast(loop.clock() < deadline and not _has_enough(loop)):
        loop.start_epoch()
        loop.finish_epoch()
        _require_steps(loop)
        windows.append(Window(len(loop.epochs) - 1))
    return Timing("epochs", windows)


def cutoff(loop: Loop, batches: int, queue: Queue) -> Timing:
    """The paper's: stop after a few batches, and leave out the first."""
    epoch = loop.start_epoch()
    loop.run(batches)
    _require_steps(loop)
    if len(epoch) < 2:
        warning = CodedWarning("single_batch", "An epoch has a single batch, so it was timed whole.")
        return Timing("epochs", [Window(0)], (warning,))
    warning = CodedWarning(
        "cutoff_flatters",
        f"The loader works up to {queue.depth} batches ahead, which flatters a cutoff after {len(epoch)}: "
        "use protocol=steady for its real speed.",
    )
    return Timing("cutoff", [Window(0, 1, len(epoch))], (warning,) if queue.depth * 10 > len(epoch) else ())


def steady(loop: Loop, seconds: float, warmup_s: float, queue: Queue, once: bool, length: float) -> Timing:
    """A window of about `seconds` after warm-up, over as many epochs as that takes, or `once` within the first.

    `length` is the batches that an epoch should have. It only keeps the window out of the epoch's tail.
    """
    windows: list[Window] = []
    margin_s, remaining, deadline = seconds / 10, seconds, math.inf
    take_steps = _steps_apart if loop.staleness else _steps_together
    while True:
        epoch = loop.start_epoch()
        warm_up, stop, going = take_steps(loop, queue, warmup_s, remaining + 2 * margin_s, length)
        _require_steps(loop)
        steps = epoch.table()[:stop]
        found = steady_steps(steps["done"], steps["samples"], warm_up, not going, queue, margin_s)
        if found := loop.comm.broadcast(found):
            windows.append(Window(len(loop.epochs) - 1, *found))
            remaining -= loop.comm.broadcast(
                0 if loop.comm.rank else steps["done"][found[1] - 1] - steps["done"][found[0] - 1]
            )
            deadline = min(deadline, loop.clock() + _PATIENCE * seconds)
        elif not windows and (once or len(loop.epochs) > 1):
            return _without_window(loop, seconds, once)
        is_done = going or once or remaining <= 0
        if windows and (is_done or loop.comm.broadcast(loop.clock() > deadline or _has_enough(loop))):
            return Timing("steady", windows)


def whole_epochs(loop: Loop, seconds: float, once: bool, cached_epoch: bool) -> Timing:
    """What stands in for `steady` when an epoch has no room for a window."""
    if once:
        return replace(epochs(loop, 2 if cached_epoch else 1), windows=[Window(0)])
    # One epoch of warm-up starts the workers and the model; the rest of it needs no steps.
    loop.start_epoch()
    if loop.run(FIRST_STEPS):
        loop.finish_epoch(with_steps=False)
    return epochs(loop, 1, seconds)


def long_run(loop: Loop, seconds: float, queue: Queue, once: bool, length: float) -> Timing:
    """Two whole epochs (one, if the data is read `once`) or `seconds` from the first steps on, whichever is shorter."""
    first = loop.start_epoch()
    going = _first_steps(loop, queue)
    deadline = loop.clock() + seconds
    going = going and loop.run(queue.warm_up_steps + queue.window_steps, seconds, 4 * MOST_STEPS)
    _require_steps(loop)
    windows = [Window(0, 1, len(first)) if going else Window(0)]
    if going:
        # Only a second start tells what every epoch pays from what is paid once.
        steps = first.table()
        epoch_s = (steps["done"][-1] - steps["arrived"][0]) * length / len(first)
        if not loop.comm.broadcast(steps["arrived"][0] - first.started > _MATERIAL * epoch_s):
            return Timing("long", windows)
    second = loop.start_epoch()
    is_open = loop.run(1, 0 if going or once else deadline - loop.clock(), 2 * MOST_STEPS)
    if not len(second):
        loop.epochs.pop()  # it can be iterated only once
    elif not (going or once) and len(second) > 1:
        windows.append(Window(1, 1, len(second)) if is_open else Window(1))
    return Timing("long", windows)


def too_little_data(present: int, needed: int, what: str) -> CodedWarning:
    """`what` was counted, such as `samples`."""
    return CodedWarning(
        "too_few_batches",
        f"Too little data to time steadily: supply at least {needed:,} {what}, not {present:,}. "
        "Whole epochs are timed instead, each with its start-up.",
    )


def _has_enough(loop: Loop) -> bool:
    return len(loop.epochs) >= _MOST_EPOCHS or sum(map(len, loop.epochs)) >= 1.5 * MOST_STEPS


def _steps_together(loop: Loop, queue: Queue, warmup_s: float, seconds: float, length: float) -> tuple[int, int, bool]:
    """Warm up, then step for `seconds`. Returns the steps taken by each point, and whether the epoch has more."""
    epoch = loop.epochs[-1]
    if going := _first_steps(loop, queue):
        for _ in range(queue.buffer):  # while a buffer fills, each sample costs more than one read
            loop.skip()
        going = loop.run(queue.warm_up_steps - FIRST_STEPS, warmup_s)
    warm_up = len(epoch)
    loop.on_warm()
    going = going and loop.run(queue.window_steps, seconds)
    if going and loop.comm.broadcast(len(epoch) + len(epoch.skipped_ids) > length - queue.tail):
        loop.finish_epoch()  # the tail is counted back from the end
        going = False
    return warm_up, len(epoch), going


def _steps_apart(loop: Loop, queue: Queue, warmup_s: float, seconds: float, length: float) -> tuple[int, int, bool]:
    """The same for ranks that keep their own pace: from when the last is warm to when the first stops."""
    staleness, epoch = loop.staleness, loop.epochs[-1]
    assert staleness is not None
    # The fast ranks' head start must build up too.
    going = loop.run(queue.warm_up_steps + queue.buffer + 2 * staleness.barrier.staleness, warmup_s)
    while going and not staleness.all_are_warm():
        going = loop.run()
    warm_up = len(epoch)
    going = going and loop.run(queue.window_steps, seconds)
    if going and len(epoch) > length - queue.tail:
        loop.finish_epoch()
        going = False
    if going:
        staleness.sync_step(False, False)
        loop.comm.barrier()  # where the ranks whose epoch ended are waiting
    done = epoch.table()["done"] - epoch.started
    ends = loop.comm.all_gather((done[-1] if len(done) else 0.0, going))
    first_stop = min(end for end, _ in ends)
    return warm_up, int(done.searchsorted(first_stop, "right")), all(going for _, going in ends)


def _first_steps(loop: Loop, queue: Queue) -> bool:
    """Take the first steps, then throw away the batches that piled up behind a slow one.

    Left in the queue they would drain into the window, for minutes if the step is barely faster than the loader.
    """
    held = []
    for _ in range(FIRST_STEPS):
        if not loop.run():
            return False
        loop.settle()
        held.append(loop.clock() - loop.epochs[-1].table()["arrived"][-1])
    steps = loop.epochs[-1].table()
    cycle = max(min(held) + (steps["arrived"] - steps["asked"]).min(), 1e-6)
    # The pile matters only if the loader is the slower of the two, and then it made at most a batch a cycle.
    pile = round((sum(held) - FIRST_STEPS * min(held)) / cycle)
    for _ in range(min(pile, queue.depth + queue.burst) if queue.declared else pile):
        asked = loop.clock()
        if not loop.skip() or loop.clock() - asked > cycle:
            break  # it had to be waited for, so the queue is empty
    return True


def _without_window(loop: Loop, seconds: float, once: bool) -> Timing:
    epoch = loop.epochs[-1]
    text = f"An epoch of {len(epoch)} steps has no room for a steady window, so whole epochs were timed."
    warning = CodedWarning("no_window", text)
    if not once:
        return Timing("epochs", epochs(loop, 1, seconds).windows, (warning,))
    if any(loop.comm.all_gather(epoch.ended is None or bool(loop.step and epoch.skipped > epoch.dropped))):
        raise UsageError("The loader's only epoch has no room for a steady window: time it with protocol=epochs.")
    return Timing("epochs", [Window(0)], (warning,))


def _require_steps(loop: Loop) -> None:
    steps = len(loop.epochs[-1])
    if steps if loop.lockstep else (all if loop.staleness else any)(loop.comm.all_gather(steps)):
        return
    if loop.lockstep or loop.staleness:
        raise Unsupported(f"One of the {loop.comm.size} ranks got no samples, so none could step: use fewer ranks.")
    again = f" in epoch {len(loop.epochs)}: it must be iterable more than once" if len(loop.epochs) > 1 else ""
    raise UsageError(f"The loader delivered no batch{again}.")


@dataclass(frozen=True, kw_only=True)
class Method:
    """A protocol with its knobs, and what is known of the loader and its data."""

    protocol: str
    seconds: float = 3.0
    warmup_s: float | None = None
    epochs: int = 2
    batches: int = 10
    queue: Queue
    length: float = math.inf  # the batches of an epoch on one rank, where that is known
    once: bool = False  # only the first epoch counts: the data is cold or remote, or can be iterated once
    whole: bool = False  # `steady` times whole epochs
    cached_epoch: bool = False  # if it times only the first, a second shows what a library's cache is worth
    long_s: float = 0.0  # above 0 this is a long run, whatever the protocol
    longest_epoch_s: float = math.inf  # for a user's loader without a length
    warnings: tuple[CodedWarning, ...] = ()

    @property
    def wants_window(self) -> bool:
        return self.protocol == "steady" and not self.whole and not self.long_s

    def for_foreign(self, loader: Iterable[Any]) -> "Method":
        """For a loader that no adapter describes. Its length may choose the method, and is never counted."""
        method = replace(self, once=self.once or hasattr(loader, "__next__"))
        if hasattr(loader, "prefetch_factor") and (workers := getattr(loader, "num_workers", None)) is not None:
            # Still a guess, since its dataset may hold a queue of its own.
            method = replace(method, queue=Queue(workers * (loader.prefetch_factor or 0), max(workers, 1), False))
        if (length := length_of(loader)) is None:
            return method
        if method.wants_window and length < (needed := method.queue.epoch_batches):
            method = replace(method, whole=True, warnings=(too_little_data(length, needed, "batches an epoch"),))
        return replace(method, length=length)

    def for_own(self, loop: Loop) -> "Method":
        """For a user's own loader. Its ranks may differ in length, and must all use one method."""
        methods = loop.comm.all_gather(self.for_foreign(loop.loader))
        # Each worker may repeat an iterable dataset, so an epoch can be that many times its len() and still end.
        most = max((method.queue.burst + 1) * method.length + 100 for method in methods)
        loop.longest_epoch = (most, math.inf) if most < math.inf else (_MOST_BATCHES, self.longest_epoch_s)
        return min(methods, key=lambda method: method.length)

    @property
    def window_span(self) -> tuple[float, float]:
        """Where a steady window lies, in seconds after the first steps."""
        warmup_s = self.seconds / 6 if self.warmup_s is None else self.warmup_s
        return warmup_s, warmup_s + self.seconds

    def run(self, loop: Loop) -> Timing:
        try:
            timing = self._run(loop)
        except Endless:
            if self.protocol != "steady" or self.length == math.inf or not (loop.lockstep or loop.comm.size == 1):
                raise
            text = f"The loader went on far beyond its len() of {self.length:,.0f}, so it was timed as endless."
            return replace(self, length=math.inf, whole=False, warnings=(CodedWarning("endless", text),)).run(loop)
        return replace(timing, warnings=self.warnings + timing.warnings, length=self.length)

    def _run(self, loop: Loop) -> Timing:
        if self.long_s and loop.staleness:  # ranks that keep their own pace can stop together only as a window's do
            return replace(steady(loop, self.long_s, 0, self.queue, True, self.length), timed_as="long")
        if self.long_s:
            return long_run(loop, self.long_s, self.queue, self.once, self.length)
        if self.protocol == "epochs":
            return epochs(loop, self.epochs)
        if self.protocol == "cutoff":
            return cutoff(loop, self.batches, self.queue)
        if self.whole:
            return whole_epochs(loop, self.seconds, self.once, self.cached_epoch)
        return steady(loop, self.seconds, self.window_span[0], self.queue, self.once, self.length)


def length_of(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a DataLoader has __len__ even if its dataset has none
        return len(loader)
    return None


def guessed_queue(workers: int = 0) -> Queue:
    burst = max(workers, 4)
    return Queue(2 * burst, burst, declared=False)
