"""The training loop's own waits and slow lines, whatever stands between it and its batches."""

import queue
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from loaderbench import watch
from loaderbench.profile.analysis import answer
from loaderbench.profile.analysis.summary import summarise
from profiling import Slow, again_if_stalled, codes, marked, recording, script, train

weight = torch.ones(1, requires_grad=True)


def step(seconds=0.01):
    weight.sum().backward()
    time.sleep(seconds)


def profile_of_loop(loop):
    with recording() as session:
        loop()
        session.recorder.flush()
        profile = summarise(session)
    assert not profile.problems
    return profile


def in_background(loader):
    ready = queue.Queue(4)

    def fill():
        for batch in loader:
            ready.put(batch)
        ready.put(None)

    threading.Thread(target=fill, daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch


def augmenting(loader):
    for batch in loader:
        time.sleep(0.03)  # wrapper
        yield batch


class Endless(DataLoader):
    """It makes its iterator once, as Ultralytics' does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.iterator = super().__iter__()

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.iterator)


class Threaded(DataLoader):
    """A thread reads its base class's iterator, as in MONAI's."""

    def __iter__(self):
        yield from in_background(super().__iter__())


def generated():
    for index in range(40):
        time.sleep(0.03)  # generator
        yield index


@pytest.mark.parametrize(
    ("make", "function", "is_sampled"),
    [
        (lambda: in_background(DataLoader(Slow(40, 0.04))), "Slow.__getitem__", True),
        (lambda: augmenting(DataLoader(range(40))), "augmenting", False),
        (lambda: augmenting(DataLoader(Slow(40, 0.02), num_workers=1)), "augmenting", False),
        (lambda: Endless(Slow(40, 0.04), num_workers=1), "Slow.__getitem__", False),
        (lambda: Threaded(Slow(40, 0.04)), "Slow.__getitem__", False),
        (generated, "generated", True),
    ],
    ids=[
        "a thread",
        "a wrapper",
        "a wrapper and a worker that keeps up",
        "its own __iter__",
        "its own thread",
        "a generator",
    ],
)
@again_if_stalled
def test_the_wait_is_the_loops(make, function, is_sampled, every_step_counts):
    """A busy machine moves the true share, so the loop keeps a stopwatch."""
    steps = []

    def loop():
        for _ in make():  # header
            began = time.monotonic()
            step()
            steps.append((began, time.monotonic()))

    profile = profile_of_loop(loop)
    share = 1 - sum(ended - began for began, ended in steps[3:]) / (steps[-1][1] - steps[2][1])
    (loader,) = profile.loaders
    assert (loader.wait_share, profile.wait_share) == approx((share, share), abs=0.1)
    assert (loader.lines[0].function, loader.is_sampled, loader.batches) == (function, is_sampled, 40)
    assert (loader.wait_p99_ms is None) == (function != "Slow.__getitem__" or is_sampled)
    if make is generated:
        assert (loader.kind, loader.samples, loader.name.rpartition(":")[2]) == ("loop", None, str(marked("header")))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(4), num_workers=1),
        lambda: DataLoader(range(4), num_workers=1, persistent_workers=True),
        lambda: Endless(range(4), num_workers=1),
        lambda: Threaded(range(4)),
    ],
    ids=["plain", "persistent", "its own __iter__", "its own thread"],
)
@pytest.mark.parametrize("epochs", [0, 1])
def test_a_loader_that_the_script_drops_is_freed_at_once(make, epochs):
    """Or its workers would stay, and collecting it later would stop some thread for 5 s."""
    with recording() as session:
        loader = make()
        train(loader, epochs=epochs)
        session.recorder.flush()  # a sample that is under way holds the frames for a moment
        alive = weakref.ref(loader)
        del loader
        assert alive() is None


@pytest.mark.parametrize("keeps_loader", [True, False])
def test_an_iterator_that_a_loader_made_for_itself_is_timed(keeps_loader):
    def loop():
        loader = Endless(Slow(8, 0.01), num_workers=1)
        batches, loader = loader.iterator, loader if keeps_loader else None
        for _ in batches:
            step()

    (loader,) = profile_of_loop(loop).loaders
    assert (loader.batches, bool(loader.settings)) == (8, keeps_loader)


def test_a_loop_that_takes_its_batches_with_next():
    def loop():
        batches = generated()
        for _ in range(30):
            next(batches)
            step()

    profile = profile_of_loop(loop)
    assert (profile.bottleneck, profile.worst.lines[0].line, profile.step_lines) == ("loader", marked("generator"), [])


@again_if_stalled
def test_a_thread_that_keeps_up_is_not_the_bottleneck():
    def loop():
        for _ in in_background(DataLoader(Slow(40, 0.01))):
            step(0.04)

    profile = profile_of_loop(loop)
    assert (profile.bottleneck, codes(profile), answer.lines(profile)[3]) == ("model", [], "Nothing to change.")


def tokenize(texts):
    time.sleep(0.04)  # tokenize
    return texts


@again_if_stalled
def test_slow_work_in_the_loop_gets_its_line():
    def loop():
        for texts in DataLoader(["a"] * 30):
            tokenize(texts)
            step()

    profile = profile_of_loop(loop)
    first = profile.step_lines[0]
    assert (first.line, first.function, first.kind) == (marked("tokenize"), "tokenize", "waiting")
    assert (first.share, codes(profile)) == (approx(0.78, abs=0.12), ["slow_step"])
    assert "% of the loop, waiting (time.sleep)" in answer.lines(profile)[1]


def test_a_transform_in_the_loop_is_not_the_model():
    def loop():
        blur, images = v2.GaussianBlur(15), torch.rand(3, 200, 200)
        for _ in DataLoader(range(25)):
            for _ in range(4):
                blur(images)  # blur
            step(0.002)

    assert profile_of_loop(loop).step_lines[0].line == marked("blur")


class Sleepy(torch.nn.Module):
    def forward(self, inputs):
        time.sleep(0.02)
        return inputs * weight


def with_a_module(batch):
    Sleepy()(batch).sum().backward()


def with_a_functional_model(batch, matrix=torch.rand(500, 500)):  # noqa: B008
    def predict():
        return torch.tanh(matrix @ matrix) @ matrix * weight

    predict().sum().backward()


def with_a_stand_in(batch):
    def fake_forward():
        time.sleep(0.02)

    fake_forward()
    step(0)


def with_validation(batch):
    step()
    if batch % 10 == 9:
        with torch.no_grad():
            for _ in DataLoader(range(2)):
                tokenize(tokenize(""))


def with_one_long_step(batch):
    step()
    for _ in range(15 * int(batch == 20)):
        tokenize("")


@pytest.mark.parametrize(
    "each", [with_a_module, with_a_functional_model, with_a_stand_in, with_validation, with_one_long_step]
)
@again_if_stalled
def test_a_healthy_loop_gets_no_line(each):
    def loop():
        for batch in DataLoader(range(40)):
            each(batch)

    profile = profile_of_loop(loop)
    assert ([line for line in profile.step_lines if line.share > 0.15], "slow_step" in codes(profile)) == ([], False)


@pytest.mark.parametrize(
    ("device_s", "sync", "is_blamed"), [(0.005, True, True), (0.1, True, False), (0.1, False, False)]
)
@again_if_stalled
def test_on_a_gpu_only_work_that_leaves_it_idle_is_blamed(monkeypatch, device_s, sync, is_blamed):
    """The simulated GPU runs by the real clock."""
    device = SimpleNamespace(busy_until=0.0)

    class Event:
        def __init__(self, enable_timing):
            assert threading.current_thread() is threading.main_thread()

        def record(self, _):
            self.at = max(device.busy_until, time.monotonic())

        def query(self):
            return self.at <= time.monotonic()

        def elapsed_time(self, later):
            return 1000 * (later.at - self.at)

    def engine(_):
        device.busy_until = max(device.busy_until, time.monotonic()) + device_s

    def loop():
        loss = SimpleNamespace(device=torch.device("cuda"), item=time.sleep)
        for texts in DataLoader(["a"] * 16):
            torch.autograd._engine_run_backward([loss])
            tokenize(texts)
            loss.item(max(0, device.busy_until - time.monotonic()) * sync)

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", engine)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: "default")
    assert [each.line for each in profile_of_loop(loop).step_lines[:1]] == [marked("tokenize")] * is_blamed


NO_LOADER = """
import time, numpy
def get_batch():
    time.sleep(0.03)
for _ in range(60):
    get_batch()
    step()
"""
TORCH_STEP = "import torch\ndef step(): torch.ones(1, requires_grad=True).sum().backward(), time.sleep(0.01)"


@pytest.mark.parametrize("start", [TORCH_STEP, "\ndef step(): time.sleep(0.01)"], ids=["torch", "no backward pass"])
@again_if_stalled
def test_without_a_loader_the_loops_functions_are_named(profiled, start):
    done = profiled("", *script(NO_LOADER, start=start))
    first = done.loop_functions[0]
    assert (first["function"], first["share"], done.loaders) == ("get_batch", approx(0.72, abs=0.2), [])
    assert done.answer[0].startswith("No loader was seen. The loop spends ")
    assert "add --loader train.py:get_batch " in done.err


@pytest.mark.slow
def test_a_million_batches_leave_memory_flat():
    def blocks_after(batches):
        for number in watch(range(batches), count=lambda _: 1):
            if number % 100 == 0:
                step(0)
            if number % 5000 == 0:
                session.update()
        return sys.getallocatedblocks(), sum(file.stat().st_size for file in session.folder.iterdir())

    with recording() as session:
        (blocks, size), (later_blocks, later_size) = [blocks_after(count) for count in (100_000, 900_000)]
        assert session.batches > 990_000
    assert (later_blocks - blocks < 10_000, later_size - size < 50_000) == (True, True)
