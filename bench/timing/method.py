"""Choosing how a loader is timed, and doing so."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from loaderbench.timing import protocols
from loaderbench.timing.loop import Loop
from loaderbench.timing.protocols import Timing
from loaderbench.timing.window import Queue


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
    once: bool = False  # a second epoch would not be like the first: the data is cold, remote, or gone
    whole: bool = False  # `steady` times whole epochs
    warnings: tuple[str, ...] = ()

    def for_batches(self, batches: int, needed: int) -> "Method":
        """Given that an epoch has this many batches, and a steady window needs that many."""
        if self.protocol != "steady" or self.whole or batches >= needed:
            return self
        return replace(self, whole=True, warnings=(protocols.too_few_batches(batches, needed),))

    def for_foreign(self, loader: Iterable[Any]) -> "Method":
        """Given a loader that no adapter describes. Its length may choose the method, and is never counted."""
        method = replace(self, once=self.once or hasattr(loader, "__next__"))
        if hasattr(loader, "prefetch_factor") and (workers := getattr(loader, "num_workers", None)) is not None:
            # Its dataset may hold a queue of its own, so this is still no declaration.
            method = replace(method, queue=Queue(workers * (loader.prefetch_factor or 0), max(workers, 1), False))
        if (length := length_of(loader)) is None:
            return method
        return replace(method, length=length).for_batches(length, method.queue.epoch_batches)

    def run(self, loop: Loop) -> Timing:
        if self.protocol == "epochs":
            timing = protocols.epochs(loop, self.epochs)
        elif self.protocol == "cutoff":
            timing = protocols.cutoff(loop, self.batches, self.queue)
        elif self.whole:
            timing = protocols.whole_epochs(loop, self.seconds, self.once)
        else:
            timing = protocols.steady(loop, self.seconds, self.warmup_s, self.queue, self.once, self.length)
        return replace(timing, warnings=self.warnings + timing.warnings)


def length_of(loader: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a DataLoader has __len__ even if its dataset has none
        return len(loader)
    return None


def guessed_queue(workers: int = 0) -> Queue:
    burst = max(workers, 4)
    return Queue(2 * burst, burst, declared=False)
