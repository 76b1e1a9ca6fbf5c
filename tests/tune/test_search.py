import math
from collections import Counter

import pytest

from loaderbench.config.groups import Groups
from loaderbench.errors import UsageError
from loaderbench.tune.search import FAILED, GridPoint, Search, Space
from loaderbench.tune.space import read_axes

LARGE = Space((9, 9, 9), (1, 1, 1))


def searched(spaces, score, trials, **options):
    tried = []

    def measure(settings):
        tried.extend(settings)
        return [score(setting) for setting in settings]

    return Search(spaces, measure, trials, **options).run(seed=0), tried


def hill(setting):
    return -0.01 * sum((at - 6) ** 2 for at in setting.positions)


def test_a_large_space_is_climbed_within_the_budget():
    ranked, tried = searched({"a": LARGE}, hill, 48)
    assert len(tried) == 48
    assert hill(ranked[0]) >= -0.03
    assert searched({"a": LARGE}, hill, 48)[1] == tried


def test_a_small_space_is_enumerated():
    ranked, tried = searched({"a": Space((3, 4), (0, 0)), "b": Space((), ())}, lambda one: sum(one.positions), 13)
    assert len(tried) == len(set(tried)) == 13
    assert ranked[0] == GridPoint("a", (2, 3))


def test_a_clear_loser_is_dropped_after_its_share_of_the_trials():
    def score(one):
        return hill(one) - math.log(3) * (one.loader == "slow")

    search = Search({"slow": LARGE, "fast": LARGE}, lambda settings: list(map(score, settings)), 48)
    assert search.run(seed=0)[0].loader == "fast"
    assert sum(len(scores) for one, scores in search.scores.items() if one.loader == "slow") == 8
    assert search.dropped == {"slow": (pytest.approx(1 / 3), "fast")}
    assert search.contenders() == ["fast"]


@pytest.mark.parametrize("at_defaults", [math.log(0.2), FAILED])
@pytest.mark.parametrize("trials", [8, 33, 48])
def test_one_bad_trial_at_its_defaults_does_not_rule_a_loader_out(at_defaults, trials):
    def score(one):
        of_b = at_defaults if one.positions == LARGE.default else math.log(2)
        return hill(one) + (of_b if one.loader == "b" else 0)

    ranked, tried = searched({"a": LARGE, "b": LARGE}, score, trials)
    assert (ranked[0].loader, len(tried)) == ("b", trials)


@pytest.mark.parametrize(("loaders", "trials", "least"), [(2, 33, 6), (4, 24, 3), (4, 48, 4), (15, 48, 3)])
def test_equal_loaders_all_get_their_share_of_the_trials(loaders, trials, least):
    _, tried = searched({str(name): LARGE for name in range(loaders)}, hill, trials)
    assert len(tried) == trials
    assert min(Counter(one.loader for one in tried).values()) >= least


def test_a_loader_with_one_setting_is_measured_again():
    _, tried = searched({"a": LARGE, "b": Space((), ())}, lambda one: -(one.loader == "b"), 24)
    assert tried.count(GridPoint("b", ())) == 3


def test_no_loader_is_dropped_for_a_single_trial():
    search = Search({"a": LARGE, "b": LARGE}, lambda settings: [-(one.loader == "b") for one in settings], 3)
    search.run(seed=0)
    assert (search.dropped, search.contenders()) == ({}, ["a", "b"])


def test_failures_rank_last():
    ranked, _ = searched({"a": LARGE}, lambda one: FAILED if one.positions[0] > 4 else hill(one), 48)
    assert max(one.positions[0] for one in ranked) <= 4
    assert searched({"a": LARGE}, lambda one: FAILED, 20)[0] == []


def test_it_stops_when_time_is_up():
    assert searched({"a": LARGE}, hill, 48, time_allows=lambda: -0.5)[1] == [GridPoint("a", (1, 1, 1))]


def test_one_value_holds_a_key_and_several_are_searched():
    (axes,) = read_axes(["gpus=0"], Groups())[0].values()
    assert set(axes.values) == {"workers", "loader.prefetch", "decoder", "normalize", "device_prefetch", "allocator"}
    assert axes.at(axes.space.default) == axes.defaults
    held = "gpus=0 workers=1 decoder=pil normalize=host allocator=default device_prefetch=false"
    (axes,) = read_axes([*held.split(), "batch_size=128,32", "loader.prefetch=3,5"], Groups())[0].values()
    assert axes.values == {"batch_size": [32, 128], "loader.prefetch": [3, 5]}
    with pytest.raises(UsageError, match="one workload"):
        read_axes(["model=none,emulated"], Groups())
