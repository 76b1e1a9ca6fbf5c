"""A read that the store refuses must raise, with its cause. Lost in a worker, it ends an epoch early or never."""

import os
from contextlib import closing
from dataclasses import replace

import pytest

from abroad import call, installed
from direct import ids_of, spec_of
from loaderbench.datasets.errors import Unavailable
from loaderbench.datasets.location import Location
from loaderbench.loaders.registry import find_adapter
from loaderbench.storage.server import Server
from storing import front


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    try:
        server = Server(tmp_path_factory.mktemp("minio"))
    except Unavailable as error:
        pytest.skip(str(error))
    with closing(server):
        server.access.client().create_bucket(Bucket="images")
        yield server.access


def read_with_and_without_a_refusal(name, access, root):
    local = spec_of(name, root, shard_size=5)
    contents = {key: local.location.read(key) for key in local.files}
    for key, content in contents.items():
        access.client().put_object(Bucket="images", Key=f"{name}/{key}", Body=content)
    with_an_image = max(key for key, content in contents.items() if b"JFIF" in content)
    refused = []

    with front(access.endpoint, lambda _, path: "denied" if any(key in path for key in refused) else None) as server:
        access = replace(access, endpoint=server.endpoint)
        os.environ.update(access.environment())
        spec = replace(local, location=Location(f"s3://images/{name}", access))
        assert sorted(ids_of(find_adapter(name).open(spec))) == list(range(23))
        refused.append(with_an_image)
        with pytest.raises(Exception, match="Not now"):
            ids_of(find_adapter(name).open(spec))


@pytest.mark.parametrize("name", ["deeplake", "s3torch", "spdl", "torchdata", "webdataset"])
def test_a_refused_read_is_an_error_that_names_the_cause(name, access, tmp_path):
    installed(name)
    done = call(name, read_with_and_without_a_refusal, name, access, tmp_path)
    assert done.returncode == 0, done.stderr.decode()
