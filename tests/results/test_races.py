import random
from statistics import fmean

import pytest

from loaderbench.results.speeds import Speeds
from simulated_races import race, truth


def rounds(speeds, paired=True):
    return Speeds([{"samples_per_s": speed, "heat": paired and f"h{number}"} for number, speed in enumerate(speeds)])


def test_the_machines_drift_cancels_within_a_round():
    paces = [1000, 400, 700, 1500, 900]
    slower = [0.8 * pace * error for pace, error in zip(paces, [1, 1.01, 0.99, 1.02, 0.98], strict=True)]
    paired = rounds(slower).over(rounds(paces))
    assert (paired.verdict, paired.value) == ("slower", pytest.approx(0.8, rel=0.001))
    assert rounds(slower, paired=False).over(rounds(paces, paired=False)).verdict == "inconclusive"


@pytest.mark.parametrize("field", [{"a": [1], "b": [1]}, {"a": [1], "b": [1, 1, 1, 1]}])
@pytest.mark.parametrize(("noise", "most_rounds"), [(0.06, 40), (0.3, 12)])
def test_equals_are_seldom_called_different_however_the_race_stops(field, noise, most_rounds):
    rng = random.Random(0)
    assert fmean(race(field, rng, noise, most_rounds)[1].verdict == "slower" for _ in range(200)) <= 0.05


def test_a_gap_of_15_percent_is_found_in_a_few_rounds():
    rng = random.Random(0)
    lasts = [race({"a": [1], "b": [1 / 1.15]}, rng, 0.05, 9)[1] for _ in range(200)]
    assert fmean(one.verdict == "slower" and truth(one) < 1 for one in lasts) >= 0.9


def test_a_clear_loser_drops_out_while_the_close_ones_race_to_5_percent():
    first, second, last = race({"a": [1], "b": [1], "c": [0.3]}, random.Random(0), 0.06, 100)
    assert (second.verdict, last.verdict) == ("tie", "slower")
    assert second.to_first.is_precise
    assert len(last.speeds.trials) <= 4 < len(second.speeds.trials) == len(first.speeds.trials)
