"""Replays whose answer is known."""

from dataclasses import replace
from itertools import islice, pairwise
from random import Random

import pytest

from loaderbench.ranks.barrier import Barrier
from loaderbench.scale.projection import project, speed_alone
from loaderbench.scale.replay import Cluster, Feed, Replay, Trace, worker_times
from loaderbench.scale.sgd import DIVERGED, Descent, LinearModel, train

BSP, ASP = Barrier.named("bsp"), Barrier.named("asp")


def feed_of(seconds, depth=0, sample_bytes=0):
    return Feed(Trace([[(each, 10) for each in seconds]]), depth, sample_bytes)


def speed(feed, barrier=ASP, steps=500, **cluster):
    return Replay(feed, Cluster(**{"ranks": 1} | cluster), barrier).pace(steps).samples_per_s


@pytest.fixture(scope="module")
def exponential():
    rng = Random(0)
    return feed_of([rng.expovariate(10) for _ in range(100_000)])


@pytest.fixture(scope="module")
def model():
    return LinearModel(0)


@pytest.mark.parametrize(("ranks", "steps"), [(2, 10_000), (8, 3000), (64, 600), (1000, 100)])
def test_bsp_on_exponential_times_has_the_efficiency_of_one_over_the_harmonic_number(exponential, ranks, steps):
    cluster = Cluster(ranks=ranks)
    projection = project(exponential, cluster, BSP, steps, speed_alone(exponential, cluster))
    assert projection.efficiency == pytest.approx(1 / sum(1 / k for k in range(1, ranks + 1)), rel=0.03)
    assert 0.5 < projection.step_spread < projection.widest_spread == 1


def test_speed_rises_as_the_barrier_loosens(exponential):
    names = ["bsp", "pbsp", "ssp", "pssp", "asp"]
    speeds = [speed(exponential, Barrier.named(name, sample=3), 100, ranks=64) for name in names]
    assert all(slower < faster for slower, faster in pairwise(speeds))
    assert speeds[-1] == pytest.approx(64 * 100, rel=0.05)


def test_a_stream_keeps_bursts_across_laps_and_windows():
    burst = [(0.0, 1), (0.0, 1), (0.3, 1)]
    batches = list(islice(Trace([burst * 4, burst * 3]).stream(Random(1)), 200))
    waits = [index for index, (seconds, _) in enumerate(batches) if seconds]
    assert {later - earlier for earlier, later in pairwise(waits)} == {3}


def test_speed_counts_the_samples_that_were_delivered():
    assert speed(Feed(Trace([[(0.1, 10), (0.1, 2)]]))) == pytest.approx(60)


@pytest.mark.parametrize(("depth", "cycle_s"), [(0, 0.8), (1, 0.7), (2, 0.6), (4, 0.4), (16, 0.4)])
def test_the_queue_hides_as_much_of_a_burst_as_it_holds(depth, cycle_s):
    assert speed(feed_of([0.4, 0, 0, 0], depth), step_ms=100) == pytest.approx(40 / cycle_s)


def waits_for_workers_in_turn(times, workers, depth, step_s=0.0):
    """A DataLoader's rule, written without the replay."""
    free, delivered, now, waits = [0.0] * workers, [], 0.0, []
    for index, seconds in enumerate(times):
        asked = delivered[index - depth] if index >= depth else 0
        free[index % workers] = max(free[index % workers], asked) + seconds
        delivered.append(max(now, free[index % workers]))
        waits.append(delivered[-1] - now)
        now = delivered[-1] + step_s
    return waits


@pytest.mark.parametrize("workers", [2, 8])
@pytest.mark.parametrize("step_s", [0, 0.1, 0.15])
def test_workers_that_take_turns_are_projected_from_their_waits_alone(workers, step_s):
    rng, depth = Random(0), 2 * workers
    times = [rng.expovariate(10 / workers) for _ in range(20_000)]
    truth = 10 / (step_s + sum(waits_for_workers_in_turn(times, workers, depth, step_s)) / len(times))
    inferred = worker_times(waits_for_workers_in_turn(times, workers, depth), workers, depth)
    feed = replace(feed_of(inferred, depth), workers=workers)
    assert speed(feed, steps=20_000, step_ms=1000 * step_s) == pytest.approx(truth, rel=0.025)


def test_batches_that_stood_behind_a_stall_are_not_taken_for_slow_ones():
    times = [11.0 if index % 51 == 25 else 1.0 for index in range(5100)]
    inferred = worker_times(waits_for_workers_in_turn(times, 4, 8), 4, 8)
    assert sum(inferred) == pytest.approx(sum(times), rel=0.05)


def test_stragglers_hold_back_all_under_bsp_and_only_themselves_under_asp():
    cluster = {"ranks": 8, "step_ms": 100, "stragglers": 0.25, "slowdown": 4}
    assert speed(feed_of([0.01], 2), BSP, **cluster) == pytest.approx(8 * 25)
    assert speed(feed_of([0.01], 2), ASP, **cluster) == pytest.approx(6 * 100 + 2 * 25, rel=0.01)


def test_a_heavy_tail_costs_its_mean_under_asp_and_far_more_under_bsp():
    assert speed(feed_of([0.1]), ASP, ranks=32, tail=3) == pytest.approx(3200 / 1.5, rel=0.03)
    assert speed(feed_of([0.1]), BSP, ranks=32, tail=3) == pytest.approx(3200 / 4.32, rel=0.1)  # E max of 32


@pytest.mark.parametrize(("ranks", "expected"), [(2, 200), (50, 1000)])
@pytest.mark.parametrize("depth", [0, 4])
def test_shared_storage_caps_the_total(ranks, expected, depth):
    feed = feed_of([0.1], depth, sample_bytes=10_000)
    assert speed(feed, steps=100, ranks=ranks, storage_mbps=80) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("name", ["asp", "bsp", "pbsp"])
def test_a_rank_that_is_away_costs_its_own_share_and_blocks_nobody(name):
    # On average, 50 steps of 0.1 s and then 5 s away. A newcomer's first step is off the others' beat.
    got = speed(feed_of([0.001], 2), Barrier.named(name), 1000, ranks=20, step_ms=100, churn=0.02, away_s=5)
    assert got == pytest.approx(1000, rel=0.15)


def test_the_seed_decides_everything(exponential):
    cluster = {"barrier": Barrier.named("pbsp", sample=2), "steps": 50, "ranks": 16, "tail": 2, "churn": 0.01}
    assert speed(exponential, **cluster) == speed(exponential, **cluster) != speed(exponential, **cluster, seed=1)


def test_an_update_comes_from_the_weights_that_its_rank_read(model):
    early, late = Descent(model, 2, 1.0, 0), Descent(model, 2, 1.0, 0)
    for descent, order in ((early, "bBcC"), (late, "bcBC")):
        for event in order:
            (descent.begin if event in "bB" else descent.complete)(event.isupper(), 0.0)
    assert (early.missed, late.missed) == (1, 0)
    assert (early.weights != late.weights).any()


def test_sgd_converges_counts_the_updates_that_it_missed_and_stops_if_it_diverges(model):
    cluster, feed = Cluster(ranks=200, step_ms=100), feed_of([0.001], 2)
    bsp = train(model, feed, cluster, BSP, seconds=10, rate=1)
    assert bsp.errors[0] == 1
    assert bsp.errors[-1] < 0.1
    assert bsp.staleness == pytest.approx(199 / 2, rel=0.01)
    assert set(bsp.completed) == {100}
    asp = train(model, feed, cluster, ASP, seconds=2, rate=1)
    assert asp.staleness == pytest.approx(199, rel=0.05)
    assert train(model, feed, replace(cluster, ranks=20), ASP, seconds=30, rate=50).errors[-1] == DIVERGED
