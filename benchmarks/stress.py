"""A sweep of 500 trials, a fifth of which crash, hang or are killed, itself stopped twice and resumed.

Targets: exactly 500 rows, each with the status that its fault calls for; flat memory; nothing left behind.
"""

import csv
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import unruly

TRIALS = 500
KEYS = "workers=0,2 batch_size=1,2,3,4,5 repeats=50 gpus=0 protocol=epochs timeout_s=2 out=out"
STOPS = {40: signal.SIGINT, 80: signal.SIGKILL}  # by the number of records
MOST_GROWTH_MB = 20
MARK = "LOADERBENCH_STRESS"  # every process of the sweep inherits it


def run_sweep(root: Path, stop_at: int = TRIALS) -> dict[int, float]:
    """Returns the megabytes that the sweep and its fork server hold, by the number of records."""
    own = ["loader=custom", f"loader.factory={unruly.__file__}:Unruly"]
    sweep = psutil.Popen(
        [Path(sys.executable).with_name("loaderbench"), "run", "-m", *own, *KEYS.split()],
        cwd=root,
        env=os.environ | {MARK: str(root), "TMPDIR": str(root / "tmp")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    memory = {}
    while sweep.poll() is None and (records := len(list(root.glob("out/trials/*.json")))) < stop_at:
        with suppress(psutil.Error):
            pages = [process.memory_info() for process in (sweep, *sweep.children())]
            memory[records] = sum(own.rss - own.shared for own in pages) / 1e6  # files' pages come and go
        time.sleep(0.2)
    if stop_at in STOPS:
        os.killpg(sweep.pid, STOPS[stop_at])
    sweep.wait()
    return memory


def leftovers(root: Path, shared_memory: set[Path]) -> list[object]:
    """A killed sweep's fork server gets a few seconds to clear up."""
    for _ in range(50):
        everyone = psutil.process_iter(["environ"])
        left = [process for process in everyone if (process.info["environ"] or {}).get(MARK) == str(root)]
        left += [*set(Path("/dev/shm").iterdir()) - shared_memory, *root.glob("tmp/*"), *root.glob("out/**/*.tmp")]
        if not left:
            break
        time.sleep(0.1)
    return left


def main() -> int:
    shared_memory, left = set(Path("/dev/shm").iterdir()), []
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        (root / "tmp").mkdir()
        for stop_at in (*STOPS, TRIALS):
            memory = run_sweep(root, stop_at)
            left += leftovers(root, shared_memory)
        with (root / "out" / "trials.csv").open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
    faults = [unruly.fault_of(*(int(row[key]) for key in ("repeat", "workers", "batch_size"))) for row in rows]
    wrong = [row for row, fault in zip(rows, faults, strict=True) if row["status"] != unruly.STATUS[fault]]
    first = min(records for records in memory if records > max(STOPS) + 10)
    growth = memory[max(memory)] - memory[first]
    print(f"{len(rows)} rows of {len({row['trial_id'] for row in rows})} trials, {sum(map(bool, faults))} with a fault")
    print(f"Rows with the wrong status: {[(row['status'], row['message']) for row in wrong]}")
    print(f"Memory: {memory[first]:.0f} MB at trial {first}, and {growth:+.1f} MB by trial {max(memory)}")
    print(f"Left behind: {left}")
    return int(len(rows) != TRIALS or bool(wrong or left) or abs(growth) > MOST_GROWTH_MB)


if __name__ == "__main__":
    sys.exit(main())
