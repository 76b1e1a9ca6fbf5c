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
    """Time a loader, calling `step` on its batches, and return a `Measurement`.

    `steady` times about `seconds` after a warm-up (of `warmup_s`, or a sixth as long), in which some batches may get no
    step. `epochs` times that many whole epochs, and `cutoff` the first `batches`. `count(batch)` gives the number of
    samples where the batch and its loader leave it in doubt. If batches are dicts with an `id` entry and the ids repeat
    within an epoch or go missing from one, `UsageError` is raised, unless `audit` is off. If CUDA is in use, steps are
    timed on the current device. `units(batch)` gives its tokens or other units without padding, or a pair of that and
    the number with padding.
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
