"""The claims of Probabilistic Synchronous Parallel, tried in the replay, whose clock is simulated."""

import argparse
from random import Random
from statistics import pstdev

from loaderbench.ranks.barrier import BARRIERS, Barrier
from loaderbench.scale.projection import speed_alone
from loaderbench.scale.replay import Cluster, Feed, Replay, Trace
from loaderbench.scale.sgd import DIVERGED, LinearModel, SgdRun, train

GOAL = 0.1  # of the error at the start
RATES = (0.5, 1.0, 2.0, 3.0, 4.0)
SAMPLES = (1, 2, 4)  # beside the default


def tightness(feed: Feed, cluster: Cluster, steps: int) -> None:
    alone = speed_alone(feed, cluster)
    barriers = {name: Barrier.named(name) for name in BARRIERS}
    barriers |= {f"pbsp β={sample}": Barrier.named("pbsp", sample=sample) for sample in SAMPLES}
    print(f"{'':12}efficiency  mean spread  deviation of progress")
    for name, barrier in barriers.items():
        replay = Replay(feed, cluster, barrier)
        speed, spread = replay.pace(steps)
        print(f"{name:12}{speed / alone / cluster.ranks:10.1%}{spread:13.1f}{pstdev(replay.progress.completed):23.2f}")


def convergence(feed: Feed, cluster: Cluster) -> None:
    model = LinearModel(cluster.seed)
    print(f"Seconds until the error is {GOAL:.0%} of that at the start, by learning rate")
    print(f"{'':6}" + "".join(f"{rate:>10}" for rate in RATES) + "   updates missed")
    for name in BARRIERS:
        runs = [train(model, feed, cluster, Barrier.named(name), 100, rate, points=1000, goal=GOAL) for rate in RATES]
        print(f"{name:6}" + "".join(f"{_fate(run):>10}" for run in runs) + f"{runs[0].staleness:17.0f}", flush=True)


def _fate(run: SgdRun) -> str:
    if run.errors[-1] <= GOAL:
        return f"{run.times[-1]:.1f}"
    return "diverges" if run.errors[-1] >= DIVERGED else f">{run.times[-1]:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument(
        "--slowdown", type=float, default=4, help="of the step, on 5%% of the ranks; 1 for no stragglers"
    )
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    rng = Random(arguments.seed)
    feed = Feed(Trace([[(rng.expovariate(10), 64) for _ in range(100_000)]]))
    cluster = Cluster(
        ranks=arguments.ranks, step_ms=100, stragglers=0.05, slowdown=arguments.slowdown, seed=arguments.seed
    )
    print(f"{cluster.ranks:,} ranks, exponential batch times of 100 ms on average, no prefetch, a 100 ms step")
    print(f"that {cluster.slow_ranks} of them take {cluster.slowdown:g} times as long over.")
    tightness(feed, cluster, arguments.steps)
    convergence(feed, cluster)


if __name__ == "__main__":
    main()
