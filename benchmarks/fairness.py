"""Each adapter in a paired race against its library's own recipe, until their ratio is known to ±3%.

Both read generated 256-pixel images with two workers, over whole epochs after one of warm-up, and take turns in slices.
Target: no adapter's 95% interval lies below 0.97, and none reaches below 0.93.
"""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.results.rounds import MOST_ROUNDS
from loaderbench.results.statistics import Interval, LogStats
from loaderbench.sweep.plan import Plan, Trial, in_rounds
from loaderbench.sweep.sweep import Sweep

PLAIN_LOOP = f"{Path(__file__).resolve().with_name('plain')}/plain_loop.py:run"
FEWEST_ROUNDS, PRECISION = 5, 1.03
KEYS = "gpus=0 decoder=pil dataset.samples=1024 batch_size=32 protocol.seconds=1 timeout_s=120"
RACES = {
    "ffcv": ["loader.jit_cache=true"],
    "huggingface": ["loader.streaming=true", "loader.streaming=false"],
}


def one_round(sweep: Sweep, adapter: Trial) -> float:
    speeds, pair = {}, [adapter, replace(adapter, task=PLAIN_LOOP)]
    for trial, outcome in sweep.runner.run_side_by_side(pair[::-1] if adapter.repeat % 2 else pair):
        if outcome.status != "ok":
            raise RuntimeError(f"{outcome.message}\n{outcome.log}")
        speeds[trial.task] = outcome.metrics["samples_per_s"]
    return speeds[adapter.task] / speeds[PLAIN_LOOP]


def race(sweep: Sweep, plan: Plan, seconds: float) -> tuple[Interval, int]:
    ratios, deadline = [], time.monotonic() + seconds
    method = replace(plan.method, whole=True, once=False)  # or on S3 the adapter alone would be timed with its start-up
    for trial in in_rounds("run", [replace(plan, method=method)], MOST_ROUNDS):
        ratios.append(one_round(sweep, trial))
        ratio = LogStats.of(ratios).interval
        if len(ratios) >= FEWEST_ROUNDS and (ratio.high <= PRECISION * ratio.value or time.monotonic() > deadline):
            break
    return ratio, len(ratios)


def is_fair(name: str, further: str, seconds: float) -> bool:
    storage = "local" if find_adapter(name).supports.local else "minio storage.count=false"
    keys = f"{KEYS} loader={name} storage={storage} {further}"
    configs, options = expand(keys.split(), False, Groups())
    with Sweep(options) as sweep:
        (plan,) = sweep.plan(configs)
        if obstacles := sweep.stage([plan]):
            print(f"{name:12} {obstacles[0].message}")
            return True
        try:
            ratio, rounds = race(sweep, plan, seconds)
        except RuntimeError as failure:
            print(f"{name:12} {failure}", flush=True)
            return False
    print(f"{name:12} {ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f}) in {rounds} rounds {further}", flush=True)
    return bool(ratio.high >= 0.97 and ratio.low >= 0.93)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loaders", nargs="*", default=adapter_names())
    parser.add_argument("--seconds", type=float, default=120, help="after which a race stops short of its precision")
    parser.add_argument("--keys", default="", help="overrides, such as a knob of the adapter's")
    arguments = parser.parse_args()
    cases = [(name, f"{own} {arguments.keys}") for name in arguments.loaders for own in RACES.get(name, [""])]
    found = [is_fair(name, keys, arguments.seconds) for name, keys in cases]
    return int(not all(found))


if __name__ == "__main__":
    sys.exit(main())
