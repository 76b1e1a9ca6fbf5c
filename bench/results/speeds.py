"""A configuration's speed as it is judged: its repeats, paired by round, and corrected where its long run disagrees."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, geometric_mean

from loaderbench.results.columns import TrialRow, rate
from loaderbench.results.statistics import MARGIN, Interval, LogStats, error_level, mean_interval, paired_ratio, ratio

_NOISE_SPREADS = 3  # a single trial is within this many standard deviations of the others
_CONTENTION = 0.04  # if other programs took more of the cores, they may have caused a change of pace
_LEAST_UNCERTAINTY = 0.025  # of a single long trial, on the log scale


@dataclass(frozen=True, eq=False)
class Repeats:
    """One positive figure, such as the speed, in each trial of a configuration."""

    trials: Sequence[TrialRow]  # at least one
    values: Sequence[float]

    @cached_property
    def sample(self) -> LogStats:
        return LogStats.of(self.values)

    @cached_property
    def by_round(self) -> dict[str, float]:
        """The figure in each round. The column `heat` names a trial's round."""
        rounds = defaultdict(list)
        for row, value in zip(self.trials, self.values, strict=True):
            if row.get("heat"):
                rounds[row["heat"]].append(value)
        return {name: geometric_mean(values) for name, values in rounds.items()}

    def shared_rounds(self, other: "Repeats") -> list[str]:
        """The rounds in which both ran; empty if those are too few for a paired comparison."""
        shared = [name for name in self.by_round if name in other.by_round]
        return shared if len(shared) >= min(3, len(self.trials), len(other.trials)) else []

    def over(self, other: "Repeats", choices: int = 1) -> Interval:
        """The ratio, paired by round where the two ran together. It holds for `choices` comparisons at once."""
        shared = self.shared_rounds(other)
        used = [row for row in (*self.trials, *other.trials) if not shared or row.get("heat") in shared]
        raced = any(row.get("raced") for row in used)
        if shared:
            own, theirs = ([side.by_round[name] for name in shared] for side in (self, other))
            return paired_ratio(own, theirs, choices, raced)
        rounds = min(len(self.trials), len(other.trials))
        return ratio(self.sample, other.sample, alpha=error_level(choices, raced, rounds))

    def over_at(self, other: "Repeats", alpha: float) -> Interval:
        """The same ratio at any error level, with no allowance for a race's looks. It is no basis for a verdict."""
        if shared := self.shared_rounds(other):
            return mean_interval(LogStats.of([self.by_round[name] / other.by_round[name] for name in shared]), alpha)
        return ratio(self.sample, other.sample, alpha=alpha)


@dataclass(frozen=True)
class Correction:
    """The factor by which the long run corrects the speed of the short windows, and why."""

    factor: float = 1.0
    uncertainty: float = 0.0  # half of the factor's interval, on the log scale
    cause: str = ""  # stalls, epoch starts, or a change of pace


@dataclass(frozen=True, eq=False)
class Speeds:
    trials: Sequence[TrialRow]  # those with a speed; at least one
    long_run: TrialRow | None = None

    @cached_property
    def spans_epochs(self) -> bool:
        """Each trial covered whole epochs, so a long run would add nothing."""
        return all(row.get("timed_as") == "epochs" or row.get("epochs_seen", 0) >= 2 for row in self.trials)

    @property
    def epoch_s(self) -> float:
        """A rough time for one epoch; infinite if its length is unknown."""
        seen = self._mean("epochs_seen")
        return self._mean("total_s") / seen if seen else math.inf

    @property
    def needs_long_run(self) -> bool:
        return not self.spans_epochs and self.long_run is None

    @property
    def broke_down(self) -> bool:
        return self.long_run is not None and self.long_run["status"] != "ok"

    @cached_property
    def repeats(self) -> Repeats:
        """Before any correction."""
        return Repeats(self.trials, [self._speed(row) for row in self.trials])

    @property
    def measured(self) -> LogStats:
        return self.repeats.sample

    @property
    def sample(self) -> LogStats:
        """The corrected speed. The long run's uncertainty is added to the variance, so the interval shows it."""
        measured, correction = self.measured, self.correction
        variance = measured.variance + measured.count * (correction.uncertainty / 2) ** 2
        return replace(measured, mean=measured.mean + math.log(correction.factor), variance=variance)

    @property
    def by_round(self) -> dict[str, float]:
        return self.repeats.by_round

    @cached_property
    def correction(self) -> Correction:
        """A long run is one noisy trial: it overrules the windows only beyond their spread, or if it saw stalls."""
        long, windows = self.long_run, self.measured
        if long is None or self.spans_epochs or not long.get("sustained_samples_per_s"):
            return Correction()
        speed = rate(long, "sustained_samples_per_s")
        gap, spread = math.log(speed) - windows.mean, math.sqrt(windows.variance * (1 + 1 / windows.count))
        if abs(gap) <= math.log(MARGIN):
            return Correction()
        unstalled = (1 - long.get("stall_share", 0)) / (1 - min(self._mean("stall_share"), 0.99))
        has_stalls = gap < 0 and 0 < unstalled < 1 / MARGIN
        # If the machine had changed speed since the windows, the long run's first seconds would differ from them too.
        is_own = math.log(speed / (rate(long, "early_samples_per_s") or 1e-9)) / gap > 0.5
        is_explained = is_own or has_stalls or self.trials[0].get("timed_as") == "cutoff"
        if abs(gap) > _NOISE_SPREADS * spread and is_explained and long.get("cpu_contention", 0) < _CONTENTION:
            return Correction(math.exp(gap), max(_LEAST_UNCERTAINTY, 2 * spread), self._cause(long, gap, has_stalls))
        if has_stalls:
            return Correction(max(unstalled, math.exp(gap)), 2 * _LEAST_UNCERTAINTY, self._cause(long, gap, has_stalls))
        return Correction()

    def shared_rounds(self, other: "Speeds") -> list[str]:
        return self.repeats.shared_rounds(other.repeats)

    def over(self, other: "Speeds", choices: int = 1) -> Interval:
        """The ratio of speeds. Its interval holds for `choices` comparisons at once."""
        own, theirs = self.correction, other.correction
        found = self.measured_over(other, choices).scaled(own.factor / theirs.factor)
        return found.widened(math.hypot(own.uncertainty, theirs.uncertainty))

    def measured_over(self, other: "Speeds", choices: int = 1) -> Interval:
        """The ratio before any correction. Only this part of the interval narrows with more rounds."""
        # Fixed, unpaired repeats keep the plain 95% interval, on which stored rankings rest.
        is_plain = not self.shared_rounds(other) and not any(row.get("raced") for row in (*self.trials, *other.trials))
        return self.repeats.over(other.repeats, 1 if is_plain else choices)

    def _speed(self, row: TrialRow) -> float:
        is_sustained = self.spans_epochs and row.get("timed_as") != "epochs" and row.get("sustained_samples_per_s")
        return rate(row, "sustained_samples_per_s") if is_sustained else rate(row)

    def _mean(self, column: str) -> float:
        return fmean(row.get(column, 0) for row in self.trials)

    @staticmethod
    def _cause(long: TrialRow, gap: float, has_stalls: bool) -> str:
        epoch_s = long.get("total_samples", 0) / (long.get("epochs_seen") or 1e-9) / long["sustained_samples_per_s"]
        if gap < 0 and long.get("epoch_start_s", 0) > 0.5 * -math.expm1(gap) * epoch_s:
            return "epoch starts"
        return "stalls" if has_stalls else "pace"
