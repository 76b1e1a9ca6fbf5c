"""The paper's findings, each judged by those results that bear on it.

The paper's claims are in words, so the thresholds here are ours. Each finding has a judge, and a check for a
confounder: something in the set-up that would decide the matter whatever the loader, which makes it not comparable.
"""

import math
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import combinations, pairwise
from statistics import median
from typing import Any

from loaderbench.formatting import counted
from loaderbench.results.grouping import (
    BY_FILTER,
    BY_MODEL,
    BY_RANKS,
    BY_STORAGE,
    LOADER,
    Axis,
    Configuration,
    Pair,
    alike_but_for,
    frozen,
    group,
    pairs,
    without,
)
from loaderbench.results.naming import change_in_words
from loaderbench.results.statistics import MARGIN, Interval, mean_ratio, rank_correlation

HOLDS, FAILS, INCONCLUSIVE = "holds", "does not hold", "inconclusive"
NOT_MEASURED, NOT_COMPARABLE = "not measured", "not comparable"
_NEARLY_ALWAYS = 0.8
_LITTLE_COST = 0.8  # of the unfiltered speed
_MOST_START = 0.1  # of a trial's time
_STEP_BOUND = "the step, not the loader, set the speed"

Judge = Callable[[Sequence[Pair]], tuple[str, str]]  # gives a verdict and its evidence
Confounder = Callable[[Pair], str]  # says what in a pair's set-up would decide the matter, if anything
PAPER: dict[str, Any] = tomllib.loads((resources.files("loaderbench.report") / "paper.toml").read_text("utf-8"))


@dataclass(frozen=True)
class PaperFinding:
    claim: str
    verdict: str
    evidence: str
    differences: Sequence[str] = ()


def findings(found: Sequence[Configuration], cores: dict[str, int]) -> list[PaperFinding]:
    """`cores` are each machine's usable ones."""

    def crowded(pair: Pair) -> str:
        keys = pair.other.keys
        too_many = keys["workers"] * keys.get("ranks", 1) > cores.get(keys.get("machine_id", ""), math.inf)
        return "there were more workers than cores" if too_many else _step_bound(pair)

    own = [each for each in found if each.loader in PAPER["loaders"] and each.keys.get("phase", "train") == "train"]
    local = [each for each in own if each.keys.get("storage") == "local"]
    whole = [each for each in own if each.keys.get("protocol") == "epochs"]
    batches = [Pair(line[0], line[-1]) for line in _lines(local, "batch_size")]
    workers = [Pair(*step) for line in _lines(local, "workers") for step in pairwise(line)]
    two_ranks = [pair for pair in pairs(local, BY_RANKS) if pair.other.keys.get("ranks") == 2]
    filtered, slowed, quick = pairs(local, BY_FILTER), PAPER["slowed_by_filters"], PAPER["quick_on_s3"]
    on_s3 = [pair for pair in pairs(whole, BY_STORAGE) if _is_s3(pair.other) and pair.other.loader == quick]
    links = pairs(whole, Axis(BY_STORAGE.keys, lambda keys: keys.get("network") != "wifi"))
    return [
        _finding("Bigger batches nearly always help.", batches, _helps(nearly_always=True), _fixed_step),
        _finding("More workers do not always help.", workers, _helps(nearly_always=False), crowded),
        _finding("Two GPUs give about +40%.", two_ranks, _within(1.2, 1.6), _not_gpus),
        _finding("Leaving out the model keeps the ranking.", _rankable(local), _keeps_ranking, lambda _: ""),
        _finding(
            f"Filtering costs little, except for {' and '.join(slowed)}.",
            [pair for pair in filtered if pair.base.loader not in slowed],
            _each_loader(_within(_LITTLE_COST, math.inf)),
            _short_epoch,
        ),
        *(
            _finding(
                f"Filtering slows {loader}.",
                [pair for pair in filtered if pair.base.loader == loader],
                _within(0, _LITTLE_COST),
                _no_scan,
            )
            for loader in slowed
        ),
        _finding(f"On S3, {quick} slows by only 13%.", on_s3, _within(0, 1.25, "total_s"), _short_run),
        _finding(
            "MinIO over WiFi slows a run about twice as much as S3 does.",
            [pair for pair in links if _is_s3(pair.base)],
            _within(1.5, 2.7, "total_s"),
            _assumed_bandwidth,
        ),
    ]


def _finding(claim: str, relevant: Sequence[Pair], judge: Judge, confounder: Confounder) -> PaperFinding:
    if not relevant:
        return PaperFinding(claim, NOT_MEASURED, "")
    comparable = [pair for pair in relevant if not confounder(pair)]
    used = comparable or relevant
    verdict, evidence = judge(used)
    if not comparable:
        verdict, evidence = NOT_COMPARABLE, f"{evidence} But {confounder(relevant[0])}."
    return PaperFinding(claim, verdict, evidence, _unlike_paper([pair.other for pair in used]))


def _helps(nearly_always: bool) -> Judge:
    def judge(used: Sequence[Pair]) -> tuple[str, str]:
        gains = [gain for pair in used if (gain := pair.ratio())]
        helped = sum(gain.verdict == "faster" for gain in gains)
        did_not = sum(gain.high is not None and gain.high <= MARGIN for gain in gains)
        evidence = (
            f"Faster in {helped} of {counted(len(gains), 'comparison')}, not in {did_not}, inconclusive in "
            f"{len(gains) - helped - did_not}. Mean change: {change_in_words(mean_ratio(gains))}."
        )
        always = helped >= _NEARLY_ALWAYS * len(gains)
        if not always and len(gains) - did_not >= _NEARLY_ALWAYS * len(gains):
            return INCONCLUSIVE, evidence
        return HOLDS if always == nearly_always else FAILS, evidence

    return judge


def _within(least: float, most: float, column: str = "samples_per_s") -> Judge:
    """Holds if the interval of the mean ratio lies in the range, and does not if it lies wholly outside."""

    def judge(used: Sequence[Pair]) -> tuple[str, str]:
        if not (ratios := [ratio for pair in used if (ratio := pair.ratio(column))]):
            return NOT_MEASURED, ""
        mean = mean_ratio(ratios)
        quantity = "Total time" if column == "total_s" else "Speed"
        over = f", the mean of {len(ratios)} comparisons" if len(ratios) > 1 else ""
        if mean.low is None or mean.high is None:
            return INCONCLUSIVE, "One repeat has no interval."
        inside, outside = least <= mean.low and mean.high <= most, mean.high < least or most < mean.low
        evidence = f"{quantity}: {change_in_words(mean, with_interval=True)}{over}."
        return HOLDS if inside else FAILS if outside else INCONCLUSIVE, evidence

    return judge


def _each_loader(judge_one: Judge) -> Judge:
    def judge(used: Sequence[Pair]) -> tuple[str, str]:
        answers = {loader: judge_one(own) for loader, own in group(used, lambda pair: pair.base.loader).items()}
        for verdict in (FAILS, INCONCLUSIVE):
            if these := [f"{loader}: {evidence}" for loader, (its, evidence) in answers.items() if its == verdict]:
                return verdict, " ".join(these)
        return HOLDS, f"Checked for {', '.join(answers)}. {judge_one(used)[1]}"

    return judge


def _keeps_ranking(used: Sequence[Pair]) -> tuple[str, str]:
    workloads = _by_workload(used)
    rho = median(_correlation(workload) or 0 for workload in workloads)
    evidence = f"Rank correlation {rho:.2f}" + (
        f", the median of {len(workloads)} workloads." if workloads[1:] else "."
    )
    if all(_step_bound(pair) for pair in used):
        return NOT_COMPARABLE, f"{evidence} But {_STEP_BOUND}."
    orders = [
        {(Pair(a.base, b.base).ratio() or Interval(1)).verdict, (Pair(a.other, b.other).ratio() or Interval(1)).verdict}
        for workload in workloads
        for a, b in combinations(workload, 2)
    ]
    if rho >= _NEARLY_ALWAYS:
        return HOLDS if {"faster"} in orders or {"slower"} in orders else INCONCLUSIVE, evidence
    return FAILS if {"faster", "slower"} in orders else INCONCLUSIVE, evidence


def _rankable(found: Sequence[Configuration]) -> list[Pair]:
    return [pair for workload in _by_workload(pairs(found, BY_MODEL)) if len(workload) >= 3 for pair in workload]


def _by_workload(used: Sequence[Pair]) -> list[list[Pair]]:
    return list(group(used, lambda pair: frozen(without(pair.other.keys, LOADER))).values())


def _correlation(workload: Sequence[Pair]) -> float | None:
    speeds = [
        (pair.base.speed.mean, pair.other.speed.mean) for pair in workload if pair.base.speed and pair.other.speed
    ]
    return rank_correlation([base for base, _ in speeds], [other for _, other in speeds])


def _lines(found: Sequence[Configuration], key: str) -> list[list[Configuration]]:
    lines = alike_but_for((each for each in found if key in each.keys), (key,))
    return [sorted(line, key=lambda each: each.keys[key]) for line in lines if len(line) > 1]


def _is_s3(configuration: Configuration) -> bool:
    keys = configuration.keys
    return keys.get("network") == "aws" or (keys.get("storage"), keys.get("network")) == ("s3", "direct")


def _fixed_step(pair: Pair) -> str:
    emulated = pair.base.keys.get("model") == "emulated"
    return "an emulated step takes as long for any batch, so a bigger one must win" if emulated else ""


def _step_bound(pair: Pair) -> str:
    """Only of a step unlike the paper's: an emulated one, whose length is arbitrary, or one on a CPU."""
    unlike = pair.other.keys.get("model") == "emulated" or not pair.other.keys.get("gpus")
    busy = [each.mean("utilization") or 0 for each in (pair.base, pair.other) if each.keys.get("model") != "none"]
    return _STEP_BOUND if unlike and busy and min(busy) > 0.95 else ""


def _not_gpus(pair: Pair) -> str:
    if pair.other.keys.get("gpus") != 2:
        return "these ranks are not two GPUs"
    return "" if pair.other.keys.get("model") not in ("none", "emulated") else "no gradients were exchanged"


def _short_epoch(pair: Pair) -> str:
    """Workers take as long to start for a filtered epoch as for a whole one, which is no cost of the filter."""
    start, seconds = pair.base.mean("first_batch_s") or 0, pair.other.mean("seconds") or math.inf
    if pair.other.keys.get("timed_as") == "epochs" and pair.other.keys.get("workers") and start > _MOST_START * seconds:
        return "a filtered epoch was so short that the workers' start weighed on its speed"
    return _step_bound(pair)


def _no_scan(pair: Pair) -> str:
    how = next((trial["filtered_by"] for trial in pair.other.ok if "filtered_by" in trial), "scan")
    return _short_epoch(pair) if how == "scan" else f"today's version filters by {how}, where the paper's scanned"


def _short_run(pair: Pair) -> str:
    start = (pair.base.mean("init_s") or 0) + (pair.base.mean("first_batch_s") or 0)
    if start > _MOST_START * (pair.base.mean("total_s") or math.inf):
        return "the run was so short that its start weighed on its time"
    return _assumed_bandwidth(pair)


def _assumed_bandwidth(pair: Pair) -> str:
    """A simulated link has the paper's round trip, but its bandwidth is a guess: it must not have been the limit."""
    for each in (pair.base, pair.other):
        cap, megabytes_per_s = each.keys.get("network.mbps"), each.per("transferred_mb", "total_s")
        if cap and (megabytes_per_s is None or 8 * megabytes_per_s > cap / 2):
            return "the simulated link's bandwidth, which the paper does not give, may have set the speed"
    return _step_bound(pair)


def _unlike_paper(used: Sequence[Configuration]) -> list[str]:
    return sorted({difference for configuration in used for difference in _differences(configuration)}, key=str.lower)


def _differences(configuration: Configuration) -> Iterator[str]:
    keys, images = configuration.keys, PAPER["training_images"]
    if keys.get("dataset") not in images:
        yield "another dataset"
    elif keys.get("dataset.samples", images[keys["dataset"]]) != images[keys["dataset"]]:
        yield "another number of images"
    if not keys.get("gpus"):
        yield "CPU ranks"
    if keys.get("model") not in PAPER["models"]:
        yield {"none": "no model", "emulated": "an emulated model"}.get(keys.get("model", ""), "another model")
    if keys.get("transform", "paper") != "paper":
        yield "other transforms"
    if keys.get("network", "direct") != "direct":
        yield "a simulated link"
    if "storage.endpoint" in keys and keys.get("storage") == "s3":
        yield "another S3 endpoint"
