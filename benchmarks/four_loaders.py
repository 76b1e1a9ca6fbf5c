"""A race of the four default libraries, beside a noisy neighbour and on a quiet machine.

Targets: beside the neighbour it ends in 120 s, with each entry decided or known to ±5%; and on the quiet machine each
ratio is within 5% of that of bare `for` loops over many whole epochs of the same loaders.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from harness import command, sheet
from neighbour import neighbour

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.sweep.plan import in_rounds
from loaderbench.sweep.sweep import Sweep
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.opening import loader_under_test
from loaderbench.trial.rank import RankContext

KEYS = "loader=pytorch,torchdata,webdataset,deeplake dataset.samples=16000 dataset.image_size=64 batch_size=32"


def bare_loop(job: TrialJob, context: RankContext) -> Outcome:
    """Two whole epochs, each with its start."""
    loader, began = loader_under_test(job, context).open(), time.monotonic()
    samples = sum(len(batch["image"]) for _ in range(2) for batch in loader)
    return Outcome(metrics={"samples_per_s": samples / (time.monotonic() - began)})


def bare_speeds(rounds: int) -> dict[str, float]:
    configs, options = expand([*KEYS.split(), "gpus=0"], True, Groups())
    speeds: dict[str, list[float]] = {config.loader.name: [] for config in configs}
    with Sweep(options) as sweep:
        for trial in in_rounds("run", sweep.plan(configs), rounds):
            outcome = sweep.runner.run(replace(trial, task=f"{Path(__file__).resolve()}:bare_loop"))
            speeds[trial.plan.config.loader.name].append(outcome.metrics["samples_per_s"])
    return {name: geometric_mean(own) for name, own in speeds.items()}


def race() -> tuple[float, list[dict[str, str]]]:
    with tempfile.TemporaryDirectory() as out:
        seconds, ranked = command(f"run -m {KEYS} repeats=auto", Path(out)), sheet(Path(out) / "ranking.csv")
    entries = (
        f"{row['loader']} {float(row['ratio']):.2f} ({float(row['ratio_low']):.2f}–{float(row['ratio_high']):.2f}) "
        + row["verdict"]
        for row in ranked[1:]
    )
    print(f"{seconds:3.0f} s: {ranked[0]['loader']}, {', '.join(entries)}", flush=True)
    return seconds, ranked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noisy", type=int, default=3, help="races beside the neighbour")
    parser.add_argument("--rounds", type=int, default=8, help="of bare loops")
    arguments, is_met = parser.parse_args(), True
    command(f"prepare -m {KEYS}", Path(tempfile.gettempdir()) / "unused")
    for seed in range(arguments.noisy):
        with neighbour(seed):
            seconds, ranked = race()
        is_met &= seconds <= 120 and all(row["verdict"] in ("slower", "tie") for row in ranked[1:])
    if arguments.rounds:
        (_, ranked), bare = race(), bare_speeds(arguments.rounds)
        for row in ranked[1:]:
            ratio = bare[row["loader"]] / bare[ranked[0]["loader"]]
            print(f"{row['loader']}: {ratio:.3f} in bare loops; the race read {float(row['ratio']) / ratio - 1:+.1%}")
            is_met &= abs(float(row["ratio"]) / ratio - 1) <= 0.05
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
