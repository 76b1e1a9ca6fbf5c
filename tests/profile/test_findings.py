"""Each fault is planted and found, and its cure leaves no finding."""

import random
import resource
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from loaderbench.profile.analysis import answer
from loaderbench.profile.analysis.findings import findings
from loaderbench.profile.analysis.job import LoaderOnRank
from loaderbench.profile.analysis.summary import summarise
from loaderbench.profile.fields import JobResources
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.equivalence import RepeatCheck
from profiling import Slow, codes, profile_of, recording, train

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Stream(IterableDataset):
    def __init__(self, order=list):
        self.order = order

    def __len__(self):
        return 48

    def __iter__(self):
        return ((torch.rand(3), label) for label in self.order(range(48)))


class Split(Stream):
    def __iter__(self):
        worker = get_worker_info()
        # Sorted labels, so that these are the same in both workers.
        return ((torch.full((3,), float(id)), id // 8) for id in range(worker.id, 48, worker.num_workers))


@pytest.mark.parametrize(
    ("dataset", "repeats"), [(Stream(), True), (Stream(lambda ids: random.sample(ids, 48)), True), (Split(), False)]
)
def test_a_dataset_that_every_worker_repeats(dataset, repeats):
    assert ("repeated_data" in codes(profile_of(DataLoader(dataset, 4, num_workers=2)))) == repeats


@pytest.mark.parametrize("cure", [None, "set_epoch", "seed"])
def test_set_epoch_never_called(clock, cure):
    sampler = DistributedSampler(range(8), 2, 0)
    with recording() as session:
        loader = DataLoader(Slow(8), sampler=sampler)
        for epoch in range(3):
            sampler.set_epoch(epoch * (cure == "set_epoch"))
            sampler.seed = epoch * (cure == "seed")
            train(loader, 0.1)
            with torch.no_grad():  # an evaluation on the same loader is no epoch
                list(loader)
        assert ("set_epoch" in codes(summarise(session))) == (cure is None)


def start_slowly(_):
    time.sleep(0.3)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_that_start_anew(persistent):
    slowly = {"worker_init_fn": start_slowly, "persistent_workers": persistent}
    profile = profile_of(DataLoader(Slow(4), num_workers=1, **slowly), epochs=2)
    assert ("workers_restarted" in codes(profile)) != persistent
    assert persistent or profile.loaders[0].epoch_start_s >= 0.3


@pytest.mark.parametrize(
    ("batches", "start_s", "bottleneck", "verdict"),
    [
        (5, 0, None, "Too few steps to tell whether the script waits for data: its 5 batches were prefetched."),
        (20, 0, "model", "Your loader is not the bottleneck: at most 1% to gain by ending its waits."),
        (20, 1, "model", "Your loader is not the bottleneck within an epoch, but the first was slow to start."),
    ],
)
def test_a_first_epoch_without_waits_promises_no_more_than_it_shows(clock, batches, start_s, bottleneck, verdict):
    with recording() as session:
        train(DataLoader(Slow(batches, lambda index: start_s * (index == 0))), 0.1)
        (file,) = session.folder.glob("*.loader")  # real workers would not keep to the clock
        facts = channel.read(file)
        channel.write(file, facts | {"settings": facts["settings"] | {"num_workers": 1, "prefetch_factor": 4}})
        profile = summarise(session)
    assert (profile.bottleneck, answer.lines(profile)[0]) == (bottleneck, verdict)
    figures = [finding.figure for finding in profile.findings if finding.code == "slow_start"]
    assert figures == ["The first epoch took 1.00 s to begin: 33% of its time."] * start_s


def test_waiting_at_the_start_of_short_epochs():
    loader = DataLoader(Slow(3, 0.1), num_workers=3, persistent_workers=True)
    profile = profile_of(loader, 0.01, epochs=4)
    assert "Workers do not prefetch across epochs" in answer.lines(profile)[3]
    assert "too_few_workers" not in codes(profile)


def test_persistent_workers_are_not_advised_for_a_dataset_that_is_told_its_epoch():
    class Curriculum(Slow):
        def set_epoch(self, epoch):
            self.epoch = epoch

    remedies = [
        next(each.remedy for each in profile_of(loader, epochs=2).findings if each.code == "workers_restarted")
        for loader in (DataLoader(kind(4), num_workers=1, worker_init_fn=start_slowly) for kind in (Slow, Curriculum))
    ]
    assert "changes the random stream" in remedies[0]
    assert "would miss the dataset's `set_epoch`" in remedies[1]


def test_repeats_are_seen_in_batches_on_a_gpu():
    class OnGpu(torch.Tensor):
        is_cuda = True

    check = RepeatCheck(2, unsharded=False)
    assert [check.add(torch.tensor([id // 2]).as_subclass(OnGpu)) for id in range(6)] == [None] * 5 + [True]


@pytest.mark.parametrize(
    ("others", "cpu_s", "queued_s", "bottleneck", "found", "said"),
    [
        (0.8, 0.015, 0.085, None, ["busy_host"], "Other programs took 80% of the cores"),
        (0.5, 0.05, 0.05, "loader", ["busy_host"], "Other programs took 50% of the cores"),
        (0.0, 0.015, 0.0, "loader", ["too_few_workers"], "Try num_workers=10"),
    ],
    ids=["healthy", "slow anyway", "storage"],
)
def test_waiting_for_a_core_is_not_waiting_for_storage(clock, others, cpu_s, queued_s, bottleneck, found, said):
    with recording() as session:
        train(DataLoader(Slow(300, 0.04)), 0.0101)
        (file,), (times,) = session.folder.glob("*.loader"), session.folder.glob("*.times")
        facts = channel.read(file)
        channel.write(file, facts | {"settings": facts["settings"] | {"num_workers": 2, "prefetch_factor": 2}})
        channel.write(times, channel.LoadTimes(0, 1, 0.1, cpu_s, queued_s))
        session.monitor.resources = JobResources(2, 1000, 0.4, others_share=others, idle_share=0.8 * (not others))
        profile = summarise(session)
    assert (profile.bottleneck, codes(profile), said in answer.lines(profile)[3]) == (bottleneck, found, True)


class Paths:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return sum(map(len, self.paths[: 50_000 * index : 20]))


@pytest.fixture
def eager_monitor(monkeypatch, no_collection):
    """Each update of the session reads the workers' memory."""
    monkeypatch.setattr("loaderbench.profile.session.collector._SOONEST_S", 0)
    monkeypatch.setattr("loaderbench.profile.session.collector._SHARE_AT_FIRST", 1e9)
    monkeypatch.setattr("loaderbench.profile.session.collector._SHARE_LATER", 1e9)


@pytest.mark.parametrize("container", [list, np.array])
def test_memory_that_grows_as_workers_touch_a_list(eager_monitor, container):
    dataset = Paths(container([f"train/n01440764/n01440764_{id:09}.JPEG" for id in range(500_000)]))
    with recording() as session:
        for _ in DataLoader(dataset, num_workers=1, prefetch_factor=1):
            session.update()
        profile = summarise(session)
    figures = [finding.figure for finding in profile.findings if finding.code == "memory_growth"]
    assert ["Paths.paths holds 500,000" in figure for figure in figures] == [True] * (container is list)
    assert len(profile.loaders[0].workers[0].memory_mb) >= 10


def test_reading_a_mapped_file_is_not_memory_growth(eager_monitor, tmp_path):
    np.ones((12, 2**24), np.uint8).tofile(tmp_path / "tokens")
    rows = np.memmap(tmp_path / "tokens", mode="r", shape=(12, 2**24))
    with recording() as session:
        for _ in DataLoader(range(12), None, collate_fn=lambda row: rows[row, ::4096].max(), num_workers=1):
            session.update()
        (worker,) = summarise(session).loaders[0].workers
    (tmp_path / "tokens").unlink()
    assert len(worker.memory_mb) >= 10
    assert worker.growth_mb < 60  # the file would add 150; each page that this process writes becomes the worker's own


def test_open_files_and_shared_memory_near_their_limits(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: (64e6, 60e6, 4e6))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with recording() as session:
        kept = list(DataLoader(Slow(60), num_workers=1))  # each tensor holds a file open
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 15, limits[1]))
        try:
            session.update()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        profile = summarise(session)
    assert codes(profile)[:2] == ["shared_memory", "open_files"]
    assert profile.resources.open_files > 2 * len(kept)
    assert profile.findings[0].figure == "/dev/shm held 60 of its 64 MB."


def findings_on_eight_cores(figures, workers=2, threads=1, busy=2, batches=30):
    with recording() as session:
        train(DataLoader(Slow(batches, 1e-9)), 0.01)
        profile = replace(summarise(session), resources=JobResources(8, 1000, cores_busy=busy))
        (recorded,) = session.recordings.values()
        settings = recorded.facts.settings | {"num_workers": workers}
        facts = replace(recorded.facts, settings=settings, torch_threads=threads)
    loader = replace(profile.loaders[0], settings=settings, **{"load_cpu_share": 1} | figures)
    return findings(profile, [[LoaderOnRank(loader, facts, recorded)]])


@pytest.mark.parametrize(
    ("workers", "threads", "busy", "figures", "code", "remedy"),
    [
        (0, 1, 1, {"wait_share": 0.75, "load_ms": 28}, "too_few_workers", "num_workers=3"),
        (2, 1, 2, {"wait_share": 0.9, "load_ms": 200}, "too_few_workers", "num_workers=8"),
        (2, 1, 1, {"wait_share": 0.9, "load_ms": 195, "load_cpu_share": 0.1}, "too_few_workers", "num_workers=20"),
        (8, 1, 8, {"wait_share": 0.6, "load_ms": 200}, "too_few_cores", "make read and decode cheaper"),
        (32, 1, 8, {"wait_share": 0.6, "load_ms": 800}, "too_many_workers", "num_workers=8"),
        (8, 1, 2, {"load_ms": 5}, "too_many_workers", "num_workers=2"),
        (2, 1, 2, {"wait_share": 0.2, "load_ms": 15, "wait_p99_ms": 90}, "uneven_batches", "prefetch_factor=8"),
        (6, 8, 8, {"load_ms": 50}, "too_many_threads", "OMP_NUM_THREADS=2"),
        (2, 1, 3, {"load_ms": 15}, None, None),
    ],
)
def test_workers_and_threads_against_eight_cores(clock, workers, threads, busy, figures, code, remedy):
    found = findings_on_eight_cores(figures, workers, threads, busy)
    assert [(each.code, remedy in each.remedy) for each in found] == [(code, True)] * bool(code)


@pytest.mark.parametrize(
    ("batches", "load_ms", "remedies"),
    [(2, 200, []), (5, 200, ["Try num_workers=5."]), (4, 15, []), (5, 15, ["Try prefetch_factor=8."])],
)
def test_no_advice_makes_room_for_more_batches_than_an_epoch_has(clock, batches, load_ms, remedies):
    figures = {"wait_share": 0.5, "load_ms": load_ms, "wait_p99_ms": 90}
    assert [each.remedy for each in findings_on_eight_cores(figures, batches=batches)] == remedies
