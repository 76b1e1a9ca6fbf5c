"""More workers are advised, and count in a race, only where they deliver the script's own samples."""

import itertools
import os
import random
import time
from dataclasses import asdict

import numpy as np
import pytest
import torch
import webdataset
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from loaderbench.profile.analysis import answer
from loaderbench.profile.recorder.channel import StepModel
from loaderbench.profile.recorder.equivalence import SharedHandles
from loaderbench.profile.recorder.inspection import may_shard
from loaderbench.profile.recorder.replay import Replayer
from loaderbench.profile.session.race import LoaderSettings
from profiling import Slow, codes, profile_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def error_with(workers, loader):
    replayer, present = Replayer(loader, None, None, SharedHandles()), LoaderSettings(0, None, False, False)
    assert not replayer.run(
        present.with_workers(loader.num_workers, False).arguments, 0.01, asdict(StepModel(0.001, 0))
    ).error
    run = replayer.run(present.with_workers(workers, False).arguments, 0.01)
    assert run.different_samples == bool(run.error), run.error
    return run.error or ""


class Stream(IterableDataset):
    """Its samples are augmented, and have no label."""

    def __init__(self, ids, seconds=0):
        self.ids, self.seconds = ids, seconds

    def __iter__(self):
        for id in self.ids():
            time.sleep(self.seconds)
            yield torch.full((2,), id + random.random(), dtype=torch.float64)


def own_part(ids):
    worker = get_worker_info()
    return itertools.islice(ids, worker.id, None, worker.num_workers) if worker else ids


def asks_and_reads_all():
    worker = get_worker_info()
    return itertools.count(0 * worker.num_workers if worker else 0)


def seed_worker(worker):
    random.seed(torch.initial_seed())


@pytest.mark.parametrize(
    ("ids", "present", "workers", "error"),
    [
        (itertools.count, 1, 2, "deliver the same data"),
        (asks_and_reads_all, 0, 2, "deliver the same data"),
        (lambda: itertools.count(os.getpid() * 10**4), 0, 2, "each worker would read all"),
        (lambda: random.sample(range(100), 100), 0, 2, "has more samples"),
        (lambda: range(getattr(get_worker_info(), "id", 0), 100, 4), 4, 2, "has fewer samples"),
        (lambda: own_part(itertools.count()), 4, 2, "too long to show"),
        (lambda: own_part(itertools.count()), 0, 3, ""),
        (lambda: own_part(range(101)), 0, 3, ""),
        (lambda: own_part(range(101)), 3, 0, ""),
        (itertools.count, 0, 1, ""),
    ],
)
def test_streams(monkeypatch, ids, present, workers, error):
    monkeypatch.setattr("loaderbench.profile.recorder.equivalence._MOST_SAMPLES", 200)
    monkeypatch.setattr("loaderbench.profile.recorder.equivalence._STREAM_S", 60)
    found = error_with(workers, DataLoader(Stream(ids), 4, num_workers=present, worker_init_fn=seed_worker))
    assert (error in found, bool(found)) == (True, bool(error)), found


class Indexed:
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.load(index)


@pytest.mark.parametrize(
    ("load", "error"),
    [
        (lambda index: (torch.rand(3) + np.random.rand() + random.random(), index), ""),
        (lambda index, own=np.random.default_rng(): (own.random(3), index, time.time(), float("nan")), ""),  # noqa: B008
        (lambda index: torch.randint(99, (4,)), ""),
        (lambda index, cursor=itertools.count(): next(cursor), "repeat one another"),  # noqa: B008
        (lambda index: index + getattr(get_worker_info(), "id", 0), "other samples"),
    ],
    ids=["augmented", "own generator", "drawn", "cursor", "by worker"],
)
def test_indexed_datasets(load, error):
    found = error_with(2, DataLoader(Indexed(load), 4, shuffle=True))
    assert (error in found, bool(found)) == (True, bool(error)), found


@pytest.fixture
def records(tmp_path):
    np.repeat(np.arange(200, dtype="int32"), 4096).tofile(tmp_path / "records")
    with (tmp_path / "records").open("rb") as file:
        yield file


def seeking(file):
    return Indexed(lambda index: (file.seek(index * 16384), time.sleep(0.001), file.read(4)[0])[2])


def positioned(file):
    return Indexed(lambda index: (time.sleep(0.001), os.pread(file.fileno(), 4, index * 16384)[0])[1])


@pytest.mark.parametrize(("make", "is_shared"), [(seeking, True), (positioned, False)])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_whose_position_workers_share_is_named_and_no_worker_advised(records, make, is_shared, workers):
    profile = profile_of(DataLoader(make(records), 20, shuffle=True, num_workers=workers), 0.001)
    assert ("shared_file" in codes(profile), "too_few_workers" in codes(profile) and is_shared) == (is_shared, False)
    assert ("records through one open file" in answer.lines(profile)[3]) == is_shared


def test_such_a_file_loses_the_race_unless_each_worker_opens_it(records):
    def reopen(_):
        get_worker_info().dataset.load = seeking(open(records.name, "rb")).load  # noqa: PTH123, SIM115

    assert f"share a position in {records.name}" in error_with(2, DataLoader(seeking(records), 4, shuffle=True))
    assert not error_with(2, DataLoader(seeking(records), 4, shuffle=True, worker_init_fn=reopen))


@pytest.mark.parametrize(
    ("ids", "code", "said"),
    [
        (lambda: range(40), "unsharded_stream", "Shard the data in `__iter__`"),
        (lambda: own_part(range(40)), "too_few_workers", "if each worker reads its own part"),
    ],
)
def test_advice_on_a_stream_without_a_race(clock, ids, code, said):
    profile = profile_of(DataLoader(Stream(ids, 0.01), 4, worker_init_fn=seed_worker), 0.01)
    assert (codes(profile), said in answer.lines(profile)[3]) == ([code], True)


@pytest.mark.parametrize("splits", [True, False])
def test_a_librarys_split_is_found(splits):
    stages = [webdataset.SimpleShardList(["a.tar"]), *[webdataset.split_by_worker] * splits]
    assert may_shard(DataLoader(webdataset.DataPipeline(*stages))) == splits


class Noisy(Slow):
    def __init__(self):
        super().__init__(20, 0.01)
        self.for_the_split, self.rng = np.random.default_rng(0), np.random.default_rng(0)

    def __getitem__(self, index):
        return super().__getitem__(index)[0] + self.rng.random()


def test_a_generator_that_every_worker_would_copy(clock):
    (found,) = (each for each in profile_of(DataLoader(Noisy()), 0.01).findings if each.code == "shared_generator")
    assert "Noisy.rng" in found.figure


class Keeping(Slow):
    def __init__(self, store, kept):
        super().__init__(40, 0.01)
        self.store, self.kept = store, kept

    def __getitem__(self, index):
        self.store[index] = self.kept(sample := super().__getitem__(index))
        return sample


@pytest.mark.parametrize(
    ("store", "kept", "code"),
    [({}, tuple, "memory_cache"), ([None] * 40, tuple, "memory_cache"), ({}, len, "too_few_workers")],
    ids=["dict", "list", "only a count"],
)
def test_no_worker_is_advised_for_a_dataset_that_keeps_its_samples(clock, store, kept, code):
    assert codes(profile_of(DataLoader(Keeping(store, kept), 4, shuffle=True), 0.01)) == [code]
