"""Two profiles of a script: whether the change between them made training faster, and what is slowest after it."""

import json
import logging
import math
import signal
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from loaderbench.errors import UsageError
from loaderbench.formatting import amount, times
from loaderbench.profile.analysis import answer, line_text
from loaderbench.profile.fields import NOTABLE, LoaderProfile, Profile, SlowLine
from loaderbench.report.terminal import show
from loaderbench.results.statistics import MARGIN, Interval, LogStats, Verdict, ratio

log = logging.getLogger(__name__)

# Neighbouring steps are alike, so a run's spread is taken from a few long blocks, and not from its steps.
_MOST_BLOCKS, _FEWEST_BLOCKS, _LEAST_BLOCK_STEPS = 8, 3, 4
# Two runs of one script differ by more than the blocks within either can show. On the log scale.
_BETWEEN_RUNS = 0.03
_MOST_STARTS, _START_SPREAD = 32, 0.2  # of epochs; and the spread that is assumed if only one was seen
_INTERRUPTED = [128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
ALL, FIRST, LATER = "all", "first", "later"  # which epochs are compared
_WHEN = {ALL: "", FIRST: " in the first epoch", LATER: " from the second epoch on"}


class _Run(NamedTuple):
    """A profile's training speed by the epochs that it is of, in batches a second on one rank."""

    speeds: dict[str, LogStats]
    batch_samples: float | None  # over all ranks
    ranks: int


@dataclass(frozen=True)
class EpochsChange:
    epochs: str
    unit: str  # samples or batches
    old_speed: float
    new_speed: float
    ratio: Interval  # new over old


@dataclass(frozen=True)
class ProfileComparison:
    old: Profile
    new: Profile
    changes: list[EpochsChange]  # the first one decides
    broken: str | None  # what goes wrong in the new run, and did not in the old
    threshold: float | None

    @property
    def _margins(self) -> tuple[float, float]:
        return (1 / MARGIN, MARGIN) if self.threshold is None else (1 - self.threshold, 1 + self.threshold)

    def verdict(self, change: EpochsChange) -> Verdict:
        return change.ratio.verdict_beyond(*self._margins)

    def may_be_slower(self, change: EpochsChange) -> bool:
        """A slow-down that counts was neither shown nor ruled out."""
        return self.verdict(change) == "inconclusive" and (change.ratio.low or 0) < self._margins[0]

    @property
    def outcome(self) -> str:
        if self.broken or self.verdict(self.changes[0]) == "slower":
            return "regression"
        return "inconclusive" if self.may_be_slower(self.changes[0]) else "ok"

    def passes(self, strict: bool) -> bool:
        return self.outcome == "ok" if strict else self.outcome != "regression"


def compare_profiles(old: Profile, new: Profile, threshold: float | None = None) -> ProfileComparison:
    """Later epochs decide if both have some, since the first fills caches and a job pays for that once.

    Args:
        old: The profile from before the change.
        new: The one from after it.
        threshold: The share of its speed that the script may lose; by default, the usual margin.
    """
    before, after, broken = _run(old), _run(new), _what_broke(old, new)
    if not (before and after):
        if not broken:
            side = "NEW" if before else "OLD"
            raise UsageError(f"{side} has no training speed, since too few batches were seen: profile more steps.")
        return ProfileComparison(old, new, [], broken, threshold)
    unit, scales = "batches", (float(before.ranks), float(after.ranks))
    if before.batch_samples and after.batch_samples:
        unit, scales = "samples", (before.batch_samples, after.batch_samples)
    shared = [epochs for epochs in (LATER, FIRST) if epochs in before.speeds and epochs in after.speeds]
    if LATER not in before.speeds and LATER not in after.speeds:
        shared = []
    changes = []
    for epochs in shared or [ALL]:
        then, now = before.speeds[epochs], after.speeds[epochs]
        factor = ratio(now, then).scaled(scales[1] / scales[0]).widened(_BETWEEN_RUNS)
        changes.append(
            EpochsChange(epochs, unit, scales[0] * math.exp(then.mean), scales[1] * math.exp(now.mean), factor)
        )
    return ProfileComparison(old, new, changes, broken, threshold)


def _run(profile: Profile) -> _Run | None:
    if not ((loader := profile.worst) and loader.batches_per_s):
        return None
    seconds, each = _equal_spans(loader)
    least = math.ceil(max(_LEAST_BLOCK_STEPS, loader.num_workers) / each)  # workers deliver in rounds
    speeds = {ALL: _speed(seconds, each, least) or LogStats.of([loader.batches_per_s])}
    length, starts = _epochs(profile, loader)
    # The timeline lacks the warm-up, so an epoch ends somewhere among so many steps.
    missing = max(1, loader.batches - len(loader.timeline) * each)
    if first := _speed(seconds[: max(0, length - missing) // each] if starts else seconds, each, least):
        speeds[FIRST] = first
    if len(starts) > _MOST_STARTS:  # each block then holds several, and they need no care
        starts = [0.0]
    for number, start_s in enumerate(starts, start=1):
        near = range(max(0, (number * length - missing) // each), (number * length) // each + 1)
        _take_out(start_s, seconds, near)
    if starts and (later := _speed(seconds[math.ceil((length - 1) / each) :], each, least)):
        speeds[LATER] = _with_starts(later, [start_s / length for start_s in starts])
    ranks = len(profile.training)
    return _Run(speeds, loader.samples_per_s and ranks * loader.samples_per_s / loader.batches_per_s, ranks)


def _equal_spans(loader: LoaderProfile) -> tuple[list[float], int]:
    """The seconds of the spans that hold equally many steps, and that number. It doubles when the timeline is full."""
    seconds = [span.wait_s + span.step_s for span in loader.timeline]
    steps = min(loader.batches, (loader.batches_per_s or 0) * sum(seconds))
    each = 2 ** max(0, round(math.log2(steps / len(seconds)))) if steps else 1
    return seconds[: -1 if each > 1 else None], each


def _epochs(profile: Profile, loader: LoaderProfile) -> tuple[int, list[float]]:
    """The batches in an epoch, and the waits at the starts of the epochs after the first."""
    length = loader.first_epoch_batches
    peeks = int(length == 1 and loader.batches > loader.epochs)  # as with `next(iter(loader))` before training
    if peeks or not length:  # the most that it can be: a job that was ended has a short last epoch
        length = loader.batches // max(1, loader.epochs - peeks - (profile.was_stopped or bool(profile.exit_status)))
    return length, loader.epoch_starts_s[1 + peeks :]


def _take_out(start_s: float, seconds: list[float], near: range) -> None:
    """Takes an epoch's start out of its span. It recurs like clockwork, and in one block it would pass for noise."""
    fitting = [index for index, spent in enumerate(seconds) if spent > start_s]
    if candidates := [index for index in fitting if index in near] or [
        index for index in fitting if index > near.start
    ]:
        seconds[max(candidates, key=seconds.__getitem__)] -= start_s


def _speed(seconds: Sequence[float], steps_each: int, least_spans: int) -> LogStats | None:
    """All steps over all their time, with the spread of blocks. A mean of logarithms would play down a long stall."""
    count = min(_MOST_BLOCKS, len(seconds) // least_spans)
    if count < _FEWEST_BLOCKS:
        return None
    edges = [len(seconds) * number // count for number in range(count + 1)]
    blocks, mean = [statistics.fmean(seconds[a:b]) for a, b in pairwise(edges)], statistics.fmean(seconds)
    return LogStats(count, math.log(steps_each / mean), statistics.variance(blocks) / mean**2)


def _with_starts(within: LogStats, starts: Sequence[float]) -> LogStats:
    """The speed of whole epochs, from that within them and each start's seconds for a batch."""
    within_s, start_s = math.exp(-within.mean), statistics.fmean(starts)
    of_starts = statistics.variance(starts) / len(starts) if starts[1:] else (_START_SPREAD * start_s) ** 2
    variance = (within.variance * within_s**2 + within.count * of_starts) / (within_s + start_s) ** 2
    return LogStats(within.count, -math.log(within_s + start_s), variance)


def _what_broke(old: Profile, new: Profile) -> str | None:
    """A speed counts only if the script works, and its data is right."""
    if _has_failed(new) and not _has_failed(old):
        return f"The script failed with status {new.exit_status}."
    before = _wrong_data(old)
    return next((figure for code, figure in _wrong_data(new).items() if code not in before), None)


def _has_failed(profile: Profile) -> bool:
    return bool(profile.exit_status) and not profile.was_stopped and profile.exit_status not in _INTERRUPTED


def _wrong_data(profile: Profile) -> dict[str, str]:
    """The findings on data that is wrong as the job ran. With fewer than two workers they only warn against more."""
    with_workers = {loader.name for loader in profile.loaders if loader.num_workers > 1}
    found = (each for each in profile.findings if each.code in ("repeated_data", "shared_file"))
    return {each.code: each.figure for each in found if each.loader in with_workers}


# Saying it


def print_profile_comparison(comparison: ProfileComparison, strict: bool) -> None:
    for warning in _warnings(comparison):
        log.warning("%s", warning)
    said = [_change_text(comparison, change) for change in comparison.changes]
    old, new = comparison.old.wait_share, comparison.new.wait_share
    if old is not None and new is not None:
        said.append(f"The script waited for data {old:.0%} of the time, and now waits {new:.0%}.")
    said += [_slowest_text(comparison.new)] if comparison.changes else []
    show("\n".join(line.replace("\n", " ") for line in [*said, _conclusion(comparison, strict)]))


def _change_text(comparison: ProfileComparison, change: EpochsChange) -> str:
    speeds = f"from {amount(change.old_speed)} to {amount(change.new_speed)} {change.unit}/s"
    verdict = comparison.verdict(change).capitalize()
    return f"{verdict}{_WHEN[change.epochs]}: training runs {times(change.ratio)} as fast, {speeds}."


def _slowest_line(profile: Profile) -> tuple[SlowLine, str] | None:
    """The line that costs the loop most, and what its share is of. None if the model's step is all that is left."""
    loader, step = profile.worst, next(iter(profile.step_lines), None)
    loading = next(iter(loader.lines), None) if loader and profile.bottleneck == "loader" else None
    if loading and (not step or loading.share * (profile.wait_share or 0) >= step.share):
        return loading, "loading"
    return (step, "the loop") if step and step.share >= NOTABLE else None


def _slowest_text(profile: Profile) -> str:
    loader = profile.worst
    assert loader
    if slowest := _slowest_line(profile):
        return f"Slowest now: {line_text.quoted(*slowest)}"
    if profile.bottleneck == "loader":
        stage = next((f", with {share:.0%} of it in {name}" for name, share in loader.stages.items()), "")
        return f"Slowest now: loading at {loader.name}{stage}."
    return f"Slowest now: the step, at {amount(loader.step_ms)} ms." if profile.bottleneck else answer.lines(profile)[0]


def _conclusion(comparison: ProfileComparison, strict: bool) -> str:
    if comparison.broken:
        return f"Regression, whatever the speed. {comparison.broken}"
    limit = "" if comparison.threshold is None else f" A slow-down counts above {100 * comparison.threshold:g}%."
    if comparison.outcome == "regression":
        return f"Regression.{limit}"
    if strict and comparison.outcome == "inconclusive":
        return f"Could not tell, which fails under --strict.{limit} Profile more steps, or raise --threshold."
    return f"No slow-down was shown.{limit}"


def _warnings(comparison: ProfileComparison) -> Iterator[str]:
    old, new = comparison.old, comparison.new
    if old.command != new.command:
        yield f"The commands differ ({old.command} and {new.command})."
    if old.resources.cores != new.resources.cores:
        yield f"The runs had {old.resources.cores} and {new.resources.cores} cores: a change may be the hardware's."
    for side, profile in (("OLD", old), ("NEW", new)):
        if profile.resources.is_host_busy:
            yield f"Other programs took {profile.resources.others_share:.0%} of the cores in {side}: run it again."
    for change in comparison.changes[:1]:
        if change.ratio.low is None:
            yield "A run has too few steps for an interval, so no change can be shown: profile 30 or more."
        if change.epochs == FIRST:
            yield "Only one run went well beyond its first epoch, so first epochs are compared: profile two of each."
        if change.unit == "batches":
            yield "Samples could not be counted in both runs, so the comparison holds only for equal batch sizes."


def print_profile_json(comparison: ProfileComparison, strict: bool) -> None:
    """With the fields that a comparison of result folders has."""
    loader = comparison.new.worst or comparison.old.worst
    named = {"loader": loader and loader.name}

    def measured(change: EpochsChange) -> dict[str, Any]:
        speeds = {f"old_{change.unit}_per_s": change.old_speed, f"new_{change.unit}_per_s": change.new_speed}
        factor = {"ratio": change.ratio.value, "ratio_low": change.ratio.low, "ratio_high": change.ratio.high}
        verdict = {"verdict": comparison.verdict(change), "in_doubt": comparison.may_be_slower(change)}
        return {**named, "epochs": change.epochs, **speeds, **factor, **verdict}

    slowest = _slowest_line(comparison.new)
    fields = {
        "passed": comparison.passes(strict),
        "outcome": comparison.outcome,
        "threshold": comparison.threshold,
        "strict": strict,
        "changes": [measured(change) for change in comparison.changes],
        "broken": [{**named, "status": "failed", "message": comparison.broken}] if comparison.broken else [],
        "not_compared": [],
        "warnings": list(_warnings(comparison)),
        "old_wait_share": comparison.old.wait_share,
        "new_wait_share": comparison.new.wait_share,
        "slowest_line": slowest and asdict(slowest[0]),
    }
    show(json.dumps(fields, indent=1))
