import multiprocessing
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from libraries import require, require_minio
from loaderbench.config.expand import expand
from loaderbench.config.groups import Groups
from loaderbench.datasets.location import Location
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import LoaderSpec, Spec
from loaderbench.loaders.registry import find_adapter
from loaderbench.loaders.shared.shards import RowFilter, assign_shards, needed_shards
from specs import ids, written


def cut(count, shard_size):
    return [range(start, min(start + shard_size, count)) for start in range(0, count, shard_size)]


def sharded(shards, rank, ranks, workers, epoch=0, **options):
    spec = Spec(batch_size=1, workers=workers, rank=rank, world_size=ranks, **options)
    shares = [assign_shards(shards, spec, epoch, worker) for worker in range(max(workers, 1))]
    return [id for share in shares for id in share.take(id for shard in share.shards for id in shard)]


def loader_spec(data, **options):
    unused = {"location": Location(""), "files": (), "work": None, "scratch": None}
    return LoaderSpec(batch_size=1, workers=0, knobs={"shard_size": 5}, manifest=data.manifest, **unused, **options)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 60), st.integers(1, 70), st.integers(1, 4), st.integers(0, 4), st.integers(0, 3), st.booleans())
def test_every_sample_is_dealt_once_and_every_rank_gets_some(count, shard_size, ranks, workers, epoch, shuffle):
    shares = [sharded(cut(count, shard_size), rank, ranks, workers, epoch, shuffle=shuffle) for rank in range(ranks)]
    assert Counter(id for share in shares for id in share) == Counter(range(count))
    assert sum(map(bool, shares)) == min(ranks, count)


@pytest.mark.parametrize("epoch", range(12))
def test_the_short_shard_never_leaves_a_worker_idle(epoch):
    spec = Spec(batch_size=1, workers=2, shuffle=True)
    shares = [assign_shards(cut(1024, 500), spec, epoch, worker) for worker in range(2)]
    assert sorted(sum(map(len, share.shards)) for share in shares) == [500, 524]


def test_the_order_follows_seed_and_epoch_only_when_shuffling():
    shards = cut(40, 2)
    assert sharded(shards, 0, 1, 0) == sharded(shards, 0, 1, 0)
    assert sharded(shards, 0, 1, 0, epoch=1) != sharded(shards, 0, 1, 0) != sharded(shards, 0, 1, 0, seed=1)
    assert sharded(shards, 0, 1, 0, epoch=1, shuffle=False) == list(range(40))


def test_spare_shards_go_to_different_ranks():
    assert [len(sharded(cut(6, 1), rank, 2, 2)) for rank in range(2)] == [3, 3]


@pytest.mark.parametrize("task", ["classification", "detection"])
@pytest.mark.parametrize("options", [{}, {"classes": (1, 3)}, {"classes": (1, 3), "subset": np.array([1, 16])}])
def test_a_scan_keeps_what_the_manifest_selects(tmp_path, task, options):
    data = tiny.prepared(tmp_path, task)
    spec = loader_spec(data, **options)
    scan = RowFilter(spec)
    kept = [row["id"] for row in data.rows() if scan.keeps(row)]
    assert kept == spec.ids().tolist()
    assert scan.keeps_all == (len(kept) == len(data))


def test_only_a_subset_skips_shards(tmp_path):
    data = tiny.prepared(tmp_path)
    assert needed_shards("abcde", loader_spec(data, subset=np.array([22, 4, 5, 9]))) == ["a", "b", "e"]
    assert needed_shards("abcde", loader_spec(data, classes=(1,))) == list("abcde")


SHARDED = ["hub", "huggingface", "litdata", "mosaic", "squirrel", "webdataset"]


def layout(keys, megabytes):
    (config,), _ = expand(["gpus=0", *keys.split()], False, Groups())
    return find_adapter(config.loader.name).layout(config.keys(), megabytes * 10**6)


@pytest.mark.parametrize(
    ("keys", "megabytes", "shards"),
    [
        ("workers=0", 1, 1),
        ("workers=4", 1, 4),
        ("workers=3 ranks=2", 1, 6),
        ("workers=0", 65, 2),
        ("workers=2 loader.shard_mb=0.5", 3, 6),
        ("workers=5", 1500, 25),
    ],
)
def test_shards_are_sized_in_bytes_and_go_round_evenly(keys, megabytes, shards):
    assert layout(f"loader=webdataset {keys}", megabytes) == {"shards": shards, "shuffled": True}


def test_the_usual_numbers_of_workers_share_one_copy_of_large_data():
    counts = {layout(f"loader=litdata workers={workers}", 140_000)["shards"] for workers in (0, 1, 2, 3, 6, 8, 24, 64)}
    assert counts == {3072}


def test_only_training_data_is_stored_shuffled_and_a_given_shard_size_keeps_the_order():
    assert not layout("loader=webdataset phase=eval", 1)["shuffled"]
    assert layout("loader=webdataset loader.shard_size=500", 1) == {}
    with pytest.raises(UsageError, match="give one of them"):
        layout("loader=mosaic loader.shard_size=500 loader.shard_mb=8", 1)


def read_a_scattered_subset(name, root):
    spec = written(name, root, shard_mb=0.003)
    subset = replace(spec, subset=np.array([1, 2, 11, 18]))
    in_stored_order = ids(find_adapter(name).open(replace(spec, shuffle=False)))
    return ids(find_adapter(name).open(subset)), in_stored_order, find_adapter(name).stored_order(spec).tolist()


@pytest.mark.parametrize("name", SHARDED)
def test_a_subset_is_found_in_the_stored_order(name, within, tmp_path):
    subset, unshuffled, declared = within(name)(read_a_scattered_subset, name, tmp_path)
    assert sorted(subset) == [1, 2, 11, 18]
    assert unshuffled == declared
    assert (declared == list(range(23))) == (name == "mosaic")


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARDED)
def test_an_epoch_of_small_data_fetches_each_byte_once(name, trials):
    require(name)
    require_minio()
    data = "dataset.samples=192 dataset.image_size=256 batch_size=8"
    (row,) = trials(f"loader={name} storage=minio {data} workers=2 ranks=2 protocol=epochs protocol.epochs=1")
    assert row["status"] == "ok", row["message"]
    assert 0.95 < row["transferred_mb"] / row["stored_mb"] < 1.3


def classes_in_the_first_batches(name, root):
    """Of 6,000 samples that are sorted into 10 classes, in shards that hold fewer than a class."""
    from loaderbench.datasets.image.record import SCHEMAS, Record
    from loaderbench.datasets.prepared import write_prepared

    image = tiny.encode(tiny.picture(0, 8, 8))
    records = (Record(id, image, "jpeg", 8, 8, id // 600) for id in range(6000))
    data = write_prepared(root, SCHEMAS["classification"], list("0123456789"), records)
    spec = replace(written(name, root, data=data, shard_mb=len(image) * 500 / 1e6), batch_size=100)
    batches = iter(find_adapter(name).open(spec))
    return [len(set(next(batches)["label"].tolist())) for _ in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARDED)
def test_a_batch_of_sorted_data_mixes_its_classes(name, within, tmp_path):
    assert min(within(name)(classes_in_the_first_batches, name, tmp_path)) >= 9


def workers_before_and_after_close(name, root):
    loader = find_adapter(name).open(written(name, root, workers=2))
    ids(loader)
    before = len(multiprocessing.active_children())
    loader.close()
    return before, len(multiprocessing.active_children())


@pytest.mark.parametrize("name", ["huggingface", "mosaic", "webdataset"])
def test_close_ends_a_streams_persistent_workers(name, within, tmp_path):
    assert within(name)(workers_before_and_after_close, name, tmp_path) == (2, 0)
