"""Real trials, in real time, of loaders whose speed is known. Target: within 1%, on two ranks too."""

import sys
from pathlib import Path

from harness import trials

KNOWN = Path(__file__).with_name("known_speeds.py")
# The factory, its keys, and its true speed with batches of 10.
CASES = [
    ("steady", "", 500),
    ("bursty", "workers=2", 100),
    ("bursty", "workers=4", 200),
    ("deep_queue", f"model=custom model.factory={KNOWN}:slow_first_step", 500),
    ("slow_start", "", 500),
    ("short_last_batch", "", 500),
    ("short_last_batch", "protocol=epochs", 500),
    ("steady", "ranks=2", 1000),
    ("second_rank_at_half_speed", "ranks=2", 500),
]


def main() -> int:
    missed = False
    with trials() as run:
        for name, keys, truth in CASES:
            rows = run(f"loader=custom loader.factory={KNOWN}:{name} batch_size=10 repeats=3 {keys}")
            worst = max((row["samples_per_s"] / truth - 1 for row in rows), key=abs)
            missed |= abs(worst) > 0.01
            print(f"{name:26} {keys.split(' model.')[0]:16} true {truth:5}/s, worst of 3 trials {worst:+.2%}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
