import math

import numpy as np
import pytest
from scipy import stats

from loaderbench.results.statistics import LogStats, rank_correlation, ratio, repeats_to_decide
from simulated import around

A, B = [100, 110, 95, 104, 99], [80, 90, 70]


def test_the_interval_is_students_on_log_speed():
    logs = np.log(A)
    low, high = np.exp(stats.t.interval(0.95, len(A) - 1, logs.mean(), stats.sem(logs)))
    interval = LogStats.of(A).interval
    assert (interval.value, interval.low, interval.high) == pytest.approx((stats.gmean(A), low, high))


@pytest.mark.parametrize("comparisons", [1, 10])
def test_a_ratio_has_welchs_interval(comparisons):
    expected = stats.ttest_ind(np.log(A), np.log(B), equal_var=False).confidence_interval(1 - 0.05 / comparisons)
    found = ratio(LogStats.of(A), LogStats.of(B), comparisons)
    assert (found.low, found.high) == pytest.approx(tuple(np.exp(expected)))


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        (around(120), around(100), "faster"),
        (around(100), around(120), "slower"),
        (around(103, spread=0.001), around(100, spread=0.001), "tie"),  # certain, but small
        (around(120, spread=0.2), around(100, spread=0.2), "inconclusive"),  # large, but uncertain
        (around(100, spread=0.05), around(100, spread=0.05), "inconclusive"),  # equal means are no tie
        ([100, 100], [100, 100], "tie"),
        ([1000], around(100), "inconclusive"),
    ],
)
def test_verdicts(a, b, verdict):
    assert ratio(LogStats.of(a), LogStats.of(b)).verdict == verdict


def test_one_repeat_has_no_interval():
    sample = LogStats.of([50])
    assert (sample.interval.low, sample.spread, repeats_to_decide(sample, sample)) == (None, None, None)


def test_the_repeats_named_are_the_fewest_that_decide():
    def verdict(count):
        return ratio(LogStats(count, math.log(1.08), 0.01), LogStats(count, 0, 0.01)).verdict

    needed = repeats_to_decide(LogStats(5, math.log(1.08), 0.01), LogStats(5, 0, 0.01))
    assert (verdict(needed - 1), verdict(needed)) == ("inconclusive", "faster")


def test_rank_correlation_is_spearmans():
    xs, ys = [1, 2, 2, 9, 4], [3, 1, 5, 8, 5]
    assert rank_correlation(xs, ys) == pytest.approx(7.25 / 9.5)  # the ranks 1, 2.5, 2.5, 5, 4 and 2, 1, 3.5, 5, 3.5
    assert rank_correlation([1, 2], [1, 2]) is None
    assert rank_correlation([1, 2, 3], [4, 4, 4]) is None
