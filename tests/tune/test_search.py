import math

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


def test_a_clear_loser_gets_one_trial():
    ranked, tried = searched(
        {"slow": LARGE, "fast": LARGE}, lambda one: hill(one) - math.log(3) * (one.loader == "slow"), 48
    )
    assert [one.loader for one in tried].count("slow") == 1
    assert ranked[0].loader == "fast"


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
