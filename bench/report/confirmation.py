"""Whether the long runs confirmed or overruled the short windows, in words."""

import math
import textwrap
from collections.abc import Mapping
from statistics import fmean

from loaderbench.formatting import amount, duration, factor, listed
from loaderbench.results.columns import rate, unit_words
from loaderbench.results.speeds import Speeds
from loaderbench.results.statistics import MARGIN, LogStats

_MOST_FINDINGS = 3
_LONGEST_CAUSE = 300
_FATES = {"failed": "failed", "timeout": "timed out", "invalid": "delivered wrong data"}
_NOTABLE = 1.1  # a long run that is further from the windows confirms nothing, even where noise may be the cause


def confirmation(ranked: Mapping[str, Speeds], shown: Mapping[str, float] | None = None) -> list[str]:
    """Sentences on what the short windows missed, and on whether a long run confirms the first entry.

    Args:
        ranked: Each entry's speeds by its name, the fastest first.
        shown: The speeds to quote, if a ranking prints others than the entries' means.
    """
    shown = shown or {name: speeds.sample.interval.value for name, speeds in ranked.items()}
    findings = {name: text for name, speeds in ranked.items() if (text := _finding(name, speeds, shown[name]))}
    sentences = list(findings.values())[:_MOST_FINDINGS]
    ratios = {name: speed / window_speed(speeds) for name, speeds in ranked.items() if (speed := _long_speed(speeds))}
    unremarked = {name: ratio for name, ratio in ratios.items() if name not in findings}
    noisy = {name: ratio for name, ratio in unremarked.items() if not 1 / _NOTABLE < ratio < _NOTABLE}
    if agreeing := [name for name in unremarked if name not in noisy]:
        whom = "it" if len(ranked) == 1 else f"the speed of {listed(agreeing)}"
        sentences.append(f"{'Long runs confirm' if agreeing[1:] else 'A long run confirms'} {whom}.")
    name, first = next(iter(ranked.items()))
    seen = f"a trial of {name} saw {_seen(first)}"
    if noisy:
        readings = listed([f"{factor(ratio)}×" for ratio in noisy.values()])
        read = f"{listed(list(noisy))} read {readings} {'their' if len(noisy) > 1 else 'its'} windows"
        upshot = f" That confirms nothing: {seen}." if name in noisy else ""
        sentences.append(f"In a long run {read}, which this machine's noise can explain.{upshot}")
    if not (first.spans_epochs or first.broke_down or name in ratios):
        sentences.append(f"No long run confirms this: {seen}.")
    return sentences


def window_speed(speeds: Speeds) -> float:
    """The mean speed of the trials, before any correction."""
    return LogStats.of([rate(row) for row in speeds.trials]).interval.value


def overruled_by(speeds: Speeds) -> str:
    """What decides in place of the short windows, if anything does: `long_run` or `epochs`."""
    if speeds.correction.cause:
        return "long_run"
    return "epochs" if abs(math.log(window_speed(speeds)) - speeds.measured.mean) > math.log(MARGIN) else ""


def is_overruled(speeds: Speeds) -> bool:
    return speeds.broke_down or bool(overruled_by(speeds))


def _long_speed(speeds: Speeds) -> float | None:
    if not speeds.long_run or speeds.broke_down or speeds.spans_epochs:
        return None
    return rate(speeds.long_run, "sustained_samples_per_s")


def _finding(name: str, speeds: Speeds, shown: float) -> str:
    long, windows = speeds.long_run or {}, window_speed(speeds)
    figures = f"{amount(shown)} {unit_words(speeds.trials[0])}/s, not {amount(windows)}"
    if speeds.broke_down:
        cause = textwrap.shorten(long.get("message", "no cause was recorded."), _LONGEST_CAUSE)
        return f"The long run of {name} {_FATES.get(long['status'], 'could not start')}: {cause}"
    if overruled_by(speeds) == "epochs":
        start = duration(fmean(row.get("epoch_start_s", 0) for row in speeds.trials))
        return f"Whole epochs decide, each with its start of {start}: {name} delivers {figures}."
    if not (speed := _long_speed(speeds)):
        return ""
    start_s = long.get("epoch_start_s", 0)
    if cause := speeds.correction.cause:
        missed = {
            "epoch starts": f"the {duration(start_s)} that each epoch takes to start",
            "stalls": f"stalls that take {long.get('stall_share', 0):.0%} of the time",
            "pace": f"that it {'slows down' if speed < windows else 'speeds up'} as it goes",
        }
        return f"The long run decides: {name} delivers {figures}. The short windows missed {missed[cause]}."
    if "epochs_seen" not in long and start_s > (MARGIN - 1) * long.get("seconds", math.inf):
        return f"{name} takes {duration(start_s)} to start an epoch, which is left out: its length is unknown."
    return ""


def _seen(speeds: Speeds) -> str:
    row = speeds.trials[0]
    epochs = row.get("epochs_seen") or row.get("total_samples", 0) / row.get("epoch_samples", math.inf)
    if not epochs:
        samples = row.get("total_samples") or row.get("samples")
        return f"{f'{samples:,} samples' if samples else 'part'} of an epoch of unknown length"
    if epochs >= 1:
        return f"{epochs:.1f} epochs"
    return f"{f'{epochs:.0%}' if epochs >= 0.01 else 'under 1%'} of an epoch"
