import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.cores import CoreTimes, contention
from loaderbench.results.speeds import Speeds
from loaderbench.timing.loop import MOST_STEPS
from loaderbench.timing.window import Queue
from simulated_loaders import Clock, Workers, aggregator_of


def cells(cost, samples=10**7, start_s=0.0, step_s=0.0, **method):
    """Of a loader with batches of 10."""
    clock = Clock()
    loader = Workers(clock, cost, samples=samples, start_s=start_s)
    method = {"queue": Queue(1, 1), "length": math.ceil(samples / 10), **method}
    aggregator = aggregator_of(loader, clock, clock.step(step_s), **method)
    found = vars(aggregator.measurement()) | aggregator.totals() | aggregator.long_run_figures((0.5, 3.5))
    return {"status": "ok"} | {name: value for name, value in found.items() if value is not None}


def judged(*loader, **keys):
    return Speeds([cells(*loader, **keys)] * 3, cells(*loader, long_s=20, **keys))


def stalling(every, seconds):
    return lambda index: 0.01 + seconds * (index % every == every - 1)


@pytest.mark.parametrize(
    ("loader", "truth", "cause"),
    [
        ({"cost": stalling(500, 2)}, 5000 / 7, "stalls"),
        ({"cost": lambda index: 0.01 if index < 400 else 0.02}, 500, "pace"),
        ({"cost": 0.01, "samples": 4000, "start_s": 3}, 4000 / 7, "epoch starts"),
        ({"cost": 0.01, "samples": 40_000, "start_s": 10}, 800, "epoch starts"),  # it never reaches the epoch's end
        ({"cost": stalling(500, 2), "step_s": 0.011}, 5000 / 7.5, "stalls"),
        ({"cost": 0.01}, 1000, ""),
    ],
)
def test_the_long_run_overrules_a_window_that_saw_only_the_good_times(loader, truth, cause):
    speeds = judged(**loader)
    assert speeds.trials[0]["samples_per_s"] > 900
    assert math.exp(speeds.sample.mean) == pytest.approx(truth, rel=0.01)
    assert speeds.correction.cause == cause


@given(period_s=st.floats(1.5, 10), lost=st.floats(0.1, 0.6), phase=st.floats(0, 1))
@settings(max_examples=30, deadline=None, derandomize=True)
def test_where_the_run_ends_does_not_decide_how_many_stalls_it_holds(period_s, lost, phase):
    every = round(100 * period_s * (1 - lost))
    cost = stalling(every, period_s * lost)
    found = cells(lambda index: cost(index + round(phase * every)) if index > 5 else 0.01, long_s=20)
    assert found["sustained_samples_per_s"] == pytest.approx(10 * every / (every / 100 + period_s * lost), rel=0.05)


def test_it_takes_two_epochs_or_its_time_whichever_is_shorter():
    assert cells(0.01, samples=3000, long_s=20)["total_samples"] == 6000
    assert cells(0.01, long_s=20)["total_s"] == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize("method", [{}, {"protocol": "epochs"}, {"protocol": "cutoff"}])
def test_every_method_gives_the_epoch_start_and_the_sustained_speed(method):
    found = cells(0.01, samples=20_000, start_s=5, **method)
    assert found["epoch_start_s"] == pytest.approx(5.01)
    assert found["sustained_samples_per_s"] == pytest.approx(800, rel=0.01)


def test_a_machine_that_slowed_down_since_the_windows_overrules_nothing():
    assert Speeds([cells(0.01), cells(0.0101), cells(0.0099)], cells(0.02, long_s=20)).correction.factor == 1


@pytest.mark.parametrize("samples", [20, 10**8])
def test_a_very_fast_loader_takes_a_bounded_number_of_steps(samples):
    found = cells(1e-7, samples=samples, whole=samples == 20)
    assert found["total_samples"] <= 10 * 3 * MOST_STEPS
    assert found["samples_per_s"] == pytest.approx(1e8, rel=0.01)


def test_a_slow_down_is_not_held_against_a_loader_while_other_programs_took_its_cores():
    slowing, stalled = judged(lambda index: 0.01 if index < 400 else 0.02), judged(stalling(500, 2))
    slowing.long_run["cpu_contention"] = stalled.long_run["cpu_contention"] = 0.25
    assert slowing.correction.factor == 1
    assert stalled.correction.factor == pytest.approx(5 / 7, rel=0.02)


@pytest.mark.parametrize(
    ("idle", "own", "share"),
    [(0, 30, 0.25), (1, 39, 0), (19, 1, 0), (25, 12, 0)],
    ids=["yes", "alone", "waits", "room"],
)
def test_other_programs_contend_only_for_cores_that_are_scarce(idle, own, share):
    assert contention(CoreTimes(2, 100, 50), CoreTimes(2, 140, 50 + idle), own) == pytest.approx(share)
