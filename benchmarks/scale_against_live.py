"""The projection from a one-rank trial of a loader that sleeps for random times, against the live run on 4 ranks."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from torch.utils.data import DataLoader, IterableDataset

BARRIERS = "bsp,ssp,asp,pbsp,pssp"
TARGET = 0.05
SAMPLE = 1  # the default of 10 would be every peer, and pBSP the same as BSP
MEAN_S = 0.02


class Sleeper(IterableDataset):
    """Endless batches, each after an exponential time. No two ranks or trials sleep alike."""

    def __init__(self, spec):
        self.batch, self.mean_s = [0] * spec.batch_size, MEAN_S * max(spec.workers, 1)

    def __iter__(self):
        rng = Random()
        while True:
            time.sleep(rng.expovariate(1 / self.mean_s))
            yield self.batch


def sleeper(spec):
    return DataLoader(Sleeper(spec), batch_size=None, num_workers=spec.workers, collate_fn=list)


def loaderbench(*arguments: object) -> None:
    command = [Path(sys.executable).with_name("loaderbench"), *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def speeds(sheet: Path) -> dict[str, float]:
    with sheet.open(encoding="utf-8") as file:
        return {row["barrier"]: float(row["samples_per_s"]) for row in csv.DictReader(file)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--barriers", default=BARRIERS)
    parser.add_argument("--seconds", type=float, default=60, help="of each live trial; the one-rank trial takes thrice")
    parser.add_argument("--step-ms", type=float, default=20)
    parser.add_argument("--stragglers", type=float, default=0, help="a share of the ranks, 3 times slower")
    arguments = parser.parse_args()
    ranks, step_ms, stragglers = arguments.ranks, arguments.step_ms, arguments.stragglers

    run = ["run", "-m", "loader=custom", f"loader.factory={__file__}:sleeper", "gpus=0", "repeats=1"]
    run.append(f"workers={arguments.workers}")
    with tempfile.TemporaryDirectory() as scratch:
        alone, live = Path(scratch, "alone"), Path(scratch, "live")
        loaderbench(*run, f"protocol.seconds={3 * arguments.seconds}", f"out={alone}")
        options = ["--ranks", ranks, "--step-ms", step_ms, "--sample", SAMPLE, "--barriers", arguments.barriers]
        loaderbench("scale", alone, *options, "--stragglers", stragglers, "--slowdown", 3)
        model = ["model=emulated", f"model.step_ms={step_ms}", f"model.stragglers={stragglers}", "model.slowdown=3"]
        model.append("model.overlap=false")  # as in the replay, a batch is asked for once the step is done
        cluster = [f"ranks={ranks}", f"barrier={arguments.barriers}"]
        cluster += [f"barrier.sample={SAMPLE}"] * bool({"pbsp", "pssp"} & {*arguments.barriers.split(",")})
        loaderbench(*run, *model, *cluster, f"protocol.seconds={arguments.seconds}", f"out={live}")
        projected, measured = speeds(alone / "scale.csv"), speeds(live / "trials.csv")

    print(f"Samples/s on {ranks} ranks, β = {SAMPLE} (target: within {TARGET:.0%})\n{'':6}projected      live")
    errors = {name: speed / measured[name] - 1 for name, speed in projected.items()}
    for name, error in errors.items():
        print(f"{name:6}{projected[name]:9,.0f}{measured[name]:10,.0f}{error:+8.1%}")
    return int(max(map(abs, errors.values())) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
