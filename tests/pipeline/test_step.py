"""The optimisations on the step's side."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import picky_steps
from loaderbench.models import steps
from loaderbench.models.transfer import copier
from loaderbench.ranks.communicator import Communicator
from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.device import DeviceTimer
from loaderbench.timing.loop import Loop
from loaderbench.timing.protocols import Method
from loaderbench.timing.window import Queue
from simulated_loaders import Clock


@pytest.mark.parametrize(
    ("overlap", "load_s", "batch_s"), [(False, 0.05, 0.1), (True, 0.05, 0.05), (True, 0.01, 0.05), (True, 0.2, 0.2)]
)
def test_an_overlapping_step_hides_a_loader_without_workers(monkeypatch, overlap, load_s, batch_s):
    clock = Clock()

    def sleep(seconds):
        clock.now += seconds

    def batches():
        while True:
            sleep(load_s)
            yield torch.zeros(10)

    monkeypatch.setattr(steps, "time", SimpleNamespace(monotonic=clock, sleep=sleep))
    consumer = steps.emulated(50, overlap)
    timer = DeviceTimer(consumer.step, consumer.device, clock)
    loop = Loop(batches(), timer, BatchReader(), Communicator(), settle=timer.wait, clock=clock)
    timing = Method(protocol="steady", queue=Queue(0, 1)).run(loop)
    timer.correct(loop.epochs)
    found = Aggregator([loop.epochs], timing).measurement()
    assert (found.samples_per_s, found.utilization) == pytest.approx((10 / batch_s, 0.05 / batch_s))


def test_overlap_is_the_default_and_counts_every_step_to_its_end(trials):
    keys = "dataset.samples=32 workers=0 model=emulated model.step_ms=30"
    (row,) = trials(f"{keys} protocol=epochs protocol.epochs=1")
    assert row["status"] == "ok", row["message"]
    assert row["model.overlap"] is True
    assert row["seconds"] >= row["total_step_s"] >= 4 * 0.029


def test_channels_last_reaches_weights_and_images(trials):
    keys = f"dataset.samples=9 workers=0 model=custom model.factory={picky_steps.__file__}:wants_channels_last"
    assert [row["status"] for row in trials(f"{keys} model.channels_last=false,true")] == ["failed", "ok"]


def test_a_prefetched_copy_is_awaited_and_kept_for_the_step(monkeypatch):
    calls = []

    @contextmanager
    def stream(chosen):
        calls.append(f"enter {chosen}")
        yield
        calls.append("leave")

    main = SimpleNamespace(wait_stream=lambda other: calls.append(f"wait for {other}"))
    backend = SimpleNamespace(Stream=lambda: "side", stream=stream, current_stream=lambda: main)
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, own: calls.append((x.device.type, own is main)))
    batch = copier(torch.device("meta"), on_side_stream=True)({"boxes": [torch.zeros(2)], "name": "text"})
    assert (batch["boxes"][0].device.type, batch["name"]) == ("meta", "text")
    assert calls == ["enter side", "leave", "wait for side", ("meta", True)]
