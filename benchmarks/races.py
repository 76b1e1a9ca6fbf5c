"""How often a race calls a loader different from itself (target: 5% at most), and finds a planted 15% (90% at least).

The real races are PyTorch's DataLoader, its twin, and a copy that does 15% more work, beside a noisy neighbour.
"""

import argparse
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

from harness import command, sheet
from neighbour import neighbour
from twins import PLANTED

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from simulated_races import race, truth

TWINS = Path(__file__).resolve().with_name("twins.py")
KEYS = "dataset.samples=8000 dataset.image_size=64 batch_size=32 repeats=auto"
GAPS = (1, 0.96, 0.92)
NOISE_AND_ROUNDS = ((0.04, 9), (0.04, 100), (0.1, 100), (0.3, 100))
FIELDS = {
    "2 loaders": {"a": [1], "b": [1]},
    "4 loaders": dict.fromkeys("abcd", (1,)),
    "2 loaders of 3 settings": dict.fromkeys("ab", (1, 1, 1)),
}


def _missed(field: dict[str, Any], rng: random.Random, noise: float, rounds: int, races: int) -> float:
    orders = (race(field, rng, noise, rounds) for _ in range(races))
    pairs = ((one.to_first, truth(one) / truth(first)) for first, *rest in orders for one in rest)
    return fmean(not found.low <= true <= found.high for found, true in pairs)


def _line(races: int, name: str, conditions: tuple[float, int]) -> tuple[str, bool]:
    (noise, rounds), field, rng = conditions, FIELDS[name], random.Random(f"{name} {conditions}")
    count = races if noise <= 0.1 else races // 4
    equal = [one for _ in range(count) for one in race(field, rng, noise, rounds)[1:]]
    slowed = field | {"b": [1 / (1 + PLANTED)] * len(field["b"])}
    planted = [one for _ in range(count) for one in race(slowed, rng, noise, rounds) if truth(one) < 1]
    false, found = (fmean(one.verdict == "slower" for one in own) for own in (equal, planted))
    missed = max(_missed(field | {"b": [gap] * len(field["b"])}, rng, noise, rounds, count) for gap in GAPS)
    line = (
        f"{name}, noise {noise:.0%}, up to {rounds} rounds, {count} races: {false:.1%} called different, "
        f"up to {missed:.1%} of the intervals miss, {found:.1%} of the planted found"
    )
    return line, noise > 0.1 or (false <= 0.05 and found >= 0.9)


def simulated(races: int) -> bool:
    met = []
    with ProcessPoolExecutor() as pool:
        for future in [pool.submit(_line, races, name, one) for name in FIELDS for one in NOISE_AND_ROUNDS]:
            line, is_met = future.result()
            print(line, flush=True)
            met.append(is_met)
    return all(met)


def real(races: int) -> bool:
    false, found, seconds = [], [], []
    adapters = ",".join(f"{TWINS}:{name}" for name in ("Original", "Twin", "Planted"))
    for number in range(races):
        with tempfile.TemporaryDirectory() as temporary, neighbour(number):
            out = Path(temporary)
            seconds.append(command(f"run -m {KEYS} loader.adapter={adapters} seed={100 * number}", out))
            names = {row["config_id"]: row["loader.adapter"].rpartition(":")[2] for row in sheet(out / "trials.csv")}
            ranked = {names[row["config_id"]]: row for row in sheet(out / "ranking.csv")}
        false.append("slower" in (ranked["Original"]["verdict"], ranked["Twin"]["verdict"]))
        found.append(ranked["Planted"]["verdict"] == "slower")
        ratios = (f"{name} {float(row['ratio']):.2f} {row['verdict']}" for name, row in ranked.items())
        print(f"{seconds[-1]:3.0f} s: {', '.join(ratios)}", flush=True)
    print(f"Of {races} races of {median(seconds):.0f} s, {sum(false)} told the twins apart and {sum(found)} found 15%")
    return fmean(false) <= 0.05 and fmean(found) >= 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", type=int, default=400, help="races for each line")
    parser.add_argument("--real", type=int, default=20)
    arguments = parser.parse_args()
    met = [run(count) for run, count in ((simulated, arguments.simulated), (real, arguments.real)) if count]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
