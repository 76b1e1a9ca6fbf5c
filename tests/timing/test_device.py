"""Steps that a simulated device runs after the host has moved on."""

import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loaderbench import measure
from loaderbench.ranks.communicator import Communicator
from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.device import DeviceTimer
from loaderbench.timing.loop import Loop
from loaderbench.timing.protocols import Method
from loaderbench.timing.window import Queue
from simulated_device import LateDevice
from simulated_loaders import Clock, Workers

MOMENTS = ("asked", "arrived", "began", "done")


class SlowPeer(Communicator):
    size = 2

    def __init__(self, clock, seconds):
        self.clock, self.seconds = clock, seconds

    def sync_step(self, has_batch, wants_more):
        self.clock.now += self.seconds
        return has_batch, wants_more


def aggregator_on(device, loader, step, comm=None, **method):
    timer = DeviceTimer(step, device, device.clock)
    loop = Loop(loader, timer, BatchReader(), comm or Communicator(), settle=timer.wait, clock=device.clock)
    timing = Method(**{"protocol": "steady", "queue": Queue(2, 1)} | method).run(loop)
    timer.correct(loop.epochs)
    return Aggregator([loop.epochs], timing)


@pytest.mark.parametrize(("step_s", "speed", "utilization", "wait_ms"), [(0.05, 200, 1.0, 0), (0.005, 1000, 0.5, 5)])
@pytest.mark.parametrize("rate", [1, 1.01], ids=["clocks agree", "clocks drift"])
def test_a_device_is_timed_by_its_events_without_a_wait_per_step(step_s, speed, utilization, wait_ms, rate):
    device = LateDevice(Clock(), rate=rate)
    aggregator = aggregator_on(device, Workers(device.clock, 0.01, depth=2), lambda batch: device.launch(step_s))
    result = aggregator.measurement()
    assert (result.samples_per_s, result.utilization) == pytest.approx((speed, utilization))
    assert result.wait_p99_ms == pytest.approx(wait_ms, abs=1e-3)
    assert device.waits < 10 < len(aggregator.counted[0])


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    lead_s=st.sampled_from([0, 0.03, 0.5, math.inf]),
    step_s=st.floats(0.001, 0.1),
    load_s=st.floats(0.002, 0.1),
    peer_s=st.sampled_from([0, 0.004]),
    batches=st.sampled_from([6, 40, 10_000]),
    method=st.sampled_from(
        [{}, {"whole": True}, {"long_s": 1}, {"queue": Queue(2, 1, buffer=3)}]
        + [{"protocol": protocol} for protocol in ("epochs", "cutoff")]
    ),
)
def test_the_parts_add_up_however_far_the_host_runs_ahead(lead_s, step_s, load_s, peer_s, batches, method):
    device, rng = LateDevice(Clock(), lead_s, rate=1.0001), np.random.default_rng(0)
    batches = min(batches, 100) if method.keys() & {"whole", "protocol"} else batches
    loader = Workers(device.clock, lambda _: load_s * rng.uniform(0.2, 2), depth=2, samples=10 * batches)
    kernels = []

    def step(batch):
        kernels.append(step_s * rng.uniform(0.5, 1.5))
        device.launch(kernels[-1])

    aggregator = aggregator_on(device, loader, step, SlowPeer(device.clock, peer_s), seconds=0.3, **method)
    (epochs,), (tables,), result, totals = (
        aggregator.ranks,
        aggregator.tables,
        aggregator.measurement(),
        aggregator.totals(),
    )
    timeline = []
    for epoch, steps in zip(epochs, tables, strict=True):
        timeline += [epoch.started, *np.column_stack([steps[name] for name in MOMENTS]).ravel(), epoch.ended]
    assert (np.diff([moment for moment in timeline if moment]) >= 0).all()
    assert totals["total_step_s"] == pytest.approx(sum(kernels), rel=1e-5)
    assert totals["total_step_s"] + totals["total_wait_s"] + result.first_batch_s <= result.total_s + 1e-9
    if result.timed_as in ("steady", "cutoff"):  # these are the times that `scale` replays
        (counted,) = aggregator.counted
        assert (counted["done"] - counted["asked"]).sum() == pytest.approx(result.seconds)


@pytest.mark.parametrize("lead_s", [0, 0.5, math.inf])
@pytest.mark.parametrize(("load_s", "epoch_s"), [(0.01, 0.51 + 100 * 0.02), (0.05, 0.52 + 100 * 0.05)])
def test_a_long_run_on_a_device_pays_for_each_epoch_s_start(lead_s, load_s, epoch_s):
    device = LateDevice(Clock(), lead_s)
    loader = Workers(device.clock, load_s, depth=2, samples=1000, start_s=0.5)
    aggregator = aggregator_on(device, loader, lambda batch: device.launch(0.02), long_s=30, length=100)
    figures = aggregator.long_run_figures((0.5, 1.5))
    assert figures["epoch_start_s"] == pytest.approx(0.5 + load_s)
    assert figures["sustained_samples_per_s"] == pytest.approx(1000 / epoch_s, rel=0.01)


def test_the_wait_for_other_ranks_is_not_the_loaders():
    device = LateDevice(Clock())
    loader, comm = Workers(device.clock, 0.03, depth=2), SlowPeer(device.clock, 0.004)
    aggregator = aggregator_on(device, loader, lambda batch: device.launch(0.02), comm)
    waits = aggregator.measurement().wait_p50_ms, aggregator.barrier_figures()["barrier_wait_ms"]
    assert waits == pytest.approx((6, 4), abs=1e-3)


@pytest.mark.parametrize("steps_before", [0, 5, math.inf])
def test_measure_follows_a_step_that_starts_cuda(monkeypatch, steps_before):
    clock = Clock()
    device = LateDevice(clock, lead_s=math.inf)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setitem(Loop.__init__.__kwdefaults__, "clock", clock)
    monkeypatch.setattr(DeviceTimer.__init__, "__defaults__", (None, clock))

    def step(batch):
        if batch["id"][0] < 10 * steps_before:
            clock.now += 0.05
        else:
            monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=device))
            device.launch(0.05)

    result = measure(Workers(clock, 0.01, depth=2), step)
    assert (result.samples_per_s, result.utilization) == pytest.approx((200, 1))
