"""`profile` on scripts whose waits are known, and what it costs a script. Arguments choose from: waits, cost."""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from subprocess import PIPE, Popen

import psutil
from harness import profiled

from loaderbench.processes import free_port
from loaderbench.results.statistics import LogStats

SCRIPTS = Path(__file__).with_name("scripts")
ROUNDS = 16
Figures = Iterator[tuple[str, float, float]]  # what, the error or cost in points, and its target


def waits() -> Figures:
    cases = [(workers, share) for workers in (0, 2) for share in (0, 0.2, 0.5, 0.8)]
    profile = profiled(sys.executable, SCRIPTS / "known_waits.py", *(f"{workers}:{share}" for workers, share in cases))
    in_order = sorted(profile.loaders, key=lambda loader: loader.timeline[0].from_s)
    for (workers, share), loader in zip(cases, in_order, strict=True):
        yield f"{share:.0%} with {workers} workers reads {loader.wait_share:.1%}", 100 * (loader.wait_share - share), 2
    address = "--master-addr", "127.0.0.1", "--master-port", free_port()
    torchrun = Path(sys.executable).with_name("torchrun")
    profile = profiled(torchrun, "--nproc-per-node", 2, *address, SCRIPTS / "known_waits.py", "0:0.5")
    assert profile.slowest_rank == 1
    for share, loader in zip((0, 0.5), profile.loaders, strict=True):
        yield f"{share:.0%} on rank {loader.rank} reads {loader.wait_share:.1%}", 100 * (loader.wait_share - share), 2


def cost() -> Figures:
    """The script runs twice, once under `profile`, and the two take turns."""
    plain, pipes = [sys.executable, SCRIPTS / "fixed_step.py"], {"stdin": PIPE, "stdout": PIPE, "text": True}
    with tempfile.TemporaryDirectory() as out:
        profile = [Path(sys.executable).with_name("loaderbench"), "profile", "--out", out, "--"]
        with Popen(plain, **pipes) as alone, Popen([*profile, *plain], **pipes) as watched:
            for workers in (0, 2):
                turn_s(alone, workers), turn_s(watched, workers)
                began, spent = time.monotonic(), sum(psutil.Process(watched.pid).cpu_times()[:2])
                ratios = [turn_s(watched, workers) / turn_s(alone, workers) for _ in range(ROUNDS)]
                beside = (sum(psutil.Process(watched.pid).cpu_times()[:2]) - spent) / (time.monotonic() - began)
                interval = LogStats.of(ratios).interval
                span = f"{interval.low - 1:.2%} to {interval.high - 1:.2%}"
                name = f"Cost with {workers} workers ({span}; the command itself uses {beside:.1%} of a core)"
                yield name, 100 * (interval.value - 1), 1


def turn_s(script: Popen, workers: int) -> float:
    print(workers, file=script.stdin, flush=True)
    return float(script.stdout.readline())


def main() -> int:
    missed = False
    for part in sys.argv[1:] or ["waits", "cost"]:
        for name, figure, target in {"waits": waits, "cost": cost}[part]():
            print(f"{name:80} {figure:+5.2f} (target {target})", flush=True)
            missed |= abs(figure) > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
