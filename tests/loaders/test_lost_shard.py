"""A shard that the store no longer has must raise. Left alone, Mosaic ends the epoch early or waits for ever."""

import gc
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from loaderbench.datasets.location import Location
from loaderbench.loaders.registry import find_adapter
from specs import written


def read_before_and_after_the_loss(name, shard_prefix, cause, access, root):
    gc.disable()  # a failed DataLoader that is collected together with its queues waits 5 s for each worker
    local = written(name, root, workers=2, shard_size=5)
    for key in local.files:
        access.client().put_object(Bucket="images", Key=f"{name}/{key}", Body=local.location.read(key))

    def epoch(workers):
        remote = Location(f"s3://images/{name}", access)
        spec = replace(local, location=remote, workers=workers, scratch=Path(tempfile.mkdtemp(dir=root)))
        return sorted(id for batch in find_adapter(name).open(spec) for id in batch["id"].tolist())

    assert epoch(workers=2) == list(range(23))
    lost = [key for key in local.files if key.startswith(shard_prefix)][2]
    access.client().delete_object(Bucket="images", Key=f"{name}/{lost}")
    for workers in (2, 0):
        with pytest.raises(Exception, match=cause):
            epoch(workers)


@pytest.mark.parametrize(
    ("name", "shard_prefix", "cause"),
    [("hub", "image/chunks/", "NoSuchKey"), ("squirrel", "0", r"0000002\.gz"), ("mosaic", "shard.", "Not Found")],
)
def test_a_lost_shard_is_an_error(name, shard_prefix, cause, access, within, tmp_path):
    within(name)(read_before_and_after_the_loss, name, shard_prefix, cause, access, tmp_path)
