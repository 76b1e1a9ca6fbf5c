"""The timed loop, around any iterable, in the caller's process."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from loaderbench.audit.order import audit_ids, empty_batches, with_way_out
from loaderbench.errors import UsageError, unknown
from loaderbench.ranks.communicator import Communicator
from loaderbench.timing.aggregator import Aggregator, Measurement, UnitCounter, units_as_counted
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.device import DeviceTimer
from loaderbench.timing.loop import Loop
from loaderbench.timing.protocols import Method, guessed_queue

PROTOCOLS = ("steady", "epochs", "cutoff")


def measure(
    iterable: Iterable[Any],
    step: Callable[[Any], object] | None = None,
    *,
    protocol: str = "steady",
    seconds: float = 3.0,
    warmup_s: float | None = None,
    epochs: int = 1,
    batches: int = 10,
    count: Callable[[Any], int] | None = None,
    audit: bool = True,
    units: Callable[[Any], Any] | None = None,
) -> Measurement:
    """Time a loader in this process. If CUDA is in use, steps are timed on the current device.

    Args:
        iterable: The loader. It may be iterated several times.
        step: Is called with each batch, except for some during warm-up.
        protocol: "steady" times a window after warm-up, "epochs" whole epochs, and "cutoff" the first batches.
        seconds: About how long a steady window lasts.
        warmup_s: The warm-up before it. By default a sixth as long.
        epochs: How many epochs "epochs" times.
        batches: How many batches "cutoff" takes.
        count: Gives a batch's number of samples, where its shape is ambiguous.
        audit: Whether to check the `id` entry of batches that are dicts.
        units: Gives a batch's tokens or other units without padding, or a pair of that and the number with padding.

    Raises:
        UsageError: If the samples cannot be counted, or ids repeat within an epoch or go missing from one.
    """
    if protocol not in PROTOCOLS:
        raise unknown("protocol", protocol, PROTOCOLS)
    if not (0 < seconds < float("inf") and epochs >= 1 and batches >= 2):
        raise UsageError("measure() needs seconds above 0, epochs of at least 1 and batches of at least 2.")
    method = Method(
        protocol=protocol, seconds=seconds, warmup_s=warmup_s, epochs=epochs, batches=batches, queue=guessed_queue()
    )
    timer = DeviceTimer(step) if step else None
    reader = BatchReader(count=count, loader=iterable, ids=audit)
    counter = UnitCounter(units, timer) if units else None
    loop = Loop(iterable, counter or timer, reader, Communicator(), settle=timer.wait if timer else lambda: None)
    timing = method.for_own(loop).run(loop)
    if timer:
        timer.correct(loop.epochs)
    if problems := audit_ids([loop.epochs]).problems:
        raise UsageError(" ".join(with_way_out(problems, "audit=False")))
    warnings = (*timing.warnings, *filter(None, [reader.warning]), *empty_batches([loop.epochs]))
    aggregator = Aggregator([loop.epochs], replace(timing, warnings=warnings))
    counted: dict[str, Any] = dict(units_as_counted(aggregator, [counter.counts()])) if counter else {}
    return replace(aggregator.measurement(), **counted)
