"""The total is one count over one window, and every breakdown adds up to it."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench.ranks.team import Team
from loaderbench.timing.account import Account
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.device import DeviceTimer
from loaderbench.timing.epoch import Epoch
from loaderbench.timing.loop import Loop
from loaderbench.timing.method import Method
from loaderbench.timing.protocols import Timing
from loaderbench.timing.window import Queue, Window
from simulated_loaders import Clock, Workers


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
        account = Account(ranks, Timing("steady", [Window(0, 2, steps)]))
        by_class = account.by_class(rng.integers(parts, size=steps * 60), [str(name) for name in range(parts)])
        assert account.measurement().samples_per_s == pytest.approx(truth)
        assert len(account.by_rank()) == parts
        assert sum(account.by_rank().values()) == pytest.approx(truth)
        assert sum(by_class.values()) == pytest.approx(truth)


def test_ranks_at_their_own_pace_share_one_window():
    fast = epoch_of(np.split(np.arange(400), 40), np.arange(1, 41) * 0.1)
    slow = epoch_of(np.split(np.arange(400, 600), 20), np.arange(1, 21) * 0.2 + 0.01, offset=5000.0)
    account = Account([[fast], [slow]], Timing("steady", [Window(0, 10, 30)]), in_step=False)
    assert account.by_rank() == pytest.approx({"0": 100, "1": 50})


class LateDevice:
    """Stands in for torch.cuda: work is queued at once and done later, and the host waits only when it is far ahead."""

    def __init__(self, clock):
        self.clock, self.busy_until, self.waits = clock, 0.0, 0

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.clock.now) + seconds
        self.clock.now = max(self.clock.now, self.busy_until - 0.5)

    def synchronize(self):
        self.waits += 1
        self.clock.now = max(self.clock.now, self.busy_until)

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda later: 1000 * (later.at - event.at))
        event.record = lambda: setattr(event, "at", max(self.busy_until, self.clock.now))
        return event


@pytest.mark.parametrize(("step_s", "speed", "utilization"), [(0.05, 200, 1.0), (0.005, 1000, 0.5)])
def test_a_device_is_timed_by_its_events_without_a_wait_per_step(step_s, speed, utilization):
    clock = Clock()
    device = LateDevice(clock)
    timer = DeviceTimer(lambda batch: device.launch(step_s), device, clock)
    loop = Loop(Workers(clock, 0.01, depth=2), timer, BatchReader(), Team(), settle=timer.wait, clock=clock)
    timing = Method(protocol="steady", queue=Queue(2, 1)).run(loop)
    timer.correct(loop.epochs)
    result = Account([loop.epochs], timing).measurement()
    assert (result.samples_per_s, result.utilization) == pytest.approx((speed, utilization))
    assert device.waits < 10 < len(loop.epochs[0])
