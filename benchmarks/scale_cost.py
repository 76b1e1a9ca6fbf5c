"""The time and memory of one replay under each barrier, and how they grow with ranks and with steps."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from random import Random

from loaderbench.ranks.barrier import BARRIERS, Barrier
from loaderbench.scale.replay import Cluster, Feed, Replay, Trace

TARGET_S, TARGET_MB = 30, 1000


def cost(name: str, ranks: int, steps: int) -> tuple[float, float]:
    """Seconds of CPU, and the process's peak megabytes."""
    rng = Random(0)
    feed = Feed(Trace([[(rng.expovariate(10), 64) for _ in range(10_000)]]), depth=4)
    start = time.process_time()
    Replay(feed, Cluster(ranks=ranks, step_ms=100), Barrier.named(name)).pace(steps)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    ranks, steps = arguments.ranks, arguments.steps

    print(f"{ranks:,} ranks × {steps:,} steps (target at 1,000 × 1,000: under {TARGET_S} s and {TARGET_MB:,} MB)")
    print("Linear growth would make both ratios 4.")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for name in BARRIERS:
            sizes = (ranks, steps), (ranks // 4, steps), (ranks, steps // 4)
            (seconds, mb), (fewer_ranks, _), (fewer_steps, _) = (fresh.submit(cost, name, *s).result() for s in sizes)
            print(
                f"{name:5}{seconds:6.1f} s of CPU{mb:5.0f} MB   {seconds / fewer_ranks:.1f}× a quarter of the ranks, "
                f"{seconds / fewer_steps:.1f}× a quarter of the steps"
            )


if __name__ == "__main__":
    main()
