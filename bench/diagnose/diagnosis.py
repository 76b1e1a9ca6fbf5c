"""From the ladder's speeds to the bottleneck, and what it would take to lift it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from loaderbench.diagnose.ladder import Cells
from loaderbench.report.numbers import amount
from loaderbench.results.statistics import Interval, Sample

FED = 0.9
_STAGES = {"read": "storage", "decode": "decode", "transform": "transform", "loader": "loader"}
_BOUND_BY = {
    "storage": "storage",
    "decode": "decoding",
    "transform": "the transforms",
    "loader": "the loader's own overhead",
    "model": "the model",
}
_REMEDIES = {
    "storage": "Try faster storage, more workers, or a format with shards.",
    "decode": "Try smaller images, decoder=torchcodec, or more workers.",
    "transform": "Try cheaper transforms, images stored at their final size, or more workers.",
    "loader": "Try other settings or another loader: `loaderbench tune` searches for them.",
}


@dataclass(frozen=True)
class Diagnosis:
    """The fields of diagnosis.json. None stands where there is no model, or the loader is a user's own."""

    bottleneck: str
    samples_per_s: Mapping[str, Interval]  # by rung
    loader_time: Mapping[str, float]  # each stage's share of it
    waiting_share: float | None
    most_gain: float | None  # from a perfect loader, as a factor
    ceiling_share: float | None
    cores_needed: float | None  # for 90% utilisation, as is the next
    mb_per_s_needed: float | None


def diagnose(ladder: Mapping[str, Sequence[Cells]]) -> Diagnosis:
    speeds = {rung: Sample.of([cells["samples_per_s"] for cells in own]).interval for rung, own in ladder.items()}
    speed = {rung: interval.value for rung, interval in speeds.items()}
    # A stage costs what it adds to the time per sample of the rungs below it.
    costs, below = {}, 0.0
    for rung in (rung for rung in _STAGES if rung in speed):
        costs[_STAGES[rung]] = max(0.0, 1 / speed[rung] - below)
        below += costs[_STAGES[rung]]
    bottleneck = max(costs, key=lambda stage: costs[stage])
    waiting = gain = cores = mb_per_s = None
    if "step" in speed:
        waiting = 1 - fmean(cells["utilization"] for cells in ladder["together"])
        gain = max(1.0, speed["step"] / speed["together"])
        cores = FED * speed["step"] * fmean(cells["cpu_s"] / cells["total_samples"] for cells in ladder["loader"])
        mb_per_s = FED * speed["step"] * ladder["read"][0]["bytes_per_sample"] / 1e6 if "read" in ladder else None
        if speed["step"] < speed["loader"] or waiting <= 1 - FED:
            bottleneck = "model"
    ceiling = max(speed.get("ceiling", 0), speed.get("transform", 0))
    shares = {stage: cost / below for stage, cost in costs.items()}
    return Diagnosis(
        bottleneck, speeds, shares, waiting, gain, speed["loader"] / ceiling if ceiling else None, cores, mb_per_s
    )


def in_words(found: Diagnosis) -> list[str]:
    is_opaque = len(found.loader_time) == 1
    cause = "the loader" if is_opaque and found.bottleneck == "loader" else _BOUND_BY[found.bottleneck]
    sentences = [f"This job is bound by {cause}. {_REMEDIES.get(found.bottleneck, '')}".strip()]
    if found.waiting_share is None:
        sentences.append("There is no step to keep fed: add model=emulated to see how long one would wait.")
    else:
        sentences.append(
            f"The accelerator waits {found.waiting_share:.0%} of the time. "
            f"A perfect loader would make the job at most {found.most_gain:.2f}× as fast."
        )
        storage = f" and {amount(found.mb_per_s_needed)} MB/s from storage" if found.mb_per_s_needed else ""
        sentences.append(f"{FED:.0%} utilisation takes about {found.cores_needed:.1f} cores for loading{storage}.")
    if found.ceiling_share is not None:
        parts = ", ".join(f"{_BOUND_BY[stage]} {share:.0%}" for stage, share in found.loader_time.items())
        sentences.append(f"The loader's time goes to: {parts}.")
        ceiling = f"It reaches {found.ceiling_share:.0%} of this machine's ceiling, the bare work on every core."
        beyond = " Its own operators or its way of reading beat that work, so the shares above are the bare work's."
        sentences.append(
            ceiling
            + (beyond if found.samples_per_s["loader"].value > 1.1 * found.samples_per_s["transform"].value else "")
        )
    return sentences
