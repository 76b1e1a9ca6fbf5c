"""What a loader costs, against known costs, and the bound on its speed, against many workers that sleep.

Targets: both costs read within 5% or 20 µs; no library passes its bound; a known serial cost comes within 20% of it.
`costs.py known` or `costs.py bounds` runs one half.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean

from harness import trials

from loaderbench.results.columns import TrialRow
from loaderbench.results.costs import Costs
from loaderbench.results.grouping import configurations

KNOWN = Path(__file__).with_name("known_costs.py")
WORKER_MS, CONSUMER_MS = 0.4, 0.1
OWN = f"loader=custom batch_size=100 loader.factory={KNOWN}"
BURNS = f"+loader.worker_ms={WORKER_MS} +loader.consumer_ms={CONSUMER_MS}"
MODEL = f"model=custom model.factory={KNOWN}:busy_step"
# A name, the factory with its keys, and the ms a sample that it burns beyond WORKER_MS and CONSUMER_MS.
CASES = [
    ("processes", "in_processes", 0),
    ("threads", "in_threads", 0),
    ("a slow start", "in_processes +loader.start_ms=1000", 0),
    ("two ranks", "in_processes ranks=2 workers=1", 0),
    ("taking turns", "in_processes workers=1,2", 0),
    ("a full queue", "in_processes model=emulated model.step_ms=100", 0),
    ("a queue that fills", "in_processes workers=1 +loader.prefetch=16 model=emulated model.step_ms=55", 0),
    ("processes beside a model", f"in_processes {MODEL}", 0),
    ("threads beside a model", f"in_threads {MODEL}", 0),
    ("short epochs", "in_processes +loader.batches=16 +loader.start_ms=500 +loader.persistent=true", 0),
    ("new workers in each epoch", "in_processes +loader.batches=50 +loader.start_ms=500 protocol=epochs", 1000 / 5000),
]
LIBRARIES = ("pytorch", "torchdata", "webdataset", "deeplake", "spdl")
FEW, MANY = 2, 16
SLEEPING = (
    "dataset.samples=12000 dataset.image_size=32 batch_size=16 protocol.seconds=1 "
    f"transform=custom transform.factory={KNOWN}:sleeping_transform"
)

Run = Callable[[str], list[TrialRow]]


def known(run: Run) -> Iterator[tuple[str, bool]]:
    for name, keys, further_ms in CASES:
        for row in run(f"{OWN}:{keys} {BURNS}"):
            truths = {"cpu": WORKER_MS + CONSUMER_MS + further_ms, "consumer": CONSUMER_MS}
            pairs = {part: (1000 * row[f"{part}_ms_per_sample"], 1000 * ms) for part, ms in truths.items()}
            text = ", ".join(f"{part} {read:4.0f} µs (true {true:.0f})" for part, (read, true) in pairs.items())
            yield f"{name:26} {text}", all(abs(read - true) <= max(0.05 * true, 20) for read, true in pairs.values())


def bound_of(rows: list[TrialRow]) -> float:
    """As the report states it."""
    (configuration,) = configurations(rows)
    bound = Costs.of(configuration).bound
    assert bound is not None
    return bound.value


def bounds(run: Run) -> Iterator[tuple[str, bool]]:
    """The bound that is stated with few workers must hold with many."""
    serial = f"{OWN}:in_processes +loader.consumer_ms=0.25 +loader.sleep_ms=2"
    for name, keys in {"a serial cost of 250 µs": serial, **{n: f"{SLEEPING} loader={n}" for n in LIBRARIES}}.items():
        few, many = (run(f"{keys} workers={workers}") for workers in (FEW, MANY))
        speed = geometric_mean(row["samples_per_s"] for row in many)
        bound = min(bound_of(few), bound_of(many))
        text = f"{speed:6,.0f} samples/s with {MANY} workers; bound {bound_of(many):7,.0f}, and {bound_of(few):7,.0f}"
        yield f"{name:26} {text} with {FEW}", (0.8 * bound if keys is serial else 0) <= speed <= bound


def main() -> int:
    missed = False
    with trials() as run:
        for part in (known, bounds):
            for line, is_met in part(run) if part.__name__ in (sys.argv[1:] or [part.__name__]) else ():
                print(line + ("" if is_met else "  MISSED"), flush=True)
                missed |= not is_met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
