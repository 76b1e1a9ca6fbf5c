"""What the harness itself costs. Each line prints its target."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from harness import trials

import loaderbench
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.results.folder import ResultFolder
from loaderbench.sweep.plan import in_rounds
from loaderbench.sweep.sweep import Sweep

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


def fast_trial(name: str) -> Iterator[tuple[str, float, float, str]]:
    """A 3 s trial of a loader that costs nothing, by the wall clock and on the disk."""
    keys = f"gpus=0 loader=custom loader.factory={Path(__file__).with_name('known_speeds.py')}:{name}"
    configs, options = expand(keys.split(), False, Groups())
    with Sweep(options) as sweep, tempfile.TemporaryDirectory() as out:
        first, second = in_rounds("run", sweep.plan(configs), 2)
        sweep.runner.run(first)  # which waits for the fork server
        began = time.monotonic()
        (row,) = sweep.run([second], ResultFolder(Path(out)))
        assert row["status"] == "ok", row["message"]
        yield f"A trial of {name}", time.monotonic() - began, 6, "s"
        yield "  and its files", sum(file.stat().st_size for file in Path(out).rglob("*")) / 1e6, 10, "MB"


def help_s() -> float:
    began = time.monotonic()
    subprocess.run([Path(sys.executable).with_name("loaderbench"), "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> int:
    image = torch.zeros(64, 3, 32, 32)
    audited = [{"id": ids, "image": image} for ids in torch.arange(64 * BATCHES).split(64)]
    real = "dataset.samples=500 dataset.image_size=32 protocol=epochs protocol.epochs=1"
    figures = [
        ("Loop, a batch of (images, labels)", loop_us([(image, image)] * BATCHES), 2, "µs"),
        ("Loop, a batch with 64 ids to copy", loop_us([*audited]), 2, "µs"),
        *(
            (f"A further trial of {name}", trial_s(f"{real} loader={name}"), 0.15, "s")
            for name in ("pytorch", "torchdata", "webdataset", "deeplake")
        ),
        *fast_trial("instant_and_endless"),
        *fast_trial("instant"),
        ("loaderbench --help", median(help_s() for _ in range(7)), 0.5, "s"),
    ]
    for name, figure, target, unit in figures:
        print(f"{name:36} {figure:5.2f} {unit:2} (target {target})")
    return int(any(figure > target for _, figure, target, _ in figures))


if __name__ == "__main__":
    sys.exit(main())
