"""A configuration's speed as it is judged: its repeats, paired by heat, and corrected where its long run disagrees."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Any

from loaderbench.results.columns import rate
from loaderbench.results.statistics import MARGIN, Interval, LogStats, error_level, paired_ratio, ratio

Row = Mapping[str, Any]
_NOISE_SPREADS = 3  # a single trial is within this many standard deviations of the others
_CONTENTION = 0.04  # beyond it a change of pace may be other programs' doing, and only stalls count
_LEAST_DOUBT = 0.025  # of a single long trial, on the log scale


@dataclass(frozen=True)
class Correction:
    """What the long run makes of the windows' speed, and why."""

    factor: float = 1.0
    doubt: float = 0.0  # half of the factor's interval, on the log scale
    cause: str = ""  # stalls, epoch starts, or a change of pace


@dataclass(frozen=True, eq=False)
class Speeds:
    trials: Sequence[Row]  # those with a speed; at least one
    long_run: Row | None = None

    @cached_property
    def spans_epochs(self) -> bool:
        """Each trial was a long run itself, so there is nothing to confirm."""
        return all(row.get("timed_as") == "epochs" or row.get("epochs_seen", 0) >= 2 for row in self.trials)

    @property
    def epoch_s(self) -> float:
        """Roughly, and infinite where an epoch's length is unknown."""
        seen = self._mean("epochs_seen")
        return self._mean("total_s") / seen if seen else math.inf

    @property
    def needs_long_run(self) -> bool:
        return not self.spans_epochs and self.long_run is None

    @property
    def broke_down(self) -> bool:
        return self.long_run is not None and self.long_run["status"] != "ok"

    @cached_property
    def measured(self) -> LogStats:
        """Before any correction."""
        return LogStats.of([self._speed(row) for row in self.trials])

    @property
    def sample(self) -> LogStats:
        """The long run's doubt is in the variance, so that the interval shows it."""
        measured, correction = self.measured, self.correction
        variance = measured.variance + measured.count * (correction.doubt / 2) ** 2
        return replace(measured, mean=measured.mean + math.log(correction.factor), variance=variance)

    @cached_property
    def by_round(self) -> dict[str, float]:
        """The speed in each round. The column `heat` names a trial's round."""
        rounds = defaultdict(list)
        for row in self.trials:
            if row.get("heat"):
                rounds[row["heat"]].append(self._speed(row))
        return {name: geometric_mean(speeds) for name, speeds in rounds.items()}

    @cached_property
    def correction(self) -> Correction:
        """One trial is noisy too. It overrules the windows only by more than they differ, or with stalls to show."""
        long, windows = self.long_run, self.measured
        if long is None or self.spans_epochs or not long.get("sustained_samples_per_s"):
            return Correction()
        speed = rate(long, "sustained_samples_per_s")
        gap, spread = math.log(speed) - windows.mean, math.sqrt(windows.variance * (1 + 1 / windows.count))
        if abs(gap) <= math.log(MARGIN):
            return Correction()
        unstalled = (1 - long.get("stall_share", 0)) / (1 - min(self._mean("stall_share"), 0.99))
        has_stalls = gap < 0 and 0 < unstalled < 1 / MARGIN
        # Had the whole machine changed its pace since the windows, the long run's own first seconds would show it too.
        is_own = math.log(speed / (rate(long, "early_samples_per_s") or 1e-9)) / gap > 0.5
        is_explained = is_own or has_stalls or self.trials[0].get("timed_as") == "cutoff"
        if abs(gap) > _NOISE_SPREADS * spread and is_explained and long.get("cpu_contention", 0) < _CONTENTION:
            return Correction(math.exp(gap), max(_LEAST_DOUBT, 2 * spread), self._cause(long, gap, has_stalls))
        if has_stalls:
            return Correction(max(unstalled, math.exp(gap)), 2 * _LEAST_DOUBT, self._cause(long, gap, has_stalls))
        return Correction()

    def shared_rounds(self, other: "Speeds") -> list[str]:
        """Empty if there are too few to pair the trials by."""
        shared = [name for name in self.by_round if name in other.by_round]
        return shared if len(shared) >= min(3, len(self.trials), len(other.trials)) else []

    def over(self, other: "Speeds", choices: int = 1) -> Interval:
        """The ratio of speeds. Its interval holds for the pair having been picked from among so many `choices`."""
        own, theirs = self.correction, other.correction
        found = self.measured_over(other, choices).scaled(own.factor / theirs.factor)
        return found.widened(math.hypot(own.doubt, theirs.doubt))

    def measured_over(self, other: "Speeds", choices: int = 1) -> Interval:
        """The same before any correction: the part that more rounds would narrow."""
        raced = any(row.get("raced") for row in (*self.trials, *other.trials))
        if shared := self.shared_rounds(other):
            own, theirs = ([side.by_round[name] for name in shared] for side in (self, other))
            return paired_ratio(own, theirs, choices, raced)
        rounds = min(len(self.trials), len(other.trials))
        return ratio(self.measured, other.measured, alpha=error_level(choices if raced else 1, raced, rounds))

    def _speed(self, row: Row) -> float:
        is_sustained = self.spans_epochs and row.get("timed_as") != "epochs" and row.get("sustained_samples_per_s")
        return rate(row, "sustained_samples_per_s" if is_sustained else "samples_per_s")

    def _mean(self, column: str) -> float:
        return fmean(row.get(column, 0) for row in self.trials)

    @staticmethod
    def _cause(long: Row, gap: float, has_stalls: bool) -> str:
        epoch_s = long.get("total_samples", 0) / (long.get("epochs_seen") or 1e-9) / long["sustained_samples_per_s"]
        if gap < 0 and long.get("epoch_start_s", 0) > 0.5 * -math.expm1(gap) * epoch_s:
            return "epoch starts"
        return "stalls" if has_stalls else "pace"
