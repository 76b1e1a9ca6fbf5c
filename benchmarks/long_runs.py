"""Races and diagnoses of loaders with stalls, slow-downs and slow epoch starts, in periods of up to 10 s.

Each seems faster than an even loader and an 11 ms step, and is slower than both. Targets: the winner and the bottleneck
are right every time, and the long run is within 5% of the truth.
"""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import command, sheet
from uneven import BATCH_SIZE, Pattern

from loaderbench.trial.server import LOCK_VARIABLE

LOADERS = Path(__file__).resolve().with_name("uneven.py")


def is_right(case: int) -> bool:
    pattern, keys = Pattern.of(case), f"loader=custom +loader.case={case} batch_size={BATCH_SIZE}"
    with tempfile.TemporaryDirectory() as temporary:
        folder, lock = Path(temporary), {LOCK_VARIABLE: temporary}  # they sleep, so cases can run side by side

        def bottleneck(loader: str, step_ms: int) -> str:
            job = f"{keys} loader.factory={LOADERS}:{loader} model=emulated model.step_ms={step_ms}"
            command(f"diagnose {job}", folder / loader, **lock)
            return json.loads((folder / loader / "diagnosis.json").read_text())["bottleneck"]

        command(f"run -m {keys} loader.factory={LOADERS}:uneven,{LOADERS}:even repeats=auto", folder / "race", **lock)
        (long,) = (row for row in sheet(folder / "race" / "long_runs.csv") if row["loader.factory"].endswith("uneven"))
        last = sheet(folder / "race" / "ranking.csv")[-1]
        named = bottleneck("uneven", 11), bottleneck("even", 16)
    error = float(long["sustained_samples_per_s"]) / pattern.samples_per_s - 1
    has_lost = last["config_id"] == long["config_id"] and last["verdict"] == "slower"
    print(
        f"{case:2} {pattern.kind:18} truly {pattern.samples_per_s:.0f}/s, long run {error:+.1%}; "
        f"winner {'right' if has_lost else 'WRONG'}; bound by the {named[0]}, and the even loader by the {named[1]}",
        flush=True,
    )
    return has_lost and abs(error) <= 0.05 and named == ("loader", "model")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=12)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(is_right, range(parser.parse_args().cases)))
    print(f"{sum(found)} of {len(found)} cases are right in all respects")
    return int(not all(found))


if __name__ == "__main__":
    sys.exit(main())
