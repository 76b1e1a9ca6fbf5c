from contextlib import closing

import pytest

from apart import Apart
from libraries import require_minio
from loaderbench.storage.minio import Server


@pytest.fixture
def within(sweep):
    return lambda name: Apart(sweep.runner.host, name)


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    """To a MinIO with an empty bucket named images."""
    require_minio()
    with closing(Server(tmp_path_factory.mktemp("minio"))) as server:
        server.access.client().create_bucket(Bucket="images")
        yield server.access
