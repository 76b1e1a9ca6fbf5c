"""Estimates and verdicts from repeated trials. Everything is on the log scale, where a ratio is a difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

MARGIN = 1.05  # a smaller difference is not worth acting on
MOST_REPEATS = 200
ALPHA = 0.05
# How a race spends ALPHA: on each look after a round, on stopping for a narrow interval, and on calling a tie.
_EACH_LOOK, _LAST_LOOK, _TIE = 0.004, 0.02, 0.04
_FEWEST_FOR_SPREAD = 5
_NEAR = 0.3

Verdict = Literal["faster", "slower", "tie", "inconclusive"]


@dataclass(frozen=True)
class Interval:
    """A value with its confidence interval. One repeat has none."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> Verdict:
        """Of a ratio of speeds, at the usual margin."""
        return self.verdict_beyond(1 / MARGIN, MARGIN)

    def verdict_beyond(self, least: float, most: float) -> Verdict:
        """The one rule for "faster" and "slower": the interval excludes 1, and the ratio lies beyond these margins."""
        if self.low is None or self.high is None:
            return "inconclusive"
        if self.low > 1 and self.value > most:
            return "faster"
        if self.high < 1 and self.value < least:
            return "slower"
        return "tie" if least <= self.low and self.high <= most else "inconclusive"

    @property
    def is_finding(self) -> bool:
        """For a ratio: noise cannot explain it, and it is large enough to act on."""
        return self.verdict in ("faster", "slower")

    @property
    def is_precise(self) -> bool:
        """Known to ±5%."""
        return self.high is not None and self.high <= MARGIN * self.value * (1 + 1e-9)

    @property
    def reach(self) -> float | None:
        """For a ratio: the largest difference between its two sides that the interval allows, as a share."""
        return None if self.low is None or self.high is None else max(self.high, 1 / self.low) - 1

    @property
    def is_near_one(self) -> bool:
        """For a ratio: its interval rules out a large difference, so it is worth saying how close its sides are."""
        return self.reach is not None and self.reach <= _NEAR

    @property
    def is_vague(self) -> bool:
        """For a ratio: it is inconclusive and not even known to a factor of two, so no figure is worth quoting."""
        return self.verdict == "inconclusive" and (self.reach or 0) >= 1

    def inverted(self) -> "Interval":
        return Interval(1 / self.value, self.high and 1 / self.high, self.low and 1 / self.low)

    def widened(self, half: float) -> "Interval":
        """With an independent error added, whose interval is ±`half` on the log scale."""
        if self.high is None or not half:
            return self
        factor = math.exp(math.hypot(math.log(self.high / self.value), half))
        return Interval(self.value, self.value / factor, self.value * factor)

    def scaled(self, factor: float) -> "Interval":
        return Interval(self.value * factor, self.low and self.low * factor, self.high and self.high * factor)


@dataclass(frozen=True)
class LogStats:
    """The logarithms of a positive quantity over repeats: their count, mean and variance."""

    count: int
    mean: float
    variance: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "LogStats":
        return cls.of_logs([math.log(value) for value in values])

    @classmethod
    def of_logs(cls, logs: Sequence[float]) -> "LogStats":
        mean = math.fsum(logs) / len(logs)
        return cls(len(logs), mean, math.fsum((log - mean) ** 2 for log in logs) / max(len(logs) - 1, 1))

    @property
    def spread(self) -> float | None:
        """The standard deviation between repeats, as a share of the value."""
        return math.sqrt(math.expm1(self.variance)) if self.count > 1 else None

    @property
    def interval(self) -> Interval:
        """The geometric mean, with Student's 95% interval."""
        return mean_interval(self)


def error_level(choices: int, raced: bool = False, rounds: int = 0) -> float:
    """The level that keeps an interval at 95% when it was picked from among `choices` (Bonferroni).

    A race looks after every round and stops when it likes what it sees, so each look gets a share of the level, much as
    in Pocock's design. benchmarks/races.py checks the constants on simulated races.
    """
    return _EACH_LOOK / math.pow(choices, 1.15) / max(1, rounds / 20) if raced else ALPHA / choices


def paired_ratio(speeds: Sequence[float], baseline: Sequence[float], choices: int = 1, raced: bool = True) -> Interval:
    """A candidate's speed over the baseline's, taken round by round.

    Args:
        speeds: The candidate's, one for each round.
        baseline: The baseline's in the same rounds.
        choices: The interval holds for so many comparisons at once.
        raced: Whether the number of rounds depended on the results. The interval then holds wherever they stopped.
    """
    ratios = [own / other for own, other in zip(speeds, baseline, strict=True)]
    return paired_interval(LogStats.of(ratios), choices, raced)


def paired_interval(differences: LogStats, choices: int = 1, raced: bool = False) -> Interval:
    """`paired_ratio`, given the logarithms of the rounds' ratios.

    Stopping for a narrow interval depends on the spread and not on the mean, so it counts as a single look. A tie
    claims no difference, so it needs no correction for `choices`.
    """
    if raced and differences.count >= _FEWEST_FOR_SPREAD:
        if (last := mean_interval(differences, _LAST_LOOK / choices)).is_precise:
            return last
        if abs(differences.mean) < math.log(MARGIN) and mean_interval(differences, _TIE).is_precise:
            return Interval(last.value, last.value / MARGIN, MARGIN * last.value)
    return mean_interval(differences, error_level(choices, raced, differences.count))


def mean_interval(sample: LogStats, alpha: float = ALPHA) -> Interval:
    if sample.count < 2:
        return Interval(math.exp(sample.mean))
    return _interval(sample.mean, sample.variance / sample.count, sample.count - 1, alpha)


def ratio(a: LogStats, b: LogStats, comparisons: int = 1, alpha: float = ALPHA) -> Interval:
    """a over b, with Welch's interval, widened (Bonferroni) to hold for all of `comparisons` at once."""
    if min(a.count, b.count) < 2:
        return Interval(math.exp(a.mean - b.mean))
    of_a, of_b = a.variance / a.count, b.variance / b.count
    divisor = of_a**2 / (a.count - 1) + of_b**2 / (b.count - 1)
    freedom = (of_a + of_b) ** 2 / divisor if divisor else 1.0
    return _interval(a.mean - b.mean, of_a + of_b, freedom, alpha / comparisons)


def mean_ratio(ratios: Sequence[Interval]) -> Interval:
    """The geometric mean of independent ratios. It has an interval only if they all do."""
    value = math.exp(math.fsum(math.log(each.value) for each in ratios) / len(ratios))
    halves = [math.log(each.high / each.value) for each in ratios if each.high is not None]
    if len(halves) < len(ratios):
        return Interval(value)
    factor = math.exp(math.hypot(*halves) / len(ratios))
    return Interval(value, value / factor, value * factor)


def repeats_to_decide(a: LogStats, b: LogStats) -> int | None:
    """The repeats that would give a verdict if means and spreads stayed as they are; None if too many, or unknown."""
    if min(a.count, b.count) < 2:
        return None
    for count in range(min(a.count, b.count) + 1, MOST_REPEATS + 1):
        if ratio(replace(a, count=count), replace(b, count=count)).verdict != "inconclusive":
            return count
    return None


def rank_correlation(xs: Sequence[float], ys: Sequence[float]) -> float | None:
    """Spearman's coefficient; None for fewer than three pairs, which agree or not by chance, or with no order."""
    from scipy.stats import spearmanr  # slow to import, and only a report needs it

    return float(spearmanr(xs, ys).statistic) if len(xs) >= 3 and len(set(xs)) > 1 and len(set(ys)) > 1 else None


def _interval(mean: float, variance: float, freedom: float, alpha: float) -> Interval:
    half = min(_t_quantile(freedom, alpha) * math.sqrt(variance), 100.0)  # exp would overflow
    return Interval(math.exp(mean), math.exp(mean - half), math.exp(mean + half))


@lru_cache(maxsize=1024)
def _t_quantile(freedom: float, alpha: float) -> float:
    from scipy.special import stdtrit  # late: it would be a fifth of the start-up of commands that need no interval

    return float(stdtrit(freedom, 1 - alpha / 2))
