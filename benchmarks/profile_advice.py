"""Whether the change that `profile --try` advises gives the gain that it promises. Arguments choose the scripts."""

import subprocess
import sys
import time
from pathlib import Path

from harness import profiled

from loaderbench.profile.analysis.answer import gain_text, lines

SCRIPT = Path(__file__).with_name("scripts") / "faults.py"
FAULTS = ("no_workers", "slow_storage", "restarts", "uneven_batches", "step_on_the_cpu")
TARGET = 0.15


def holds(fault: str) -> bool:
    began, profile = time.monotonic(), profiled(sys.executable, SCRIPT, fault, race=True)
    seconds = time.monotonic() - began
    if not profile.advice:
        print(f"{fault}: no advice", *lines(profile), sep="\n  ", flush=True)
        return False
    advice = profile.advice[0]
    real = float(subprocess.check_output([sys.executable, "-W", "ignore", SCRIPT, fault, advice.change]))
    error = real / advice.gain - 1
    promise = f"{advice.change} promised {gain_text(advice)} after {seconds:.0f} s"
    print(f"{fault}: {promise}, and gave {real:.2f}×: {error:+.0%} (target {TARGET:.0%})", flush=True)
    return abs(error) <= TARGET


if __name__ == "__main__":
    sys.exit(int(not all([holds(fault) for fault in sys.argv[1:] or FAULTS])))  # noqa: C419 (each one runs)
