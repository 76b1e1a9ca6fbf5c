import os
import uuid
from contextlib import closing
from unittest import mock

import pytest

from loaderbench.storage import secrets
from loaderbench.storage.minio import Server, find_minio
from loaderbench.storage.stores import Stores


@pytest.fixture(autouse=True)
def no_credentials(tmp_path):
    """Whoever runs the tests, their keys and profiles stay out of them."""
    keys = "AWS_", *secrets.VARIABLES.values()
    kept = {name: value for name, value in os.environ.items() if not name.startswith(keys)}
    kept |= {"AWS_CONFIG_FILE": str(tmp_path / "aws-config"), "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "aws-keys")}
    with mock.patch.dict(os.environ, kept, clear=True, AWS_EC2_METADATA_DISABLED="true", BOTO_CONFIG=os.devnull):
        yield


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """Every message is searched for every known secret, so a test's keys are forgotten after it."""
    monkeypatch.setattr(secrets, "_known", set(secrets._known))


@pytest.fixture(scope="session")
def minio():
    if find_minio() is None:
        pytest.skip("MinIO is not installed: run `loaderbench install minio`")


@pytest.fixture(scope="session")
def theirs(minio, tmp_path_factory):
    """The way into a real MinIO that stands for somebody's running server."""
    with closing(Server(tmp_path_factory.mktemp("theirs"))) as server:
        yield server.access


@pytest.fixture
def bucket(theirs, no_credentials):
    """A new bucket on that server, whose keys are in the environment."""
    name = f"test-{uuid.uuid4().hex}"
    theirs.client().create_bucket(Bucket=name)
    os.environ.update(AWS_ACCESS_KEY_ID=theirs.access_key, AWS_SECRET_ACCESS_KEY=theirs.secret_key)
    return name


@pytest.fixture
def stores(tmp_path):
    with Stores(tmp_path / "data") as stores:
        yield stores
