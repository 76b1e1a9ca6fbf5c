"""Where a loader reads from: a local folder, or a prefix in an S3 store."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any


@dataclass(frozen=True)
class S3Access:
    """Resolved credentials, so that no library has to search for its own. `endpoint` is None for AWS."""

    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    region: str = "us-east-1"
    endpoint: str | None = None

    def client(self) -> Any:
        """This process's boto3 client. A forked worker must not share its parent's connections."""
        return _client(self, os.getpid())

    def environment(self) -> dict[str, str]:
        """The same access, for libraries that read it from the environment."""
        values = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_SESSION_TOKEN": self.token,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ENDPOINT_URL": self.endpoint,
        }
        return {name: value for name, value in values.items() if value}


@cache
def _client(access: S3Access, pid: int) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(
        retries={"mode": "standard", "max_attempts": 5},
        connect_timeout=10,
        read_timeout=30,
        max_pool_connections=64,
        s3={"addressing_style": "path" if access.endpoint else "auto"},
    )
    session = boto3.Session(access.access_key, access.secret_key, access.token, access.region)
    return session.client("s3", endpoint_url=access.endpoint, config=config)


@dataclass(frozen=True)
class Location:
    """`root` is a folder's path, or `s3://bucket/prefix` when `s3` is given. Keys are relative to it."""

    root: str
    s3: S3Access | None = None

    def url(self, key: str) -> str:
        return f"{self.root}/{key}"

    def bucket_and_key(self, key: str) -> tuple[str, str]:
        bucket, _, full_key = self.url(key).removeprefix("s3://").partition("/")
        return bucket, full_key

    def open(self, key: str) -> IO[bytes]:
        if self.s3 is None:
            return Path(self.url(key)).open("rb")
        bucket, full_key = self.bucket_and_key(key)
        body: IO[bytes] = self.s3.client().get_object(Bucket=bucket, Key=full_key)["Body"]
        return body

    def read(self, key: str) -> bytes:
        with self.open(key) as stream:
            return stream.read()
