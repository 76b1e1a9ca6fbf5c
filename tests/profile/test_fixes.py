"""Fixes give the script's own batches under its own seeds, and leave its augmentation random."""

import itertools
import os
import pickle
import random
import sys
from argparse import Namespace
from copy import deepcopy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import ImageFile, JpegImagePlugin
from pytest import approx  # noqa: PT013
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms

from loaderbench.profile.fixes import store as stores
from loaderbench.profile.fixes.audit import Audit, KeptPart
from loaderbench.profile.fixes.mender import Mender
from loaderbench.profile.fixes.offer import Offer
from loaderbench.profile.fixes.plan import Fixes, Plan
from loaderbench.profile.fixes.snapshot import Snapshot, differences, signature
from loaderbench.profile.fixes.store import Store, frozen
from pipelines import COUNT, FIXABLE, Made, assert_same, epochs, frame, offer_for, photos, plan_of, resized_first
from pipelines import write_files as write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("pipelines"))


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr("loaderbench.profile.fixes.audit._MOST", COUNT)


@pytest.mark.parametrize("name", FIXABLE)
def test_the_batches_are_the_same_and_augmentation_stays_random(folder, name):
    make, keep = FIXABLE[name]
    offer = offer_for(DataLoader(make(folder), 4))
    assert (list(offer.keeps), offer.is_random) == ([keep], name != "frame")
    assert ("uint8" in offer.cheaper) == (keep == "transforms")
    for workers in (0, 2):
        plan = plan_of(offer, keep, uint8="uint8" in offer.cheaper, allocator=True, one_thread=True)
        batches, mender, _ = epochs(make(folder), plan, num_workers=workers)
        assert_same(batches, epochs(make(folder), num_workers=workers))
        assert (frozen(batches[1]) != frozen(batches[2])) == offer.is_random
        assert (mender.store.size, mender.store.is_dropped) == (approx(offer.keeps[keep], rel=0.01), False)


@pytest.mark.parametrize(
    ("load", "is_random"),
    [
        (lambda self, index: index + self.dice.random(), True),
        (lambda _, index: index + (np.random.rand() < 1e-9), True),
        (lambda self, index: self.dice.seed(index) or self.dice.random(), False),
    ],
    ids=["its own generator", "rare", "seeded by the index"],
)
def test_a_dataset_is_random_if_other_workers_would_draw_other_numbers(load, is_random):
    assert offer_for(DataLoader(Made(load, dice=random.Random(0)), 4)).is_random == is_random


@pytest.mark.parametrize("name", ["resize first", "pillow"])
def test_what_is_kept_is_not_decoded_again(folder, name, monkeypatch):
    decoded, load_end = [], ImageFile.ImageFile.load_end
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load_end", lambda it: decoded.append(load_end(it)))
    monkeypatch.setattr(stores, "_SOONEST_CHECK_NS", 10**12)
    make, keep = FIXABLE[name]
    epochs(make(folder), Plan("", {}, {}, Fixes(keep, kept_steps=1)), count=4)
    assert len(decoded) == COUNT - 2 + 1  # two are PNGs, and the first that is used again is checked


def test_the_cut_comes_before_the_first_random_transform_and_before_the_floats(folder):
    fixed = [transforms.Resize(32), transforms.CenterCrop(24)]
    noise = transforms.Lambda(lambda picture: picture.rotate(np.random.rand()))
    offers = [offer_for(DataLoader(photos(folder, *steps), 4)) for steps in ([*fixed, noise, fixed[1]], fixed)]
    assert [(each.last_kept, list(each.keeps)) for each in offers] == [
        ("CenterCrop", ["transforms"]),
        ("CenterCrop", ["samples", "transforms"]),
    ]


def test_a_faster_decoder_gives_the_same_pixels_and_a_reduced_size_says_how_they_differ(folder):
    offer = offer_for(DataLoader(resized_first(folder), 4))
    assert ("fast_decoder" in offer.cheaper, offer.reduced_size) == (True, 32)
    assert_same(
        epochs(resized_first(folder), plan_of(offer, None, fast_decoder=True))[0], epochs(resized_first(folder))
    )
    centred = photos(folder, transforms.Resize((32, 32)))
    (own,), (reduced,) = epochs(centred, count=1), epochs(centred, plan_of(offer, None, reduced_size=32), count=1)[0]
    difference = np.mean([(a[0] - b[0]).abs().mean() for a, b in zip(own, reduced, strict=True)]) * 0.225 * 255
    assert 0 < offer.pixel_difference == approx(difference, rel=0.5)


def test_a_picture_is_not_reduced_if_the_sample_also_holds_its_size(folder):
    def load(self, index):
        picture = self.inner.loader(self.inner.samples[index][0])
        return self.inner.transform(picture), picture.size

    offer = offer_for(DataLoader(Made(load, inner=resized_first(folder)), 4))
    assert (list(offer.keeps), offer.reduced_size) == (["transforms"], 0)


class Padding(Made):
    def __getitems__(self, indices):
        return [torch.ones(max(indices) + 1) for _ in indices]


def test_a_sample_that_depends_on_its_batch_is_not_kept():
    offer = offer_for(DataLoader(Padding(None), 4))
    assert (offer.keeps, offer.declined) == (
        {},
        ["The dataset's samples are not kept, since a fresh sample differs from the kept."],
    )


def test_a_stream_is_not_kept():
    offer = offer_for(DataLoader(type("Stream", (IterableDataset,), {"__iter__": lambda _: iter(range(9999))})(), 4))
    assert (offer.keeps, offer.declined[0][:16]) == ({}, "Nothing is kept,")


def test_a_slice_is_kept_without_the_rest_of_its_tensor():
    whole = torch.arange(100_000.0)
    sample = {"slice": whole[5:9], "half": whole[:2].bfloat16(), "text": "a"}
    assert len(frozen(sample)) < 1000
    assert_same({**pickle.loads(frozen(sample)), "text": 0}, {**sample, "text": 0})


def test_an_error_of_the_dataset_is_still_its_own():
    dataset = Made(lambda _, index: 1 / (index - 5))
    with pytest.raises(ZeroDivisionError):
        epochs(dataset, Plan("", {}, {}, Fixes("samples")))


def test_the_script_keeps_its_own_objects():
    def start(_):
        torch.utils.data.get_worker_info().dataset.offset = 100

    dataset = Made(lambda self, index: index + self.offset, offset=0)
    seen = []
    plan = Plan("", {}, {"num_workers": 1}, Fixes("samples"))
    batches, *_ = epochs(dataset, plan, lambda loader, _: seen.append(loader), worker_init_fn=start)
    assert batches[2][0].tolist() == [100, 101, 102, 103]
    assert (seen[0].dataset is dataset, seen[0].collate_fn) == (True, torch.utils.data.default_collate)
    seen[0].worker_init_fn = None
    assert deepcopy(seen[0])._dataset_kind.mender.store.is_full


def test_the_store_keeps_to_its_limit_and_gives_memory_back_when_the_job_needs_it(monkeypatch):
    said = []
    store = Store.create(100, 100_000, said.append)
    for number in range(100):
        store.put(str(number), bytes([number]) * 10_000)
    assert [store.get(str(number)) for number in range(9)] == [bytes([n]) * 10_000 for n in range(8)] + [None]
    assert (store.is_full, os.fstat(store._descriptor).st_size <= 100_000) == (True, True)
    monkeypatch.setattr(stores, "job_memory", lambda: (100, 4))
    store.check(lambda: True, "")
    assert (store.get("0"), os.fstat(store._descriptor).st_size) == (None, 64)
    assert "running out of memory" in said[0]


def test_the_room_is_half_of_what_the_jobs_cgroup_leaves(monkeypatch):
    monkeypatch.setattr(stores, "memory_limits", lambda: [(10**8, 2 * 10**7)])
    assert [stores.room_to_keep(asked) for asked in (None, 5, 500)] == [4 * 10**7, 5 * 10**6, 8 * 10**7]


def test_data_of_ten_times_the_memory_is_kept_in_part_and_raced_as_that():
    dataset = Made(lambda _, index: torch.full((2500,), float(index)), 1000)
    offer = offer_for(DataLoader(dataset, 4), memory_mb=1)
    assert offer.share_that_fits("samples") == approx(0.1, rel=0.05)
    batches, mender, said = epochs(dataset, plan_of(offer, "samples", memory_mb=1))
    assert_same(batches, epochs(dataset))
    assert (0.7e6 < mender.store.size <= 1e6, said) == (True, [])
    mixed = KeptPart(None, [[0, 1]]).mixed_into(iter([list(range(n, n + 10)) for n in range(0, 999, 10)]), 0.1)
    assert sum(index < 2 for _ in range(20) for index in next(mixed)) == approx(20, abs=1)


def test_samples_that_share_files_are_not_each_counted_with_one(folder):
    dataset = Made(lambda _, index: np.load(folder / f"{index % COUNT}.npz")["volume"][np.random.randint(9)], 600)
    assert offer_for(DataLoader(dataset, 4, shuffle=True)).keeps["files"] < 30 * (2 * 16 * 16 + 200)


def test_ranks_with_other_data_each_need_their_own_memory():
    def of(*digests):
        return Offer.of_ranks(
            [Offer(dataset={"length": it}, digest=it, room=10, keeps={"samples": 10}) for it in digests]
        )

    assert [of(*digests).share_that_fits("samples") for digests in ("aa", "ab")] == [1, 0.5]
    assert of(*"ab").dataset == {"length": "a b"}


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_one_thread_reaches_opencv_and_blas():
    def load(_, index):
        began = len(os.listdir("/proc/self/task"))  # noqa: PTH208
        cv2.GaussianBlur(np.ones((600, 600), "float32"), (9, 9), 1)
        return cv2.getNumThreads(), len(os.listdir("/proc/self/task")) - began  # noqa: PTH208

    ((first, *_),), *_ = epochs(Made(load), Plan("", {}, {}, Fixes(one_thread=True)), count=1, num_workers=1)
    assert [each.tolist() for each in first] == [[1] * 4, [0] * 4]


def test_the_same_script_is_known_again_after_a_random_split():
    def signed(length, mean, out):
        dataset = Made(None, length, steps=transforms.Compose([transforms.Normalize([mean], [1])]), out=out, root="/")
        return signature(DataLoader(dataset), Snapshot(dataset))

    assert differences(signed(1020, 0.412345, "/dev"), signed(1000, 0.413579, "/proc")) == []
    assert differences(signed(1100, 0.5, "/dev"), signed(1000, 0.4, "/proc")) == ["length", "transforms"]


def _plain_words(self, index):
    try:
        sample = self.rows[index]
    except IndexError:
        return self[np.random.randint(9)]
    return {name: getattr(sample, name) + sample.time + self.args.size for name in self.choices}


def test_plain_code_is_not_doubted_and_an_argument_that_it_does_not_use_may_change():
    rows, args = [SimpleNamespace(time=number) for number in range(COUNT)], Namespace(size=1, lr=0)
    dataset = Made(_plain_words, rows=rows, choices=["time"], args=args, datasets=np.array(["a", "b"]))
    plan = plan_of(offer_for(DataLoader(dataset, 4)), "samples")
    assert epochs(dataset, plan, lambda _, epoch: setattr(args, "lr", epoch))[2] == []
    assert "has changed" in epochs(dataset, plan, lambda _, epoch: setattr(args, "size", epoch))[2][0]


def test_files_are_kept_under_an_unseeded_generator_and_a_sampler_of_buckets(folder):
    def load(_, index):
        return np.load(folder / f"{index}.npz")["volume"][: 1 + index % 2] + np.random.default_rng().random()

    loader = DataLoader(Made(load), batch_sampler=[range(0, COUNT, 2), range(1, COUNT, 2)])
    audit = Audit(loader, itertools.cycle(map(list, loader.batch_sampler)), None)
    assert list(audit.offer().keeps) == ["files"]
    mixed = audit.kept["files"].mixed_into(itertools.cycle(map(list, loader.batch_sampler)), 0.5)
    assert {len({index % 2 for index in next(mixed)}) for _ in range(9)} == {1}


def test_a_picture_is_not_reduced_if_the_dataset_cuts_a_box_out_of_it(folder):
    def load(self, index):
        return self.inner.transform(self.inner.loader(self.inner.samples[index][0]).crop((60, 40, 150, 115)))

    assert offer_for(DataLoader(Made(load, inner=resized_first(folder)), 4)).reduced_size == 0


def test_what_is_never_used_again_does_not_fill_the_memory():
    def load(*_):
        return cv2.imdecode(cv2.imencode(".bmp", np.random.randint(256, size=(100, 100, 3), dtype="uint8"))[1], 1)

    offer = offer_for(DataLoader(Made(load), 4))
    _, mender, _ = epochs(Made(load), plan_of(offer, "files"), count=9)
    assert (offer.entries, mender.store.is_full, mender.store.size < 2e6) == (COUNT, True, True)


def test_only_the_profiled_dataset_is_mended(folder, tmp_path, monkeypatch):
    plan = plan_of(offer_for(DataLoader(resized_first(folder), 4)), "transforms")
    other_steps = photos(folder, transforms.Resize(40), transforms.RandomCrop(24))
    found, said = [], []
    for dataset in (frame(), other_steps, resized_first(write(tmp_path)), resized_first(folder)):
        with monkeypatch.context() as patch:
            patch.setattr(DataLoader, "__iter__", DataLoader.__iter__)
            mender = Mender(plan, said.append).install()
            list(DataLoader(dataset, 6))
        found.append((mender.differences, mender.is_applied))
    assert found == [(["class"], False), (["transforms"], False), (["folder"], False), ([], True)]
    assert [each.split()[-1] for each in said] == ["transforms.", "folder."]
