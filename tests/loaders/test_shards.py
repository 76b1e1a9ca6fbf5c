from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from loaderbench.datasets.location import Location
from loaderbench.loaders.adapter import LoaderSpec, Spec
from loaderbench.loaders.shared.shards import Scan, assign_shards, wanted


def cut(count, shard_size):
    return [range(start, min(start + shard_size, count)) for start in range(0, count, shard_size)]


def sharded(shards, rank, ranks, workers, epoch=0, **options):
    spec = Spec(batch_size=1, workers=workers, rank=rank, world_size=ranks, **options)
    shares = [assign_shards(shards, spec, epoch, worker, workers) for worker in range(max(workers, 1))]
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
    shares = [assign_shards(cut(1024, 500), spec, epoch, worker, 2) for worker in range(2)]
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
    scan = Scan(spec)
    kept = [row["id"] for row in data.rows() if scan.keeps(row)]
    assert kept == spec.ids().tolist()
    assert scan.keeps_all == (len(kept) == len(data))


def test_only_a_subset_skips_shards(tmp_path):
    data = tiny.prepared(tmp_path)
    assert wanted("abcde", loader_spec(data, subset=np.array([22, 4, 5, 9]))) == ["a", "b", "e"]
    assert wanted("abcde", loader_spec(data, classes=(1,))) == list("abcde")
