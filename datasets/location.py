"""Where a loader reads from: a local folder, or a prefix in an S3 store."""

import io
import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import urlsplit

ATTEMPTS = 5
LOOPBACK = ("127.0.0.1", "localhost", "::1")

_locks: dict[int, threading.Lock] = {}  # by process, since a fork may copy a lock that is held


class StoreError(OSError):
    """An object could not be fetched, which says nothing of its content."""


class ArchivedError(StoreError):
    """An object is in Glacier, Deep Archive or an archive tier of Intelligent-Tiering."""


def is_loopback(endpoint: str | None) -> bool:
    return urlsplit(endpoint or "").hostname in LOOPBACK


def users_proxy(url: str) -> str | None:
    """The proxy through which the environment sends requests for `url`."""
    from urllib.request import getproxies, proxy_bypass

    parts = urlsplit(url)
    proxy = getproxies().get(parts.scheme)
    if not proxy or is_loopback(url) or proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@dataclass(frozen=True)
class S3Access:
    """Resolved credentials, so that no library has to search for its own. `endpoint` is None for AWS."""

    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    region: str = "us-east-1"
    endpoint: str | None = None
    bucket: str | None = None
    addressing_style: str | None = None  # path or virtual, where the profile says so
    ca_bundle: str | None = None
    renews: bool = False  # the keys are temporary, and new ones come from `profile`: see `current`
    profile: str | None = None  # only in a training run, since a trial is handed its keys
    anonymous: bool = False  # requests are not signed, and the keys are empty
    requester_pays: bool = False  # requests carry `x-amz-request-payer: requester`

    @property
    def is_path_style(self) -> bool:
        return self.addressing_style == "path" if self.addressing_style else self.endpoint is not None

    def urls(self) -> set[str]:
        """Where requests go, found without sending any. On AWS that depends on the region and the kind of bucket."""
        return {self.endpoint} if self.endpoint else _aws_urls(self)

    def client(self, attempts: int = ATTEMPTS) -> Any:
        """This process's boto3 client. A forked worker must not share its parent's connections."""
        pid = os.getpid()
        with _locks.setdefault(pid, threading.Lock()):
            return _client(self, attempts, pid)

    def current(self) -> "S3Access":
        """With keys that are good now, for a library that cannot renew them itself. Cheap enough for every batch."""
        if not self.renews:
            return self
        keys = _renewing_keys(self.profile, self.region, os.getpid()).get_frozen_credentials()
        return replace(self, access_key=keys.access_key, secret_key=keys.secret_key, token=keys.token, renews=False)

    def environment(self) -> dict[str, str]:
        """The same access, for libraries that read it from the environment."""
        values = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_SESSION_TOKEN": self.token,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_CA_BUNDLE": self.ca_bundle,
            "SSL_CERT_FILE": self.ca_bundle,  # for clients in Rust and C
        }
        if is_loopback(self.endpoint):  # the user's proxy cannot reach this machine's loopback
            values["no_proxy"] = values["NO_PROXY"] = ",".join(LOOPBACK)
        # An inherited token belongs to other keys, and would spoil these.
        blanked = {name: "" for name in ("AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN") if name in os.environ}
        return blanked | {name: value for name, value in values.items() if value}


@cache
def _client(access: S3Access, attempts: int, pid: int) -> Any:
    return _new_client(access, attempts)


@cache
def _renewing_keys(profile: str | None, region: str, pid: int) -> Any:
    import boto3

    return boto3.Session(region_name=region, profile_name=profile).get_credentials()


def _new_client(access: S3Access, attempts: int) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    # Many compatible stores reject the checksums that boto3 has added to every upload since 1.36.
    is_plain = access.endpoint and "request_checksum_calculation" in Config.OPTION_DEFAULTS
    config = Config(
        retries={"mode": "standard", "total_max_attempts": attempts},
        connect_timeout=10,
        read_timeout=30,
        max_pool_connections=64,
        signature_version=UNSIGNED if access.anonymous else None,
        s3={"addressing_style": "path" if access.is_path_style else access.addressing_style or "auto"},
        ignore_configured_endpoint_urls=True,  # the default profile's is not the chosen one's
        proxies={} if is_loopback(access.endpoint) else None,
        **({"request_checksum_calculation": "when_required"} if is_plain else {}),
    )
    if access.renews:
        session = boto3.Session(region_name=access.region, profile_name=access.profile)
    else:
        session = boto3.Session(access.access_key, access.secret_key, access.token, access.region)
    client = session.client("s3", endpoint_url=access.endpoint, verify=access.ca_bundle, config=config)
    if access.requester_pays:
        client.meta.events.register("before-call.s3", _agree_to_pay)
    return client


def _agree_to_pay(params: dict[str, Any], **_: object) -> None:
    """What `RequestPayer="requester"` does, for every operation of a client."""
    params["headers"]["x-amz-request-payer"] = "requester"


@cache
def _aws_urls(access: S3Access) -> set[str]:
    client = _new_client(access, 1)
    service: str = client.meta.endpoint_url
    # boto3 reaches us-east-1 by its old name, and other clients by the regional one.
    urls = {service, service.replace("//s3.amazonaws.com", "//s3.us-east-1.amazonaws.com")}

    def note_and_stop(params: dict[str, Any], **_: object) -> None:
        urls.add(params["url"])
        raise InterruptedError

    if access.bucket:
        client.meta.events.register("before-call.s3", note_and_stop)
        with suppress(InterruptedError):
            client.head_bucket(Bucket=access.bucket)
    return urls


@dataclass(frozen=True)
class Location:
    """The folder or prefix that holds a library's files.

    Attributes:
        root: A folder's path, or `s3://bucket/prefix` when `s3` is given.
        s3: The way into the store, or None on a disk.
    """

    root: str
    s3: S3Access | None = None

    def url(self, key: str) -> str:
        """A file's path, or its `s3://` URL.

        Args:
            key: The file's path relative to `root`.
        """
        return f"{self.root}/{key}"

    def bucket_and_key(self, key: str) -> tuple[str, str]:
        """The bucket, and the object's whole key in it.

        Args:
            key: The file's path relative to `root`.
        """
        return split_url(self.url(key))

    def open(self, key: str) -> IO[bytes]:
        """A file to read from start to end. From a store it streams, in one request.

        Args:
            key: The file's path relative to `root`.
        """
        if self.s3 is None:
            return Path(self.url(key)).open("rb")
        download = _Download(self.s3, self.url(key))
        return io.BufferedReader(S3File(lambda _, most: download.read(most), on_close=download.close), 2**16)

    def read(self, key: str) -> bytes:
        """All of a file's bytes.

        Args:
            key: The file's path relative to `root`.
        """
        if self.s3:
            return _Download(self.s3, self.url(key)).read_all()
        with io.FileIO(self.url(key)) as file:  # a Path and a buffer would cost 10 µs
            return file.read()

    def read_range(self, key: str, start: int, length: int) -> bytes:
        """Just these bytes of a file, in one request.

        Args:
            key: The file's path relative to `root`.
            start: The offset of the first byte.
            length: How many bytes. If the file has fewer, `OSError` is raised.
        """
        if not length:  # HTTP has no empty range
            return b""
        if self.s3:
            data = _Download(self.s3, self.url(key), range(start, start + length)).read_all()
        else:
            with io.FileIO(self.url(key)) as file:
                data = os.pread(file.fileno(), length, start)
        if len(data) != length:
            raise OSError(f"Expected {length:,} bytes from byte {start:,} of {self.url(key)}, and got {len(data):,}.")
        return data


def split_url(url: str) -> tuple[str, str]:
    """The bucket and the key."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    return bucket, key


class S3File(io.RawIOBase):
    """An object as a file. `read_at(position, most)` gives its bytes, and if `size` is known it can seek."""

    def __init__(
        self,
        read_at: Callable[[int, int], bytes | memoryview],
        size: int | None = None,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._read_at, self._size, self._on_close = read_at, size, on_close
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._size is not None

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if self._size is None:
            raise io.UnsupportedOperation("seek")
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(2**24), b""))

    def close(self) -> None:
        self._on_close()
        super().close()

    def _next(self, most: int) -> bytes | memoryview:
        if self._size is not None:
            most = min(most, self._size - self._position)
        data = self._read_at(self._position, most) if most > 0 else b""
        self._position += len(data)
        return data


class _Download:
    """The reply to a GET. boto3 retries a request, but not a body that breaks off, so this asks for the rest."""

    def __init__(self, access: S3Access, url: str, part: range | None = None) -> None:
        self.client, self.url = access.client(), url
        self.first, self.last = (part[0], str(part[-1])) if part else (0, "")
        reply = self._get(Range=f"bytes={self.first}-{self.last}") if part else self._get()
        self.body, self.size, self.version = reply["Body"], reply["ContentLength"], reply["ETag"]
        self.position = 0

    def read(self, most: int | None) -> bytes:
        if self.position == self.size:
            return b""
        cause = None
        for attempt in range(ATTEMPTS):
            if attempt:
                self.body.close()
                rest = f"bytes={self.first + self.position}-{self.last}"
                self.body = self._get(Range=rest, IfMatch=self.version)["Body"]
            try:
                data: bytes = self.body.read(most)
            except Exception as error:  # botocore's, urllib3's or the socket's, depending on their versions
                cause = error
                continue
            if data:
                self.position += len(data)
                return data
        where = f"byte {self.first + self.position} of {self.url}"
        raise StoreError(f"The connection broke off {ATTEMPTS} times at {where}: {cause}")

    def read_all(self) -> bytes:
        with closing(self):
            return b"".join(iter(lambda: self.read(None), b""))

    def close(self) -> None:
        self.body.close()

    def _get(self, **options: str) -> Any:
        bucket, key = split_url(self.url)
        try:
            return self.client.get_object(Bucket=bucket, Key=key, **options)
        except Exception as error:
            # boto3's errors cannot be pickled, so a worker would lose them, and hang or end its epoch early.
            if isinstance(error, self.client.exceptions.InvalidObjectState):
                raise ArchivedError(
                    f"{self.url} is archived, and cannot be read until it is restored: "
                    "use `aws s3api restore-object`, or S3 Batch Operations for many."
                ) from error
            raise StoreError(f"Cannot read {self.url}: {error}") from error


@dataclass(frozen=True)
class Origin:
    """The user's own data, where trials read it in place.

    Its manifest has each sample's `name` (a file's key or a tar's member), and for shards its `shard` and `position`.
    """

    root: str  # a folder's path, or s3://bucket/prefix
    layout: Literal["files", "tars", "parquet"]
    shards: list[str] = field(default_factory=list)  # keys
    nbytes: int = 0  # of the files that a reader fetches, unneeded parts included
    obstacle: str = ""  # why the layout's own library would misread it
    samples: int = 0
    unchecked: int = 0  # samples that were not decoded beforehand
    unconverted: int = 0  # checked samples that a copy would have converted
    has_gaps: bool = False  # rows were left out: bad ones, or those of another split
    # Of Parquet:
    column: str = ""
    label_column: str | None = None
    label_values: list[Any] = field(default_factory=list)  # the label column's value for each class
    row_groups: list[list[int]] = field(default_factory=list)  # for each shard, the rows in each row group

    @property
    def summary(self) -> str:
        some = f"A seeded {self.samples - self.unchecked:,} were checked, and the other {self.unchecked:,} were not."
        checked = some if self.unchecked else "All were checked."
        return f"Reading {self.samples:,} samples in place, from {self.root}. {checked}"
