"""How long `loaderbench report` takes over 10,000 simulated trials that give every figure several panels."""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import simulated

TARGET_S = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write the results here, to look at the report")
    arguments = parser.parse_args()

    studies = (
        simulated.study(repeats=arguments.repeats, dataset=dataset, **{"dataset.samples": 1000 * size})
        for size in itertools.count(1)
        for dataset in ("random", "cifar10", "coco")
    )
    rows = list(itertools.islice(itertools.chain.from_iterable(studies), arguments.trials))
    with tempfile.TemporaryDirectory() as scratch:
        folder = simulated.save(arguments.keep or Path(scratch), rows, traces=True)
        start = time.perf_counter()
        command = [Path(sys.executable).with_name("loaderbench"), "report", folder]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        figures, size = len(list(folder.glob("figures/*.png"))), (folder / "report.html").stat().st_size
    print(f"{len(rows):,} trials: {seconds:.1f} s (target: under {TARGET_S} s)")
    print(f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {figures} figures, a page of {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
