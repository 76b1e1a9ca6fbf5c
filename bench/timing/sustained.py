"""What a job of many epochs would get: every step counts here, stalls and epoch starts included."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from loaderbench.timing.loop import Epoch
from loaderbench.timing.window import FIRST_STEPS, Floats

_STALL_S, _STALL_STEPS = 0.25, 10  # a stall takes longer than this time, and than this many mean steps
_REGULAR = 0.02  # how much the samples of a period may vary, as a share


@dataclass(frozen=True)
class Sustained:
    samples_per_s: float  # epoch starts included, unless an epoch's length is unknown
    epoch_start_s: float
    epochs_seen: float | None
    stall_share: float
    early_samples_per_s: float  # where a steady window would lie


def sustained(epochs: Sequence[Epoch], length: float, early: tuple[float, float]) -> Sustained:
    """Of one rank. `length` is the batches of an epoch, if known; `early` is in seconds after the first batch."""
    epochs = [epoch for epoch in epochs if len(epoch)]
    tables = [epoch.table() for epoch in epochs]
    samples, seconds = map(np.concatenate, zip(*map(_steps, epochs), strict=True))
    delivered, elapsed = (np.concatenate([[0], values.cumsum()]) for values in (samples, seconds))
    whole = [
        own["samples"].sum() + _passed_over(epoch) for epoch, own in zip(epochs, tables, strict=True) if epoch.ended
    ]
    epoch_samples = whole[-1] if whole else length * tables[0]["samples"].mean()
    if not whole and delivered[-1] >= epoch_samples:
        epoch_samples = math.inf  # it has outrun its own length
    start_s, total = _epoch_start(epochs), delivered[-1]

    # A model compiles and allocates in the first steps, which only a single epoch of a few steps cannot do without.
    first = FIRST_STEPS + 1 if len(samples) > 3 * FIRST_STEPS or len(whole) > 1 else 0
    first = min(first, len(tables[0]) + 1)
    since = _regular_since(elapsed[first:], delivered[first:])
    if whole and (since is None or total - np.interp(since, elapsed, delivered) < epoch_samples):
        count = (total - delivered[first]) // epoch_samples
        since = np.interp(total - count * epoch_samples, delivered, elapsed) if count else None
    since = elapsed[first] if since is None else since
    pace = (elapsed[-1] - since) / max(total - np.interp(since, elapsed, delivered), 1)
    if not whole and epoch_samples < math.inf:
        # What was seen of the epoch took what it took, and the rest is expected at the latest pace.
        seen = total - delivered[first]
        pace += (elapsed[-1] - elapsed[first] - seen * pace) / epoch_samples
    per_sample = max(pace + start_s / epoch_samples, 1e-12)

    stalled = stall_share(seconds[elapsed[1:] > since]) * pace + (start_s > _STALL_S) * start_s / epoch_samples
    ends = np.minimum(elapsed[first] + np.array(early), elapsed[-1] * np.array([0.5, 1]))
    return Sustained(
        samples_per_s=float(1 / per_sample),
        epoch_start_s=start_s,
        epochs_seen=float(total / epoch_samples) if epoch_samples < math.inf else None,
        stall_share=float(stalled / per_sample),
        early_samples_per_s=float(np.diff(np.interp(ends, elapsed, delivered))[0] / max(ends[1] - ends[0], 1e-9)),
    )


def stall_share(seconds: Floats) -> float:
    """The share of these steps' time that went to the few that took far longer than the rest."""
    if not seconds.sum():
        return 0.0
    return float(seconds[seconds > max(_STALL_S, _STALL_STEPS * seconds.mean())].sum() / seconds.sum())


def _steps(epoch: Epoch) -> tuple[Floats, Floats]:
    """Samples and seconds, from the first batch's arrival. The batches that warm-up passed over come first, as one."""
    steps = epoch.table()
    seconds = steps["done"] - steps["asked"]
    seconds[0] = steps["done"][0] - steps["arrived"][0]
    skipped = _passed_over(epoch)
    step_s = np.median(steps["done"] - steps["began"]) * skipped / max(steps["samples"].mean(), 1)
    return np.insert(steps["samples"], 0, skipped), np.insert(seconds, 0, max(epoch.skipped_wait_s, step_s))


def _passed_over(epoch: Epoch) -> int:
    return epoch.skipped - epoch.dropped


def _epoch_start(epochs: Sequence[Epoch]) -> float:
    """From an epoch's last step to the next one's first batch. The first start may hold costs that do not recur."""
    first, *later = (epoch.table()["arrived"][0] - epoch.started for epoch in epochs)
    endings = [max(0, epoch.ended - epoch.table()["done"][-1]) for epoch in epochs if epoch.ended]
    if not endings:
        return float(min([first, *later]))  # a later one has also paid for breaking off the epoch before
    return float(np.mean(later or first) + np.mean(endings))


def _regular_since(elapsed: Floats, delivered: Floats) -> float | None:
    """When the last two periods of a pattern began, if there is one. An even pace repeats with any period.

    Counting whole periods keeps a run's end from deciding how many stalls it holds, and leaves out a fast beginning.
    """
    end, span = elapsed[-1], elapsed[-1] - elapsed[0]
    if len(elapsed) < 40 or not span:
        return None
    # Any period of up to half the run has a multiple in this range. A little more allows for the first steps.
    periods = np.linspace(0.52, 0.25, 271)[:, None] * span
    starts = np.maximum(end - periods * np.linspace(1, 2, 100), elapsed[0])
    counts = np.interp(starts + periods, elapsed, delivered) - np.interp(starts, elapsed, delivered)
    variation = counts.std(1) / np.maximum(counts.mean(1), 1)
    if variation.min() > _REGULAR:
        return None
    period = float(periods[(variation <= variation.min() + _REGULAR / 10).argmax(), 0])
    since = end - period * min(2, span // period)
    seconds, is_kept = np.diff(elapsed), elapsed[1:] > since
    if seconds[~is_kept].max(initial=0) > max(_STALL_S, 2 * seconds[is_kept].max()):
        return None  # a stall that came only once may come again
    return float(since)
