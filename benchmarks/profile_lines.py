"""Whether `profile` names the one slow line of 20 scripts, and leaves 5 healthy ones alone. Arguments choose scripts.

A line is right if it is named first, with the right kind, and within 5 points of the script's own stopwatch.
"""

import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path

from harness import profiled

from loaderbench.processes import free_port
from loaderbench.profile.analysis import answer
from loaderbench.profile.fields import NOTABLE, LoaderProfile, Profile

SCRIPT = Path(__file__).resolve().with_name("scripts") / "planted_lines.py"
MARKS = (re.search(r"# (\w+): (cpu|waiting)$", line) for line in SCRIPT.read_text().splitlines())
PLANTED = {mark[1]: (number, mark[2]) for number, mark in enumerate(MARKS, start=1) if mark}
HEALTHY = ("tensors_in_memory", "workers_keep_up", "stream_keeps_up", "validates_and_logs", "no_loader")
MOST_POINTS, MOST_MISSES = 5, 1


def run(name: str) -> Profile:
    launcher: list[object] = [sys.executable]
    if name.endswith("two_ranks"):
        address = "--master-addr", "127.0.0.1", "--master-port", free_port()
        launcher = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", 2, *address]
    return profiled(*launcher, SCRIPT, name)


def true_share(rank: int) -> float:
    times = [list(map(float, file.read_text().split())) for file in Path().glob(f"{rank}.*.times")]
    return sum(planted for planted, _ in times) / sum(map(sum, times))


def judged(name: str, loader: LoaderProfile) -> tuple[bool, str]:
    (line, kind), share = PLANTED[name], true_share(loader.rank)
    if not loader.lines:
        return False, f"{share:.0%}: no line was named"
    first = loader.lines[0]
    points = 100 * (first.share - share)
    is_right = (Path(first.file).name, first.line, first.kind) == (SCRIPT.name, line, kind)
    said = f"{share:.0%} {kind} at line {line}: named {first.line}, {points:+.1f} points, {first.kind} ({first.calls})"
    if (loader.load_queued_share or 0) >= NOTABLE:
        said += f", waited {loader.load_queued_share:.0%} of its time for a core"
    return is_right and abs(points) <= MOST_POINTS, said


def planted(name: str) -> tuple[bool, str]:
    ranks = [judged(name, loader) for loader in run(name).training]
    return bool(ranks) and all(is_right for is_right, _ in ranks), "; ".join(said for _, said in ranks)


def healthy(name: str) -> tuple[bool, str]:
    profile = run(name)
    is_quiet = profile.bottleneck != "loader" and not (profile.findings or profile.advice or profile.problems)
    said = [each.code for each in profile.findings] + profile.problems
    return is_quiet, ", ".join(said) or answer.lines(profile)[0]


def main() -> int:
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    results = {}
    for name in sys.argv[1:] or [*PLANTED, *HEALTHY]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            results[name], said = (planted if name in PLANTED else healthy)(name)
        print(f"{'ok' if results[name] else 'MISS':5}{name:22}{said}", flush=True)
    lines, quiet = ([results[name] for name in names if name in results] for names in (PLANTED, HEALTHY))
    print(f"{sum(lines)} of {len(lines)} lines are right (target: all but {MOST_MISSES}).")
    print(f"{sum(quiet)} of {len(quiet)} healthy scripts got no advice (target: all).")
    return int(lines.count(False) > MOST_MISSES or not all(quiet))


if __name__ == "__main__":
    sys.exit(main())
