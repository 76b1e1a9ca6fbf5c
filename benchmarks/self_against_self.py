"""How often one real loader, measured against itself, is called faster or slower. Target: at most 5%.

Copies of one configuration, which differ only in their seed, take their five repeats in rounds as any sweep does.
Every pair of them is then judged as the report would.
"""

import argparse
import sys
from collections import Counter
from itertools import combinations
from statistics import median

from harness import trials

from loaderbench.results.grouping import group
from loaderbench.results.statistics import Sample, ratio

KEYS = "dataset.samples=16000 dataset.image_size=64 batch_size=32 protocol.seconds=0.5 repeats=5"
TARGET = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=40)
    copies = parser.parse_args().copies
    with trials() as run:
        rows = run(f"{KEYS} seed=range(0,{10 * copies},10)")
    by_copy = group(rows, lambda row: row["seed"]).values()
    speeds = [Sample.of([row["samples_per_s"] for row in own]) for own in by_copy]
    verdicts = Counter(ratio(a, b).verdict for a, b in combinations(speeds, 2))
    wrong = (verdicts["faster"] + verdicts["slower"]) / verdicts.total()
    print(f"{copies} copies, whose repeats differ by {median(speed.spread or 0 for speed in speeds):.1%} in the median")
    print(f"Of {verdicts.total()} pairs, one is called faster in {wrong:.1%} (target {TARGET:.0%}): {dict(verdicts)}")
    return int(wrong > TARGET)


if __name__ == "__main__":
    sys.exit(main())
