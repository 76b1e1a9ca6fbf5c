"""Does preparing grow linearly, stay small in memory, and find its earlier work quickly?"""

import argparse
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from loaderbench.datasets import catalog
from loaderbench.datasets.prepared import Prepared

MEMORY_GB = 1
FOUND_S = 2
GROWTH = 1.5  # the time per image at full size, over that at a tenth


def memory() -> int:
    """Of this process and its workers, shared pages counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(name: str, knobs: dict[str, Any], data_dir: Path, misses: list[str]) -> tuple[Prepared, float]:
    """Print a row, and return the data with its seconds per image."""
    readings, done = [memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            readings.append(memory())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    catalog.prepare(name, knobs, "train", data_dir)
    built = time.perf_counter()
    done.set()
    data = catalog.prepare(name, knobs, "train", data_dir)
    found, peak = time.perf_counter() - built, max(readings) / 1e9
    title = f"{name}, {len(data):,} of side {data.manifest.widths[0]}"
    print(
        f"{title:32}{built - started:10.1f}{len(data) / (built - started):10,.0f}{peak:10.2f}{found:10.2f}", flush=True
    )
    if peak > MEMORY_GB or found > FOUND_S:
        misses.append(title)
    return data, (built - started) / len(data)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=450_000, help="of the largest set; the others have a tenth")
    images = parser.parse_args().images
    misses: list[str] = []
    print(f"{'':32}{'seconds':>10}{'images/s':>10}{'peak GB':>10}{'found, s':>10}")
    print(f"{'target':52}{MEMORY_GB:10}{FOUND_S:10}")
    with tempfile.TemporaryDirectory() as scratch:
        measure("random", {"samples": images // 10}, Path(scratch), misses)
        costs: dict[str, list[float]] = {"random": [], "folder": []}
        for count in (images // 10, images):
            data, cost = measure("random", {"samples": count, "image_size": 32}, Path(scratch), misses)
            costs["random"].append(cost)
            # Its files serve as a user's folder, with a class for each thousand.
            costs["folder"].append(measure("folder", {"path": str(data.folder / "images")}, Path(scratch), misses)[1])
    for name, (small, large) in costs.items():
        print(f"{name}: time per image grows {large / small:.2f} times for ten times the images (target {GROWTH})")
        if large / small > GROWTH:
            misses.append(f"growth of {name}")
    if misses:
        print("MISSED:", "; ".join(misses))
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
