"""How often `loaderbench compare` flags simulated pairs of runs: 10 configurations × 5 repeats, with 5% noise."""

import argparse
import random
import sys
from pathlib import Path

from loaderbench.report.comparison import compare
from loaderbench.results.grouping import Configuration, configurations

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import simulated

CASES = (
    ("unchanged", 1.0, "at most 5%"),
    ("one at 0.8 of its speed", 0.8, "at least 90%"),
    ("one takes 1.2 times as long", 1 / 1.2, "at least 90%"),
)


def run(rng: random.Random, factor: float) -> list[Configuration]:
    rows = []
    for workers in range(10):
        speed = 1000 * (factor if workers == 0 else 1)
        rows += simulated.trials(*(speed * rng.lognormvariate(0, 0.05) for _ in range(5)), workers=workers)
    return configurations(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=2000)
    pairs, rng = parser.parse_args().pairs, random.Random(0)
    for name, factor, target in CASES:
        flagged = sum(bool(compare(run(rng, 1), run(rng, factor)).slower) for _ in range(pairs))
        print(f"{name}: {flagged / pairs:.1%} of {pairs:,} pairs flagged (target: {target})")


if __name__ == "__main__":
    main()
