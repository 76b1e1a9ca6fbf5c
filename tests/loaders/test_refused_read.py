"""A read that the store refuses must raise, with its cause. Lost in a worker, it ends an epoch early or never."""

import os
from dataclasses import replace

import pytest

from loaderbench.datasets.location import Location
from loaderbench.loaders.registry import find_adapter
from specs import ids, written
from storing import front


def read_with_and_without_a_refusal(name, access, root):
    local = written(name, root, workers=2, shard_size=5)
    contents = {key: local.location.read(key) for key in local.files}
    for key, content in contents.items():
        access.client().put_object(Bucket="images", Key=f"{name}/{key}", Body=content)
    with_an_image = max(key for key, content in contents.items() if b"JFIF" in content)
    refused = []

    with front(access.endpoint, lambda _, path: "denied" if any(key in path for key in refused) else None) as server:
        access = replace(access, endpoint=server.endpoint)
        os.environ.update(access.environment())
        spec = replace(local, location=Location(f"s3://images/{name}", access))
        if name == "deeplake":  # it may segfault if a chunk fails while it still asks for the batch's other rows
            spec = replace(spec, batch_size=1)
        assert sorted(ids(find_adapter(name).open(spec))) == list(range(23))
        refused.append(with_an_image)
        with pytest.raises(Exception, match="Not now"):
            ids(find_adapter(name).open(spec))


@pytest.mark.parametrize("name", ["deeplake", "s3torch", "spdl", "torchdata", "webdataset"])
def test_a_refused_read_is_an_error_that_names_the_cause(name, access, within, tmp_path):
    within(name)(read_with_and_without_a_refusal, name, access, tmp_path)
