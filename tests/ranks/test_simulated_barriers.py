"""The real loop, barrier and arithmetic, where the third rank's steps take ten times as long on a simulated clock."""

import math
import threading
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from loaderbench.models.steps import ModelSpec, build_consumer
from loaderbench.ranks.barrier import Barrier, StalenessBarrier
from loaderbench.settings import Choice
from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.loop import Loop
from loaderbench.timing.protocols import Method, guessed_queue
from own_code import Batches
from simulated_ranks import on_ranks

STRAGGLING = {"step_ms": 2, "stragglers": 0.3, "slowdown": 10}


@pytest.fixture
def aggregator_of(monkeypatch):
    here = threading.local()
    time = SimpleNamespace(sleep=lambda s: here.comm.sleep(s), monotonic=lambda: here.comm.clock())
    for module in ("models.steps", "ranks.barrier"):
        monkeypatch.setattr(f"loaderbench.{module}.time", time)

    def aggregator(barrier, batches, overlap=False, **method):
        store = HashStore()

        def run(comm):
            here.comm, spec = comm, ModelSpec(batch_size=4, workers=0, rank=comm.rank, world_size=3)
            staleness = StalenessBarrier(barrier, store, comm.rank, 3, 0)
            step = build_consumer(Choice("emulated", STRAGGLING | {"overlap": overlap}), spec, 1).step
            loop = Loop(Batches(spec, batches), step, BatchReader(), comm, staleness=staleness, clock=comm.clock)
            return loop.epochs, Method(queue=guessed_queue(), **method).run(loop)

        ranks, timings = zip(*on_ranks(3, run), strict=True)
        return Aggregator(ranks, timings[0], in_step=False)

    return aggregator


def test_a_looser_barrier_means_more_spread_and_less_waiting(aggregator_of):
    bsp, ssp, asp = (
        aggregator_of(Barrier.named(name), 30, protocol="epochs", epochs=1).barrier_figures()
        for name in ("bsp", "ssp", "asp")
    )
    assert bsp["step_spread"] <= 1 < ssp["step_spread"] <= 4 + 1 < asp["step_spread"]
    assert bsp["barrier_wait_ms"] > ssp["barrier_wait_ms"] > asp["barrier_wait_ms"] == 0


def test_a_step_that_overlaps_the_loading_adds_at_most_one_step_to_the_spread(aggregator_of):
    bsp, ssp = (
        aggregator_of(Barrier.named(name), 30, overlap=True, protocol="epochs", epochs=1).barrier_figures()
        for name in ("bsp", "ssp")
    )
    assert bsp["step_spread"] <= 2 < ssp["step_spread"] <= 5


@pytest.mark.parametrize(("batches", "length"), [(10**9, math.inf), (300, 300)], ids=["endless", "ends in the window"])
def test_ranks_at_their_own_pace_are_counted_in_one_steady_window(aggregator_of, batches, length):
    aggregator = aggregator_of(Barrier.named("asp"), batches, protocol="steady", seconds=1, length=length)
    assert aggregator.measurement().timed_as == "steady"
    assert aggregator.by_rank() == pytest.approx({"0": 2000, "1": 2000, "2": 200}, rel=0.05)
    assert sum(aggregator.by_rank().values()) == pytest.approx(aggregator.measurement().samples_per_s)
