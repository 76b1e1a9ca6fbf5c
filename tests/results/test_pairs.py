"""Comparisons along an axis."""

import pytest

from loaderbench.results.grouping import BY_FILTER, configurations, pairs
from loaderbench.results.naming import change_in_words
from simulated import around, in_rounds, trials

DRIFT = [1.0, 0.6, 1.3, 0.8, 1.6]


def filtered(base, other, rows=in_rounds):
    (pair,) = pairs(configurations(rows(*base) + rows(*other, filter="paper")), BY_FILTER)
    return pair


def test_drift_cancels_within_rounds_and_hides_a_difference_without_them():
    speeds = [100 * drift for drift in DRIFT], [own * drift for own, drift in zip(around(80), DRIFT, strict=True)]
    assert change_in_words(filtered(*speeds).ratio(), with_interval=True) == "−20% (−22% to −18%)"
    assert change_in_words(filtered(*speeds).ratio("seconds")) == "+25%"
    assert not filtered(*speeds, rows=trials).ratio().is_finding


@pytest.mark.parametrize(
    ("base", "other", "words"),
    [
        ([100], [153], "inconclusive"),
        ([100, 100, 100], [90, 153, 260], "inconclusive"),
        ([100] * 5, around(110, spread=0.06), "within 24%"),
        ([100] * 5, around(102), "within 5%"),
    ],
)
def test_what_noise_could_explain_is_not_given_as_a_change(base, other, words):
    assert change_in_words(filtered(base, other).ratio()) == words


def test_the_interval_widens_with_the_number_of_comparisons():
    pair = filtered([100] * 5, around(110, spread=0.04))
    assert (pair.ratio().is_finding, pair.ratio(choices=12).is_finding) == (True, False)
