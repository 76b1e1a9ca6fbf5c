"""What the tests of LitData do inside its process."""

import multiprocessing
import os
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np

from loaderbench.datasets.location import Location, S3Access
from loaderbench.loaders.litdata import LitData
from specs import ids, written


def epoch_after_a_broken_one(folder):
    # Of 9 batches the first worker has 5. With 6 taken and 4 prefetched, only the second has come to its end.
    spec = replace(written("litdata", folder, 36, shard_size=5), workers=2)
    with closing(LitData().open(spec)) as loader:
        for _ in zip(range(6), loader, strict=False):
            pass
        return ids(loader)


def children_after_close(folder):
    loader = LitData().open(replace(written("litdata", folder, 9), workers=2))
    ids(loader)
    before = len(multiprocessing.active_children())
    loader.close()
    return before, len(multiprocessing.active_children())


def shares_on_a_network_disk(folder):
    spec = replace(written("litdata", folder, 19), world_size=2)
    with mock.patch.dict(os.environ, LITDATA_POSIX_FAST="1"):  # has it treat any disk as it treats NFS
        return [ids(LitData().open(replace(spec, rank=rank))) for rank in range(2)], LitData().evening_out(spec)


def subset_in_a_group(folder, subset):
    spec = replace(written("litdata", folder, 19, shard_size=5), subset=np.array(subset))
    with mock.patch.dict(os.environ, WORLD_SIZE="2", GLOBAL_RANK="1"):
        return ids(LitData().open(spec))


def open_on_three_ranks(folder, count):
    LitData().open(replace(written("litdata", folder, count), world_size=3))


def open_remote(folder, endpoint):
    location = Location("s3://bucket/data", S3Access("key", "secret", endpoint=endpoint))
    with mock.patch("time.sleep") as sleep:
        try:
            LitData().open(replace(written("litdata", folder, 3), location=location))
        except Exception as error:
            return type(error).__name__, sleep.call_count
    return None


def epochs_on_two_hosts(folder, access):
    """Each rank's ids in three epochs, and the chunks that each host has fetched. A host has two of the four ranks."""
    local = written("litdata", folder, 67, shard_mb=0.01)
    for key in local.files:
        access.client().put_object(Bucket="images", Key=f"hosts/{key}", Body=local.location.read(key))
    spec = replace(local, location=Location("s3://images/hosts", access), world_size=4)
    scratches = [local.scratch / name for name in "ab"]
    with mock.patch.dict(os.environ, GROUP_WORLD_SIZE="2"):
        loaders = [LitData().open(replace(spec, rank=rank, scratch=scratches[rank // 2])) for rank in range(4)]
    epochs = [[ids(loader) for loader in loaders] for _ in range(3)]
    fetched = [len(list(scratch.rglob("chunk-*.bin"))) for scratch in scratches]
    return epochs, fetched, sum(key.endswith(".bin") for key in local.files)


def short_runs_from_a_bucket(folder, access):
    """Two workers get three rows each, so the middle run is split between them."""
    local = written("litdata", folder, 12, shard_size=12)
    for key in local.files:
        access.client().put_object(Bucket="images", Key=f"runs/{key}", Body=local.location.read(key))
    spec = replace(local, location=Location("s3://images/runs", access), workers=2, batch_size=3, shuffle=False)
    return ids(LitData().open(replace(spec, subset=np.array([0, 1, 4, 5, 8, 9]))))
