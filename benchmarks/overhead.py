"""What the harness itself costs. Targets: 5 µs a batch, 0.5 s a trial, and 0.5 s for help."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch
from harness import trials

import loaderbench

BATCHES = 20_000


def loop_us(batches: list[object]) -> float:
    """The batches are ready and the step is empty, so all of the time is the loop's."""
    runs = (loaderbench.measure(batches, lambda batch: None, protocol="epochs") for _ in range(7))
    return median(run.seconds for run in runs) / len(batches) * 1e6


def trial_s(keys: str) -> float:
    """The wall time of a sweep's further trials, less the loaders' own."""
    with trials() as run:
        run(keys)
        began = time.monotonic()
        rows = run(f"{keys} repeats=10")
        return float(time.monotonic() - began - sum(row["total_s"] for row in rows)) / len(rows)


def help_s() -> float:
    began = time.monotonic()
    subprocess.run([Path(sys.executable).with_name("loaderbench"), "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> int:
    image = torch.zeros(64, 3, 32, 32)
    audited = [{"id": ids, "image": image} for ids in torch.arange(64 * BATCHES).split(64)]
    real = "dataset.samples=500 dataset.image_size=32 protocol=epochs protocol.epochs=1"
    figures = [
        ("Loop, a batch of (images, labels)", loop_us([(image, image)] * BATCHES), 5, "µs"),
        ("Loop, a batch with 64 ids to copy", loop_us([*audited]), 5, "µs"),
        *(
            (f"A further trial of {name}", trial_s(f"{real} loader={name}"), 0.5, "s")
            for name in ("pytorch", "torchdata", "webdataset", "deeplake")
        ),
        ("loaderbench --help", median(help_s() for _ in range(7)), 0.5, "s"),
    ]
    for name, figure, target, unit in figures:
        print(f"{name:36} {figure:5.2f} {unit:2} (target {target})")
    return int(any(figure > target for _, figure, target, _ in figures))


if __name__ == "__main__":
    sys.exit(main())
