from contextlib import closing

import pytest

from libraries import require_minio
from loaderbench.storage.server import Server


@pytest.fixture(scope="module")
def access(tmp_path_factory):
    """To a MinIO with an empty bucket named images."""
    require_minio()
    with closing(Server(tmp_path_factory.mktemp("minio"))) as server:
        server.access.client().create_bucket(Bucket="images")
        yield server.access
