"""Every command and Python function, at a usual size and at ten times that: its time and memory beside a floor.

A floor is the least that the job takes in a fresh Python: reading or decoding its data once on all cores, the windows
that it must measure, or the script alone. For a job that opens a loader it includes importing torch. Memory is the peak
of the process tree, with shared pages counted once.

Target: neither time nor memory grows faster than the data.
"""

import argparse
import json
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from user_files import INPUTS

from loaderbench.formatting import amount
from loaderbench.processes import resource_usage, tree

HERE = Path(__file__).resolve().parent
NOISE = 1.2  # how much faster than the data a row may seem to grow
WATCHING_SHARE = 0.02  # of one core, for reading the memory
SHORT = "batch_size=8 protocol.seconds=1 protocol.confirm_s=0"
TRAIN = shlex.join([sys.executable, str(HERE / "scripts" / "photo_epoch.py")]) + " {path}"
CALL = shlex.join([sys.executable, str(HERE / "scripts" / "api_calls.py")])
FLOOR = shlex.join([sys.executable, str(HERE / "floors.py")])


@dataclass(frozen=True)
class Case:
    """In a command, {path} is the input, {data} the keys that name it, and {out} a new folder."""

    name: str
    input: str
    command: str
    floor: tuple[str, ...]  # names in FLOORS, or "windows"
    after: str = ""  # a command that runs first, untimed


PREPARE = "loaderbench prepare {data}"
FLOORS = {
    "start": "python -P -c pass",
    "torch": "python -P -c 'import os, torchvision; os._exit(0)'",
    "list": f"{FLOOR} list {{data_dir}}",
    "read": f"{FLOOR} read {{path}}",
    "decode": f"{FLOOR} decode {{path}}",
    "script": TRAIN,
}


def cases() -> Iterator[Case]:
    """Each one finds the prepared data of those before it."""
    yield Case("--help", "photographs", "loaderbench --help", ("start",))
    for files in ("photographs", "thumbnails", "documents", "recordings", "videos"):
        yield Case("prepare", files, PREPARE, ("decode",))
    yield Case("prepare again", "thumbnails", PREPARE, ("list",), PREPARE)
    for loader in ("webdataset", "ffcv"):
        yield Case(f"prepare {loader}", "thumbnails", f"{PREPARE} loader={loader}", ("torch", "read"), PREPARE)
    yield Case("cache list", "thumbnails", "loaderbench cache list data_dir={data_dir}", ("list",), PREPARE)
    upload = f"{PREPARE} storage=minio"
    yield Case("prepare minio", "photographs", upload, ("read",), PREPARE)

    run, windows = f"loaderbench run {{data}} {SHORT} repeats=3 out={{out}}", ("torch", "windows")
    for files in ("photographs", "documents", "videos"):
        yield Case("run", files, run, windows, PREPARE)
    yield Case("run minio", "photographs", f"{run} storage=minio", windows, upload)
    for files in ("photographs", "documents", "recordings"):
        yield Case("verify", files, "loaderbench verify {data} out={out}", ("torch", "decode"), PREPARE)
    yield Case(
        "diagnose", "photographs", "loaderbench diagnose {data} batch_size=8 budget_s=8 out={out}", windows, PREPARE
    )
    tune = "loaderbench tune {data} tune.trials=6 budget_s=4 protocol.confirm_s=0 out={out}"
    yield Case("tune", "recordings", tune, windows, PREPARE)
    yield Case("profile", "photographs", f"loaderbench profile --out {{out}} -- {TRAIN}", ("script",))

    yield Case("report", "trials", "loaderbench report {path} --out {out}", ("read",))
    yield Case("compare", "trials", "loaderbench compare {path} {path}", ("read",))
    yield Case("scale", "ranks", "loaderbench scale {path} --ranks {count}", ("read",))
    yield Case("load_results", "trials", f"{CALL} load_results {{path}}", ("read",))
    yield Case("measure", "photographs", f"{CALL} measure {{path}} {{out}}", windows)
    yield Case("open_loader", "photographs", f"{CALL} open_loader {{data}}", ("torch",), PREPARE)
    yield Case("open_loader minio", "photographs", f"{CALL} open_loader {{data}} storage=minio", ("torch",), upload)


class Cost(NamedTuple):
    seconds: float
    cpu_s: float
    memory_mb: float


@cache  # so a floor is measured once, and so is what several cases need first
def cost_of(command: str) -> Cost:
    program, *arguments = shlex.split(command)
    began, cpu_before, peak_mb = time.monotonic(), _cpu_of_children(), 0.0
    words = [Path(sys.executable).parent / program, *arguments]
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(words, stdout=output, stderr=output) as process:
        while process.poll() is None:
            watching_since = time.process_time()
            peak_mb = max(peak_mb, resource_usage(tree(process.pid)).memory_mb)
            with suppress(subprocess.TimeoutExpired):
                process.wait((time.process_time() - watching_since) / WATCHING_SHARE)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{command} failed:\n{output.read()}")
    return Cost(time.monotonic() - began, _cpu_of_children() - cpu_before, peak_mb)


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def windows_in(out: Path) -> float:
    return sum(json.loads(record.read_bytes())["row"].get("seconds", 0) for record in out.rglob("trials/*.json"))


def measure(case: Case, size: int, inputs: Path, scratch: Path) -> tuple[Cost, float]:
    """Its cost, and its floor in seconds."""
    files = INPUTS[case.input]
    path, out = files.made(inputs / f"{case.input}-{size}", size), Path(tempfile.mkdtemp(dir=scratch))
    data_dir = scratch / f"data-{case.input}-{size}"
    keys = [f"dataset={files.dataset}", f"dataset.path={path}", f"data_dir={data_dir}", "gpus=0"]
    names = {"path": path, "out": out, "data_dir": data_dir, "count": files.usual * size}
    names = {name: shlex.quote(str(value)) for name, value in names.items()} | {"data": shlex.join(keys)}
    if case.after:
        cost_of(case.after.format(**names))
    cost = cost_of.__wrapped__(case.command.format(**names))
    parts = (
        windows_in(out) if part == "windows" else cost_of(FLOORS[part].format(**names)).seconds for part in case.floor
    )
    return cost, sum(parts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default="", metavar="REGEX", help="only those such as 'verify|prepare.*thumbnails'")
    parser.add_argument("--sizes", default="1,10", metavar="N,…", help="multiples of the usual size (default: 1,10)")
    parser.add_argument("--inputs", type=Path, metavar="DIR", help="keep the made-up files here, for the next run")
    arguments = parser.parse_args()
    sizes, too_steep = [int(size) for size in arguments.sizes.split(",")], []
    cost_of.__wrapped__(FLOORS["torch"])  # into the page cache
    print("| Command | Input | Seconds | Floor, s | Times the floor | CPU, s | Peak MB | The floor is |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as scratch:
        inputs = (arguments.inputs or Path(scratch)).resolve()
        for case in (case for case in cases() if re.search(arguments.rows, f"{case.name} {case.input}")):
            costs, floors = zip(*(measure(case, size, inputs, Path(scratch)) for size in sizes), strict=True)
            seconds, cpu_s, memory_mb = zip(*costs, strict=True)
            ratios = [own / floor for own, floor in zip(seconds, floors, strict=True)]
            counts = " / ".join(f"{INPUTS[case.input].usual * size:,}" for size in sizes)
            cells = [" / ".join(map(amount, column)) for column in (seconds, floors, ratios, cpu_s, memory_mb)]
            row = [f"`{case.name}`", f"{counts} {case.input}", *cells, " + ".join(case.floor)]
            print(f"| {' | '.join(row)} |", flush=True)
            if max(seconds[-1] / seconds[0], memory_mb[-1] / memory_mb[0]) > NOISE * sizes[-1] / sizes[0]:
                too_steep.append(f"{case.name} on {case.input}")
    if too_steep:
        print("MISSED, growing faster than the data:", "; ".join(too_steep))
    return int(bool(too_steep))


if __name__ == "__main__":
    sys.exit(main())
