"""A sweep of 500 trials, a fifth of which crash, hang or are killed, itself stopped twice while trials are frozen.

Targets: exactly 500 rows, each with the status that its fault calls for; flat memory; nothing left behind.
"""

import csv
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import unruly
from leftovers import Scene

TRIALS = 500
KEYS = "workers=0,2 batch_size=1,2,3,4,5 repeats=50 gpus=0 timeout_s=2 out=out"
KEYS += " protocol=epochs protocol.epochs=1 protocol.confirm_s=0"
STOPS = {40: signal.SIGINT, 80: signal.SIGKILL}  # by the number of records
MOST_GROWTH_MB = 20


def run_sweep(scene: Scene, stop_at: int = TRIALS) -> dict[int, float]:
    """Returns the megabytes that the sweep and its fork server hold, by the number of records."""
    sweep = scene.start("run", "-m", "loader=custom", f"loader.factory={unruly.__file__}:Unruly", *KEYS.split())
    memory = {}
    while sweep.poll() is None and (records := len(list(scene.root.glob("out/trials/*.json")))) < stop_at:
        with suppress(psutil.Error):
            pages = [process.memory_info() for process in (sweep, *sweep.children())]
            memory[records] = sum(own.rss - own.shared for own in pages) / 1e6  # files' pages come and go
        time.sleep(0.2)
    if stop_at in STOPS:
        while sweep.poll() is None and not has_frozen(scene):
            time.sleep(0.01)
        os.killpg(sweep.pid, STOPS[stop_at])
    sweep.wait()
    return memory


def has_frozen(scene: Scene) -> bool:
    with suppress(psutil.Error):
        return any(process.status() == psutil.STATUS_STOPPED for process in scene.processes())
    return False


def main() -> int:
    left = []
    with tempfile.TemporaryDirectory() as temporary:
        scene = Scene(root := Path(temporary))
        for stop_at in (*STOPS, TRIALS):
            memory = run_sweep(scene, stop_at)
            left += scene.leftovers()
        with (root / "out" / "trials.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
    faults = [unruly.fault_of(*(int(row[key]) for key in ("repeat", "workers", "batch_size"))) for row in rows]
    wrong = [row for row, fault in zip(rows, faults, strict=True) if row["status"] != unruly.STATUS[fault]]
    first = min(records for records in memory if records > max(STOPS) + 10)
    growth = memory[max(memory)] - memory[first]
    print(f"{len(rows)} rows of {len({row['trial_id'] for row in rows})} trials, {sum(map(bool, faults))} with a fault")
    sliced = sum(row["sliced"].lower() == "true" for row in rows)
    print(f"{sliced} took turns in slices")
    print(f"Rows with the wrong status: {[(row['status'], row['message']) for row in wrong]}")
    print(f"Memory: {memory[first]:.0f} MB at trial {first}, and {growth:+.1f} MB by trial {max(memory)}")
    print(f"Left behind: {left}")
    return int(len(rows) != TRIALS or bool(wrong or left or not sliced) or abs(growth) > MOST_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
