"""The total is one count over one window, and every breakdown adds up to it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.loop import Epoch
from loaderbench.timing.protocols import Timing
from loaderbench.timing.window import Window


def epoch_of(batches, done, offset=0.0):
    epoch = Epoch(started=offset, ended=offset + done[-1])
    for ids, time in zip(batches, done + offset, strict=True):
        epoch.steps.extend((time, time, time, time, len(ids)))
        epoch.ids.append(ids)
    return epoch


@settings(derandomize=True, deadline=None, max_examples=40)
@given(seed=st.integers(0, 1000), steps=st.integers(4, 20))
def test_the_total_is_the_same_in_1_3_or_30_parts(seed, steps):
    rng = np.random.default_rng(seed)
    batches = np.split(np.arange(steps * 60), steps)
    done = rng.uniform(0.01, 1, steps).cumsum()
    truth = (steps - 2) * 60 / (done[-1] - done[1])
    for parts in (1, 3, 30):
        # Each rank's clock is off by up to a day.
        ranks = [
            [epoch_of([ids[rank::parts] for ids in batches], done, rank and rng.uniform(0, 86400))]
            for rank in range(parts)
        ]
        aggregator = Aggregator(ranks, Timing("steady", [Window(0, 2, steps)]))
        by_class = aggregator.by_class(rng.integers(parts, size=steps * 60), [str(name) for name in range(parts)])
        assert aggregator.measurement().samples_per_s == pytest.approx(truth)
        assert len(aggregator.by_rank()) == parts
        assert sum(aggregator.by_rank().values()) == pytest.approx(truth)
        assert sum(by_class.values()) == pytest.approx(truth)


def test_ranks_at_their_own_pace_share_one_window():
    fast = epoch_of(np.split(np.arange(400), 40), np.arange(1, 41) * 0.1)
    slow = epoch_of(np.split(np.arange(400, 600), 20), np.arange(1, 21) * 0.2 + 0.01, offset=5000.0)
    aggregator = Aggregator([[fast], [slow]], Timing("steady", [Window(0, 10, 30)]), in_step=False)
    assert aggregator.by_rank() == pytest.approx({"0": 100, "1": 50})
