"""`tune` against one pass over the full grid of the same settings, on real loaders.

The grid's highest score is lucky, so its best is found by measuring its top five again, and is then held against the
tuned setting side by side. Targets: within 5% of it, in at most a quarter of the grid's time.
"""

import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from loaderbench.config.groups import Groups
from loaderbench.console import console
from loaderbench.results.folder import ResultFolder
from loaderbench.results.statistics import LogStats, ratio
from loaderbench.sweep.plan import Plan, in_rounds
from loaderbench.sweep.sweep import Sweep
from loaderbench.tune.space import read_axes
from loaderbench.tune.tuning import Budget, Tuning

KEYS = "loader=pytorch,torchdata,webdataset,deeplake gpus=0 repeats=auto"
KEYS += " dataset.samples=8000 dataset.image_size=64 batch_size=32 protocol.seconds=0.7"
KEYS += " decoder=pil,torchcodec normalize=host allocator=default device_prefetch=false"


def speeds(sweep: Sweep, plans: Sequence[Plan], repeats: int) -> list[LogStats]:
    with tempfile.TemporaryDirectory() as out:
        rows = sweep.run(in_rounds("run", plans, repeats), ResultFolder(Path(out)))
    return [LogStats.of([row["samples_per_s"] for row in rows if row["config_id"] == plan.config.id]) for plan in plans]


def best(sweep: Sweep, plans: Sequence[Plan], repeats: int, keep: int) -> list[Plan]:
    scored = zip(speeds(sweep, plans, repeats), plans, strict=True)
    return [plan for _, plan in sorted(scored, key=lambda pair: -pair[0].mean)[:keep]]


def main() -> int:
    console.quiet = True
    axes, options = read_axes(KEYS.split(), Groups())
    with Sweep(options) as sweep, tempfile.TemporaryDirectory() as out:
        grid = sweep.plan([own.at(at) for own in axes.values() for at in product(*map(range, own.space.sizes))])
        sweep.stage(grid)
        speeds(sweep, grid[:1], 1)  # neither side pays for the fork server's start

        began = time.monotonic()
        tuned = Tuning(axes, Budget(trials=24, shuffle_quality=0), sweep).run(ResultFolder(Path(out)))
        tune_s, began = time.monotonic() - began, time.monotonic()
        top = best(sweep, grid, repeats=1, keep=5)
        grid_s = time.monotonic() - began

        assert tuned.winner is not None
        (theirs,), (ours,) = best(sweep, top, repeats=3, keep=1), sweep.plan([replace(tuned.winner, seed=1)])
        share = ratio(*speeds(sweep, [ours, theirs], repeats=10))
    for name, config in (("tune", tuned.winner), ("grid", theirs.config)):
        print(name, config.loader.name, {key: config.keys()[key] for key in axes[config.loader.name].values})
    print(f"tune reaches {share.value:.3f} ({share.low:.3f} to {share.high:.3f}) of the best of {len(grid)} settings")
    print(f"in {tune_s:.0f} s, {tune_s / grid_s:.0%} of the grid's {grid_s:.0f} s")
    return int(share.value < 0.95 or tune_s > grid_s / 4)


if __name__ == "__main__":
    sys.exit(main())
