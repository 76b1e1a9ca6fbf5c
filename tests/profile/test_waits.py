"""The recorder's figures, against loops whose waits are known."""

import random
import sys
import time
import tracemalloc
from collections import deque
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from types import ModuleType, SimpleNamespace

import cloudpickle
import dill
import pytest
import torch
from pytest import approx  # noqa: PT013
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchvision import transforms
from torchvision.transforms import v2

from loaderbench import watch
from loaderbench.profile.analysis import answer
from loaderbench.profile.analysis.summary import summarise
from loaderbench.profile.recorder.hooks import Recorder
from loaderbench.profile.session.collector import open_session
from profiling import Slow, again_if_stalled, codes, profile_of, recording, train
from simulated_device import LateDevice

SHARES = [0, 0.2, 0.5, 0.8]


@pytest.mark.parametrize("share", SHARES)
def test_known_waits_without_workers(clock, share):
    profile = profile_of(DataLoader(Slow(202, share * 0.1 / 4), batch_size=4), (1 - share) * 0.1)
    (loader,) = profile.loaders
    assert (loader.batches, loader.samples, loader.epochs) == (51, 202, 1)
    assert loader.wait_share == profile.wait_share == approx(share, abs=0.005)
    assert loader.samples_per_s == approx(198 / (5 - share * 0.05))
    assert profile.bottleneck == ("loader" if share else "model")


@pytest.mark.parametrize("share", SHARES)
def test_known_waits_with_two_workers(share, monkeypatch, every_step_counts):
    """A busy machine moves the true share, so it is taken by two stopwatches: inside the recorder's and around it."""
    kind, inside, asked, arrived = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, [], [], []
    next_data = kind._next_data

    def timed(iterator):
        began, batch = time.monotonic(), next_data(iterator)
        inside.append(time.monotonic() - began)
        return batch

    monkeypatch.setattr(kind, "_next_data", timed)
    with recording() as session:
        for _ in DataLoader(Slow(31, 0.06 if share else 0), num_workers=2):
            arrived.append(time.monotonic())
            time.sleep((1 - share) * 0.03)
            asked.append(time.monotonic())
        (found,) = summarise(session).loaders
    least, most = (waited / (asked[-1] - asked[0]) for waited in (sum(inside[1:]), sum(arrived[1:]) - sum(asked[:-1])))
    assert least - 0.02 < found.wait_share < most + 0.02


def test_the_starts_of_epochs_are_apart_from_the_tail_of_the_waits(clock):
    dataset = Slow(100, lambda index: {0: 2, 50: 0.3, 70: 0.3}.get(index, 0.01))
    (loader,) = profile_of(DataLoader(dataset), 0.1, epochs=3).loaders
    assert loader.epoch_starts_s == approx([2, 2, 2])
    assert loader.epoch_start_s == approx(2)
    assert (loader.wait_p50_ms, loader.wait_p99_ms, loader.wait_max_ms) == approx((10, 300, 300), rel=0.011)
    waits = 3 * (2 + 0.6 + 0.97) - 2  # the job's first start is paid once
    assert loader.wait_share == approx(waits / (waits + 29.9))


@pytest.mark.parametrize(("batches", "tail"), [(50, "the longest wait 300 ms."), (300, "1 wait in 100 is 10.")])
def test_a_hundredth_of_the_waits_is_given_only_of_a_hundred(clock, batches, tail):
    dataset = Slow(batches, lambda index: 0.3 if index == 7 else 0.0102)
    assert tail in answer.lines(profile_of(DataLoader(dataset), 0.1))[1]


@pytest.fixture
def gpu(clock, monkeypatch):
    """The second of two simulated GPUs. `gpu.stream` is the current stream, and only `gpu.busy` has any work."""
    device = LateDevice(clock, lead_s=0.1)
    device.stream = device.busy = "default"

    def event(enable_timing):
        made = device.Event(enable_timing)
        record = made.record
        made.record = lambda stream: record() if stream == (1, device.busy) else setattr(made, "at", clock.now)
        made.query = lambda: made.at <= clock.now
        return made

    cuda = {"Event": event, "is_initialized": device.is_initialized, "synchronize": device.synchronize}
    cuda |= {
        "device_count": lambda: 2,
        "memory_allocated": [0, 100].__getitem__,
        "current_stream": lambda index: (getattr(index, "index", index), device.stream),
        "is_current_stream_capturing": lambda: False,
    }
    for name, stand_in in cuda.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return device


def backward_on(device):
    torch.autograd._engine_run_backward([SimpleNamespace(device=torch.device(device))])


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda _: None)


@pytest.mark.parametrize(("load_s", "share"), [(0.015, 0), (0.05, 0.6)])
def test_on_a_gpu_only_its_idle_time_is_a_wait(gpu, load_s, share):
    with recording() as session:
        for _ in DataLoader(Slow(100, load_s)):
            gpu.launch(0.02)
        profile = summarise(session)
    assert (profile.loaders[0].wait_share, profile.loaders[0].step_ms) == approx((share, 20), abs=0.001)
    assert ("the GPU waits" in answer.lines(profile)[0]) == bool(share)
    assert "no_pinning" in codes(profile)
    assert gpu.waits == 0


def test_events_go_on_the_stream_and_the_gpu_of_the_backward_pass(gpu, no_engine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", [900, 100].__getitem__)  # a teacher's weights
    gpu.busy = "side"
    with recording() as session:
        for _ in DataLoader(Slow(100, 0.015)):
            gpu.stream = "side"
            gpu.launch(0.02)
            backward_on("cuda:1")
            gpu.stream = "default"
        (loader,) = summarise(session).loaders
    assert (loader.wait_share, loader.step_ms) == approx((0, 20), abs=0.001)


def test_accelerates_copy_to_the_gpu_is_a_part_of_the_step(gpu, monkeypatch):
    def send_to_device(batch, device, non_blocking):
        gpu.launch(0.005)
        gpu.synchronize()
        return batch

    accelerate = ModuleType("data_loader")
    accelerate.send_to_device = send_to_device
    monkeypatch.setitem(sys.modules, "accelerate.data_loader", accelerate)
    with recording() as session:
        for _ in watch((accelerate.send_to_device(each, 1, non_blocking=False) for each in range(99)), lambda _: 1):
            gpu.launch(0.02)
        profile = summarise(session)
    assert (profile.loaders[0].wait_share, profile.loaders[0].step_ms) == approx((0, 25), abs=0.001)
    assert codes(profile) == ["blocking_copy"]


@pytest.mark.parametrize("device", ["mps", "xpu"])
def test_on_another_accelerator_the_times_are_said_to_be_the_hosts(clock, no_engine, device):
    with recording() as session:
        for _ in DataLoader(Slow(9, 0.01)):
            backward_on(device)
            time.sleep(0.01)
        verdict = answer.lines(summarise(session))[0]
    assert f"the host waits for data 50% of the time (the {device} device is not timed" in verdict


def ahead(loader, count):
    waiting = deque()
    for batch in loader:
        waiting.append(batch)
        if len(waiting) > count:
            yield waiting.popleft()


def in_bursts(loader, count):
    batches = iter(loader)
    while burst := list(islice(batches, count)):
        yield from burst


@pytest.mark.parametrize("batches", [30, 300])
@pytest.mark.parametrize(
    ("loop", "slow_steps"),
    [
        (lambda loader: ahead(loader, 1), {0: 30}),
        (lambda loader: ahead(loader, 3), {0: 0.07}),
        (lambda loader: in_bursts(loader, 2), {0: 30}),
        (iter, {0: 30, 1: 9, 2: 9}),
        (iter, {0: 30, 15: 5}),
    ],
    ids=["one ahead", "three ahead", "bursts", "recompiles", "the optimiser's first step"],
)
def test_the_warm_up_is_left_out(clock, batches, loop, slow_steps):
    with recording() as session:
        for number, batch in enumerate(loop(DataLoader(Slow(batches, 0.02)))):
            train([batch], slow_steps.get(number, 0.02))
            session.read_recordings()
        profile = summarise(session)
    (loader,) = profile.loaders
    assert (loader.step_ms, profile.wait_share, loader.pause_share) == approx((20, 0.5, 0))


def validate(seconds):
    with torch.no_grad():
        for _ in DataLoader(Slow(2)):
            time.sleep(seconds / 2)


def save(seconds):
    torch.save({}, "model.pt")
    time.sleep(seconds)


@pytest.mark.parametrize(
    ("other", "seconds", "is_apart"),
    [
        (validate, 0.05, True),
        (save, 0.05, True),
        (lambda s: time.sleep(s), 0.6, True),
        (lambda s: (train([0], s), Path("progress.json").write_text("{}")), 0.05, False),
    ],
    ids=["validation", "save", "unknown and long", "a heavier step"],
)
def test_validation_and_saving_within_an_epoch_are_not_the_step(clock, monkeypatch, tmp_path, other, seconds, is_apart):
    monkeypatch.chdir(tmp_path)
    with recording() as session:
        for number, batch in enumerate(DataLoader(Slow(101, 0.08))):
            train([batch], 0.01)
            if number % 10 == 9:
                other(seconds)
        profile = summarise(session)
        (stand_in,) = (each.recent for each in session.recordings.values() if each.totals.batches > 100)
    loader, round_s = profile.worst, 0.9 + seconds
    assert (loader.wait_share, loader.pause_share) == approx((0.8 / round_s, is_apart * seconds / round_s))
    assert loader.step_ms == approx(1000 * fmean(step.step_s for step in stand_in)) == approx(10 if is_apart else 15)
    assert ("other pauses take" in answer.lines(profile)[1]) == is_apart


class Blur:
    def __call__(self, sample):
        time.sleep(0.06)
        return sample


def crop(sample):
    time.sleep(0.01)
    return sample


@pytest.mark.parametrize("library", [transforms, v2])
@again_if_stalled
def test_each_transform_is_timed_by_name(library):
    def collate(samples):
        time.sleep(0.02)
        return torch.utils.data.default_collate(samples)

    inner = [Blur(), library.RandomHorizontalFlip(0)]
    compose = library.Compose([transforms.Lambda(crop), library.Compose(inner)])
    (loader,) = profile_of(DataLoader(Slow(16, 0.02, compose), 2, collate_fn=collate)).loaders
    shares = {"Blur": 0.6, "read and decode": 0.2, "crop": 0.1, "collate": 0.1, "RandomHorizontalFlip": 0, "Compose": 0}
    assert loader.stages == approx(shares, abs=0.08)
    assert (next(iter(loader.stages)), loader.load_ms >= 200) == ("Blur", True)
    assert compose.transforms[1].transforms is inner


class Compose:
    """It changes its own list as it runs."""

    def __init__(self):
        self.transforms = [lambda x: x + 1, lambda x: x * 2, lambda x: x * x]

    def __call__(self, sample):
        random.shuffle(self.transforms)
        for transform in self.transforms:
            sample = transform(sample)
        return sample


def test_a_compose_that_changes_its_list_gives_the_same_samples():
    def samples():
        random.seed(0)
        return [batch.tolist() for batch, _ in DataLoader(Slow(16, transform=Compose()), 4)]

    alone = samples()
    with recording():
        assert samples() == alone


@pytest.mark.parametrize("library", [cloudpickle, dill])
def test_a_subclass_that_is_pickled_by_value_takes_nothing_of_the_recorder_along(monkeypatch, library):
    with recording():
        space = vars(sys.modules["__main__"])
        monkeypatch.setitem(space, "DataLoader", DataLoader)
        monkeypatch.setitem(space, "Doubling", None)
        exec("class Doubling(DataLoader):\n def __iter__(self): return (2 * b for b in super().__iter__())", space)
        loader = space["Doubling"](range(3), None)
        assert list(loader) == [0, 2, 4]
        pickled = library.dumps(loader)
    assert b"loaderbench" not in pickled
    assert list(library.loads(pickled)) == [0, 2, 4]


def test_a_planted_transform_is_named_from_inside_the_workers():
    dataset = Slow(12, transform=transforms.Compose([crop, Blur(), Blur()]))
    assert ": Blur " in answer.lines(profile_of(DataLoader(dataset, num_workers=2)))[2]


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def of_nodes(dataset):
    samples = nodes.MapStyleWrapper(dataset, range(len(dataset)))
    return nodes.Loader(nodes.Mapper(nodes.Batcher(samples, 4), torch.utils.data.default_collate))


@pytest.mark.parametrize(
    "make",
    [
        lambda dataset: Subclass(dataset, 4),
        lambda dataset: type("Later", (Subclass,), {"__iter__": lambda self: Subclass.__iter__(self)})(dataset, 4),
        lambda dataset: StatefulDataLoader(dataset, 4),
        of_nodes,
        lambda dataset: watch(DataLoader(dataset, 4)),
        lambda dataset: watch(([dataset[index] for index in range(4)] for _ in range(10)), count=len),
    ],
)
def test_other_kinds_of_loader_are_seen_once_and_named_by_their_line(clock, make):
    with recording() as session:
        train(make(Slow(40, 0.01)), 0.06)
        (loader,) = summarise(session).loaders
    assert (loader.batches, loader.samples, loader.wait_share) == (10, 40, approx(0.4))
    assert loader.created_at.endswith(f"test_waits.py:{make.__code__.co_firstlineno + 2 * (make is of_nodes)}")


def test_an_iterator_is_watched_in_a_loop_that_calls_next(clock):
    with recording() as session:
        batches = watch((time.sleep(0.03) or [number] * 4 for number in range(100)), count=len)
        for number in range(20):
            assert next(batches) == [number] * 4
            time.sleep(0.07)
        (loader,) = summarise(session).loaders
    assert (loader.epochs, loader.samples, loader.wait_share) == (1, 80, approx(0.3))
    assert not hasattr(watch([]), "__next__")


def test_another_librarys_class_that_is_also_called_data_loader_is_timed(clock):
    theirs = type("DataLoader", (), {"__iter__": lambda _: iter([[1, 2]] * 5)})
    (loader,) = profile_of(watch(theirs(), count=len), 0.1).loaders
    assert (loader.samples, loader.settings) == (10, None)


def test_watch_changes_nothing_of_a_loader():
    numbers = watch(number for number in range(4))
    assert (next(iter(numbers)), next(numbers), list(numbers)) == (0, 1, [2, 3])
    inner = SimpleNamespace(epoch=0)
    watch(inner).epoch += 1
    assert (inner.epoch, len(watch("abc"))) == (1, 3)


def test_batches_that_cannot_be_counted_give_batches_a_second(clock):
    profile = profile_of(watch([(torch.ones(5, 2), torch.ones(7, 2))] * 10), 0.1)
    (loader,) = profile.loaders
    assert (loader.samples, loader.samples_per_s, loader.batches_per_s) == (None, None, approx(10))
    assert "10.0 batches/s (its samples cannot be counted)" in answer.lines(profile)[1]


def test_a_loader_that_is_made_anew_for_each_epoch_stays_one(clock):
    with recording() as session:
        for _ in range(20):
            train(DataLoader(Slow(5, 0.01)), 0.01)
        (loader,) = summarise(session).loaders
    assert (loader.epochs, loader.batches) == (20, 100)


def test_of_two_loaders_in_the_same_steps_the_slow_one_is_blamed(clock):
    with recording() as session:
        train(zip(DataLoader(Slow(51)), DataLoader(Slow(50, 0.03), batch_size=1), strict=False), 0.07)
        profile = summarise(session)
    assert (profile.bottleneck, profile.worst.batches, profile.worst.wait_share) == ("loader", 50, approx(0.3))


def test_a_slow_validation_counts_for_the_job_and_a_pass_before_training_does_not(clock):
    with recording() as session:
        training, validation = DataLoader(Slow(100)), DataLoader(Slow(50, 0.1))
        list(DataLoader(Slow(100, 1)))
        for _ in range(4):
            train(training, 0.05)
            with torch.no_grad():
                list(validation)
        profile = summarise(session)
    assert (profile.worst.batches, profile.worst.wait_share, profile.bottleneck) == (400, 0, "loader")
    assert profile.wait_share == approx(0.5, abs=0.005)
    assert "takes 50% of the whole run" in answer.lines(profile)[3]
    assert answer.lines(replace(profile, command="python train.py"))[3].count("--try") == 1


def test_ranks_that_are_late_in_different_steps_cost_more_than_any_one_waits(clock, monkeypatch):
    with open_session() as session:
        began = clock.now
        for rank in range(4):
            monkeypatch.setenv("RANK", str(rank))
            clock.now, recorder = began, Recorder(session.folder)
            recorder.start()
            for _, index in DataLoader(Slow(101, lambda index, rank=rank: 0.012 * (index % 4 == rank))):
                time.sleep(0.1 - 0.012 * (int(index) % 4 == rank))
            recorder.stop()
        profile = summarise(session)
    assert [loader.wait_share for loader in profile.training] == approx([0.03] * 4)
    assert (profile.bottleneck, profile.wait_share, profile.slowest_rank) == ("loader", approx(0.12, abs=0.002), None)
    assert "late_ranks" in codes(profile)


def test_a_long_run_takes_no_more_room_than_a_short_one(clock):
    def room_after(epochs):
        for _ in range(epochs):
            for _ in loader:
                clock.sleep(0.01)
            session.read_recordings()
        return tracemalloc.get_traced_memory()[0] + sum(file.stat().st_size for file in session.folder.iterdir())

    loader = watch(range(1000), count=lambda batch: 1)
    tracemalloc.start()
    try:
        with recording() as session:
            short, long = room_after(2), room_after(12)
            tracemalloc.stop()
            (found,) = summarise(session).loaders
    finally:
        tracemalloc.stop()
    assert long - short < 50_000  # a number for each step would take twice that
    assert sum(span.step_s for span in found.timeline) == approx(139.99)


@pytest.mark.parametrize("broken", ["Meter.open", "Meter.arrive", "Meter.exhaust", "BatchTimer.end"])
def test_a_fault_of_the_recorder_takes_nothing_from_the_loop(monkeypatch, broken):
    monkeypatch.setattr(f"loaderbench.profile.recorder.hooks.{broken}", lambda *_: 1 / 0)
    with recording() as session:
        assert [int(index) for _, index in DataLoader(Slow(5))] == [0, 1, 2, 3, 4]
        (problem,) = summarise(session).problems
    assert "ZeroDivisionError" in problem
