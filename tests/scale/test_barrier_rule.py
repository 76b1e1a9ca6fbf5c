"""The rule, and what follows from it in a replay of any cluster."""

from collections import Counter, defaultdict
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.errors import UsageError
from loaderbench.ranks.barrier import BARRIERS, Barrier
from loaderbench.scale.replay import Cluster, Feed, Replay, Trace

STEPS = 25
often = settings(max_examples=40, deadline=None, derandomize=True, database=None)

waits = st.lists(st.sampled_from([0.0, 0.01, 0.3]) | st.floats(0.001, 1), max_size=12)
feeds = st.builds(
    lambda first, waits, depth: Feed(Trace([[(wait, 8) for wait in [first, *waits]]]), depth, 1000),
    st.floats(0.01, 1),
    waits,
    st.integers(0, 4),
)
clusters = st.builds(
    Cluster,
    ranks=st.integers(1, 9),
    step_ms=st.sampled_from([0, 10, 300]),
    stragglers=st.floats(0, 1),
    slowdown=st.floats(1, 20),
    tail=st.none() | st.floats(1.1, 4),
    churn=st.sampled_from([0, 0, 0.1, 0.6, 1]),
    away_s=st.floats(0, 3),
    storage_mbps=st.none() | st.floats(0.1, 10),
    seed=st.integers(0, 1000),
)
staleness = st.integers(0, 5)
barriers = st.builds(Barrier.named, st.sampled_from(BARRIERS), staleness, st.integers(0, 12))


class Diary:
    """When each rank began and completed its steps."""

    def __init__(self, feed, cluster, barrier):
        self.began, self.done = defaultdict(list), defaultdict(list)
        self.replay = Replay(feed, cluster, barrier, self)
        self.replay.run(cluster.ranks * STEPS)

    def begin(self, rank, now):
        self.began[rank].append(now)

    def complete(self, rank, now):
        self.done[rank].append(now)


def times(feed, cluster, barrier):
    """Ranks that act at the very same moment may do so in any order, which matters only to a link or a newcomer."""
    diary = Diary(feed, cluster, barrier)
    return {(rank, time) for rank, done in diary.done.items() for time in done if time < diary.replay.now}


def without_ties(cluster):
    return replace(cluster, churn=0, storage_mbps=None)


@often
@given(feeds, clusters, staleness, st.sampled_from(["pbsp", "pssp"]))
def test_a_sample_of_none_is_asp(feed, cluster, s, name):
    never_binding = Barrier.named("ssp", staleness=10**6)
    asp = times(feed, cluster, Barrier.named("asp"))
    assert times(feed, cluster, Barrier.named(name, s, sample=0)) == asp == times(feed, cluster, never_binding)


@often
@given(feeds, clusters.map(without_ties), staleness, st.sampled_from(["bsp", "ssp"]), st.integers(-1, 3))
def test_a_sample_of_all_is_the_full_barrier(feed, cluster, s, name, more):
    sampled = Barrier.named(f"p{name}", s, sample=cluster.ranks + more)
    assert times(feed, cluster, sampled) == times(feed, cluster, Barrier.named(name, s))


@often
@given(feeds, clusters)
def test_ssp_without_staleness_is_bsp(feed, cluster):
    assert times(feed, cluster, Barrier.named("ssp", staleness=0)) == times(feed, cluster, Barrier.named("bsp"))


@often
@given(feeds, clusters, staleness, st.sampled_from(["ssp", "pssp"]))
def test_the_spread_of_ssp_never_passes_its_staleness_and_one(feed, cluster, s, name):
    assert Diary(feed, cluster, Barrier.named(name, s, sample=cluster.ranks)).replay.progress.widest <= s + 1


@often
@given(clusters.map(without_ties), staleness)
def test_under_ssp_a_rank_waits_for_its_batch_and_its_peers_and_nothing_else(cluster, s):
    feed = Feed(Trace([[(0.05, 8)]]))
    cluster = replace(cluster, tail=None)
    diary = Diary(feed, cluster, Barrier.named("ssp", s))
    arrivals = [[0.05 + done for done in [0, *diary.done[rank]]] for rank in range(cluster.ranks)]
    for rank, began in diary.began.items():
        for step, time in enumerate(began):
            peers = [arrivals[peer][step - s] for peer in range(cluster.ranks) if step >= s]
            assert time == pytest.approx(max([arrivals[rank][step], *peers]))


@settings(often, max_examples=100)
@given(feeds, clusters, barriers)
def test_no_setting_deadlocks_or_strands_a_rank(feed, cluster, barrier):
    replay = Diary(feed, cluster, barrier).replay
    before = list(replay.progress.completed)
    while min(now - then for now, then in zip(replay.progress.completed, before, strict=True)) < 1:
        assert replay.steps < 10**6
        replay.run(replay.steps + 100)


def test_the_spread_reaches_its_bound_behind_a_straggler():
    cluster = Cluster(ranks=5, step_ms=100, stragglers=0.2, slowdown=10)
    assert Diary(Feed(Trace([[(0.01, 8)]])), cluster, Barrier.named("ssp", 3)).replay.progress.widest == 4


def test_peers_are_other_ranks_drawn_evenly_without_replacement():
    rng, barrier = Random(0), Barrier.named("pbsp", sample=3)
    draws = [barrier.peers(2, 8, rng) for _ in range(7000)]
    assert {len(set(draw)) for draw in draws} == {3}
    drawn = Counter(peer for draw in draws for peer in draw)
    assert drawn == pytest.approx(dict.fromkeys([0, 1, 3, 4, 5, 6, 7], 3000), rel=0.06)


@pytest.mark.parametrize(
    ("name", "peers", "threshold"), [("bsp", 19, 9), ("ssp", 19, 5), ("asp", 0, 9), ("pbsp", 10, 9), ("pssp", 10, 5)]
)
def test_the_defaults(name, peers, threshold):
    barrier = Barrier.named(name)
    assert (len(barrier.peers(0, 20, Random(0))), barrier.threshold(9)) == (peers, threshold)
    assert not barrier.peers(0, 1, Random(0))


@pytest.mark.parametrize("arguments", [("bps",), ("ssp", -1), ("pbsp", 0, -1)])
def test_a_barrier_that_cannot_be_is_refused(arguments):
    with pytest.raises(UsageError):
        Barrier.named(*arguments)
