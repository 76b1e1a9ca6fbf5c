"""A shard that the store no longer has must raise. Left alone, Mosaic ends the epoch early or waits for ever."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from abroad import call, installed, written
from loaderbench.datasets.errors import Unavailable
from loaderbench.datasets.location import Location
from loaderbench.loaders.registry import find_adapter
from loaderbench.storage.server import Server


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    try:
        server = Server(tmp_path_factory.mktemp("minio"))
    except Unavailable as error:
        pytest.skip(str(error))
    with closing(server):
        server.access.client().create_bucket(Bucket="shards")
        yield server.access


def read_before_and_after_the_loss(name, shard_prefix, cause, access, root):
    local = written(name, root, shard_size=5)
    for key in local.files:
        access.client().put_object(Bucket="shards", Key=f"{name}/{key}", Body=local.location.read(key))

    def epoch(workers):
        remote = Location(f"s3://shards/{name}", access)
        spec = replace(local, location=remote, workers=workers, scratch=Path(tempfile.mkdtemp(dir=root)))
        return sorted(id for batch in find_adapter(name).open(spec) for id in batch["id"].tolist())

    assert epoch(workers=2) == list(range(23))
    lost = [key for key in local.files if key.startswith(shard_prefix)][2]
    access.client().delete_object(Bucket="shards", Key=f"{name}/{lost}")
    for workers in (2, 0):
        with pytest.raises(Exception, match=cause):
            epoch(workers)


@pytest.mark.parametrize(
    ("name", "shard_prefix", "cause"),
    [("hub", "images/chunks/", "NoSuchKey"), ("squirrel", "0", r"0000002\.gz"), ("mosaic", "shard.", "Not Found")],
)
def test_a_lost_shard_is_an_error(name, shard_prefix, cause, access, tmp_path):
    installed(name)
    done = call(name, read_before_and_after_the_loss, name, shard_prefix, cause, access, tmp_path)
    assert done.returncode == 0, done.stderr.decode()
