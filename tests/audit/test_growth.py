import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from commands import BROKEN
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.results.grouping import configurations
from loaderbench.results.load import filled
from loaderbench.results.tables import warnings_of
from loaderbench.sweep.plan import long_run_of, trial_of
from loaderbench.timing.loop import Epoch
from loaderbench.trial import memory_growth as memory_watch
from loaderbench.trial.memory_growth import Growth, fit_growth, growth_figures

BATCHES = np.arange(0, 1001, 50)


def figures(megabytes, length=10_000):
    return growth_figures([Growth.of(list(zip(BATCHES, megabytes, strict=True)), length, 2)])


def test_steady_growth_is_extrapolated_to_the_epoch():
    metrics, (warning,) = figures(100 + 0.05 * BATCHES)
    assert metrics == pytest.approx({"memory_growth_mb": 50, "epoch_growth_mb": 500})
    assert "grew by 50 MB in 10% of an epoch, and at its latest pace by 500 MB in a whole one" in warning.text


def test_growth_that_has_ended_is_not_extrapolated():
    assert figures(100 + np.minimum(BATCHES, 300))[0] == {"memory_growth_mb": 300, "epoch_growth_mb": 300}


def test_a_slow_rise_in_a_sliver_of_the_epoch_is_not_given_as_no_growth_in_all_of_it():
    assert figures(100 + 0.015 * BATCHES, 100_000) == ({"memory_growth_mb": 0}, [])
    assert figures(100 + 0.015 * BATCHES, 1500) == ({"memory_growth_mb": 0, "epoch_growth_mb": 0}, [])


def test_an_epoch_of_unknown_length_is_not_guessed():
    metrics, (warning,) = figures(100 + 0.2 * BATCHES, math.inf)
    assert metrics == pytest.approx({"memory_growth_mb": 200})
    assert "unknown length" in warning.text


def test_batches_that_come_and_go_are_no_growth():
    generator = np.random.default_rng(0)
    assert not any(figures(100 + generator.uniform(0, 200, len(BATCHES)))[1] for _ in range(300))


def test_a_few_readings_give_what_was_gained_and_kept_but_no_slope():
    assert fit_growth([(0, 100), (1, 400), (2, 450)]) == (300, 0)
    assert fit_growth([(0, 100), (1, 900), (2, 105)]) == (0, 0)


def test_too_few_readings_give_no_figure():
    assert growth_figures([Growth.of([(1, 100), (2, 900)], 100, 1)]) == ({}, [])


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_what_a_second_start_does_to_the_memory_is_left_out(monkeypatch):
    first = Epoch(started=0)
    loop = SimpleNamespace(epochs=[first])

    def private_mb(watch):
        first.skipped_ids += [None] * 10
        if len(first.skipped_ids) < 100:
            return 10.0 * len(first.skipped_ids)
        loop.epochs.append(Epoch(started=1))
        return -500.0

    monkeypatch.setattr(memory_watch, "_LONGEST_S", 0)
    monkeypatch.setattr(memory_watch.MemoryWatch, "_private_mb", private_mb)
    with memory_watch.MemoryWatch(loop, SimpleNamespace(warm_up_steps=0, buffer=0)) as watch:
        watch._thread.join(10)
    assert watch.growth(200).epoch_mb == pytest.approx(2000)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
@pytest.mark.parametrize("name", ["in_a_list", "in_an_array"])
def test_a_long_run_catches_a_list_that_workers_copy_by_touching_it(sweep, results, name):
    keys = f"loader=custom loader.factory={BROKEN.with_name('growing_loaders.py')}:{name} gpus=0 workers=1 batch_size=4"
    (plan,) = sweep.plan(expand([*keys.split(), "protocol=cutoff"], False, Groups())[0])
    short, long = map(filled, sweep.run([trial_of("run", plan, 0), long_run_of(plan, 3)], results))
    (warnings,) = warnings_of(configurations([short], [long])).values()
    assert ("memory_growth" in [warning.code for warning in warnings]) == (name == "in_a_list")
    # 800,000 strings of 256 bytes, less those that warm-up touched.
    assert long["epoch_growth_mb"] == pytest.approx(195 if name == "in_a_list" else 0, abs=45)
    assert "memory_growth_mb" not in short


def test_a_library_s_growth_is_not_blamed_on_the_user_s_lists():
    growth = Growth.of(list(zip(BATCHES, 100 + 0.2 * BATCHES, strict=True)), 1000, 2)
    texts = [growth_figures([growth], is_custom)[1][0].text for is_custom in (True, False)]
    assert ["long lists" in text for text in texts] == [True, False]
