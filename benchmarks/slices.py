"""Whether taking turns in slices bends a speed: each library in slices and alone, in alternating rounds.

Target: no library's 95% interval lies wholly outside 0.98 to 1.02 of its speed alone. It needs a quiet host.
"""

import argparse
import math
import sys
from collections import defaultdict
from statistics import fmean

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.console import console
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.results.statistics import LogStats
from loaderbench.sweep.plan import paired, trial_of
from loaderbench.sweep.sweep import Sweep

KEYS = "gpus=0 dataset.samples=16000 dataset.image_size=64 batch_size=32 protocol.seconds=1"
MARGIN = 1.02


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loaders", nargs="*", default=[n for n in adapter_names() if find_adapter(n).supports.local])
    parser.add_argument("--rounds", type=int, default=6)
    arguments, is_biased = parser.parse_args(), False
    configs, options = expand([*KEYS.split(), f"loader={','.join(arguments.loaders)}"], True, Groups())
    console.quiet = True
    with Sweep(options) as sweep:
        for plan in (plan for plan in sweep.plan(configs) if not sweep.stage([plan])):
            ratios, were_sliced = defaultdict(list), []
            for repeat in range(arguments.rounds):
                trial = trial_of("run", plan, repeat)
                ways = {"alone": [trial], "sliced": paired([trial, trial])}
                order = sorted(ways, reverse=bool(repeat % 2))
                metrics = {way: [outcome.metrics for _, outcome, _ in sweep.measure(ways[way])] for way in order}
                were_sliced += [own["sliced"] for own in metrics["sliced"]]
                for name in ("samples_per_s", "peak_memory_mb"):
                    ratios[name].append(
                        fmean(math.log(own[name] / metrics["alone"][0][name]) for own in metrics["sliced"])
                    )
            speed, memory = (LogStats.of_logs(logs).interval for logs in ratios.values())
            is_biased |= speed.low > MARGIN or speed.high < 1 / MARGIN
            print(
                f"{plan.config.loader.name:12} {fmean(were_sliced):4.0%} took turns, at {speed.value:.3f} "
                f"({speed.low:.3f}–{speed.high:.3f}) of the speed alone and {memory.value:.2f} of the memory",
                flush=True,
            )
    return int(is_biased)


if __name__ == "__main__":
    sys.exit(main())
