import random
from statistics import fmean

import pytest

from loaderbench.results.rounds import Rounds, is_settled
from loaderbench.results.statistics import Interval, paired_ratio


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("loaderbench.results.rounds.time.monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize(
    ("limits", "reserved_s", "expected"),
    [
        ({"budget_s": 11}, 0, 5),
        ({"budget_s": 11}, 2, 4),
        ({"budget_s": 0}, 0, 3),
        ({"budget_s": 99, "most": 7}, 0, 7),
        ({"budget_s": 99, "max_trials": 5}, 0, 2),
        ({"budget_s": 99, "agree": lambda _: False}, 0, 0),
    ],
)
def test_no_round_begins_that_would_pass_a_limit(clock, limits, reserved_s, expected):
    rounds = Rounds(**limits)
    for candidates in rounds.of(lambda: "ab", lambda: reserved_s):
        clock[0] += len(candidates)
    assert rounds.done == expected


def test_rounds_end_with_the_last_candidate_and_can_go_on():
    rounds = Rounds(99)
    assert list(rounds.of(lambda: "abc"[rounds.done :])) == ["abc", "bc", "c"]
    assert list(rounds.of(lambda: "abcd"[rounds.done :])) == ["d"]


@pytest.mark.parametrize(
    ("ratio", "rounds", "expected"),
    [
        (Interval(1, 0.99, 1.01), 2, False),
        (Interval(1, 0.99, 1.01), 3, True),
        (Interval(2, 1.5, 2.7), 3, True),
        (Interval(0.5, 0.4, 0.7), 3, True),
        (Interval(1.3, 1.1, 1.5), 4, False),
        (Interval(1.3, 1.1, 1.5), 5, True),
        (Interval(2, 0.9, 4), 50, False),
    ],
)
def test_when_a_candidate_may_leave(ratio, rounds, expected):
    assert is_settled(ratio, rounds) is expected


def calls_one_faster(rng, gain, candidates):
    baseline, speeds, gains = [], {at: [] for at in range(candidates)}, {}
    rounds = Rounds(99, most=12)
    for racing in rounds.of(lambda: [at for at in speeds if at not in gains or not is_settled(gains[at], rounds.done)]):
        pace = rng.lognormvariate(0, 0.3)
        baseline.append(pace * rng.lognormvariate(0, 0.06))
        for at in racing:
            speeds[at].append(gain * pace * rng.lognormvariate(0, 0.06))
            gains[at] = paired_ratio(speeds[at], baseline, candidates)
    return any(each.verdict == "faster" for each in gains.values())


def test_of_several_equals_one_is_seldom_called_faster_and_a_real_gain_is_found():
    rng = random.Random(0)
    assert fmean(calls_one_faster(rng, 1, 6) for _ in range(200)) <= 0.05
    assert fmean(calls_one_faster(rng, 1.25, 1) for _ in range(100)) >= 0.95
