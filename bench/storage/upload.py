"""Copies a folder into a store, once. It writes only beneath the store's prefix, and deletes nothing."""

import io
import json
import logging
import os
import sys
import tarfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple, TypeVar

from loaderbench.console import console, progress
from loaderbench.datasets.cache import digest, file_sizes
from loaderbench.datasets.location import S3Access
from loaderbench.datasets.sources.bucket import UPLOADED, is_archived, list_objects
from loaderbench.errors import UsageError
from loaderbench.formatting import byte_size, counted
from loaderbench.ranks.communicator import torchrun_size
from loaderbench.storage.access import explained
from loaderbench.storage.minio import Server
from loaderbench.storage.settings import Store

log = logging.getLogger(__name__)

THREADS = 16
IN_PARTS_FROM = 64 * 2**20
SMALL, BUNDLE = 2**18, 50  # files of up to this many bytes go to our own server this many at a time

T = TypeVar("T")
Advance = Callable[[float], None]


class BucketState(NamedTuple):
    region: str
    unknown_files: list[str]  # objects and folders beneath the prefix, if there are any and none is ours


def open_bucket(store: Store, access: S3Access) -> BucketState:
    """See that the bucket can be listed, soon giving up if not."""
    with explained(store, access):
        client = access.client(attempts=3)
        try:
            most = 1 if store.is_source or store.is_ours else 1000
            reply = client.list_objects_v2(Bucket=store.bucket, Prefix=store.prefix, Delimiter="/", MaxKeys=most)
        except client.exceptions.NoSuchBucket:
            if not store.may_create_bucket:
                raise
            with suppress(client.exceptions.BucketAlreadyOwnedByYou):  # another run was quicker
                client.create_bucket(Bucket=store.bucket)
            return BucketState(access.region, [])
    keys = [entry["Prefix"] for entry in reply.get("CommonPrefixes", ())]
    keys += [entry["Key"] for entry in reply.get("Contents", ()) if entry["Key"] != store.prefix]
    region = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or access.region
    return BucketState(str(region), [] if any(map(UPLOADED.search, keys)) else keys)


def confirm_upload(store: Store, unknown_files: list[str], nbytes: int, may_ask: bool) -> None:
    """Without a terminal it only warns, so that a script goes on."""
    log.warning(
        "storage.url is written to: %s are about to be uploaded to %s, beside objects that are not loaderbench's, "
        "such as %s. To measure the data that is there, leave out storage.url, and set dataset=folder, shards or "
        "parquet with dataset.path=%s",
        byte_size(nbytes),
        store.url,
        unknown_files[0],
        store.url.rstrip("/"),
    )
    if may_ask and _has_terminal():
        console.print("Upload there? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UsageError("Nothing was uploaded: use dataset.path to read, or an empty prefix as storage.url.")


def _has_terminal() -> bool:
    """Whether the user can be asked. A background job that read from the terminal would be stopped."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()) or torchrun_size():
        return False
    with suppress(OSError):  # it is not this process's controlling terminal, so it cannot stop it
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return True


def upload(
    folder: Path,
    store: Store,
    access: Callable[[], S3Access],
    ours: Server | None = None,
    before_writing: Callable[[int], None] = lambda nbytes: None,
) -> str:
    """Send what is missing or has the wrong size, and return the copy's key. Keys may be renewed on the way."""
    with explained(store, access()):
        copy = _Copy(folder, store, access)
        with ours.checking(f"{store.bucket}/{copy.root}") if ours else nullcontext():
            if missing := copy.missing():
                before_writing(sum(copy.sizes[name] for name in missing))
                copy.send(missing)
        if missing or not copy.is_marked():
            copy.mark()
    return copy.root


class _Copy:
    def __init__(self, folder: Path, store: Store, access: Callable[[], S3Access]) -> None:
        self.folder, self.store, self.access = folder, store, access
        self.sizes = file_sizes(folder)
        # Some libraries name their files at random: two builds of the same data must not be mixed.
        self.root = f"{store.prefix}{folder.name}-{digest(self.sizes)[:8]}"
        self.marker = f"{self.root}.complete"  # beside the copy, where no library's listing meets it

    def missing(self) -> list[str]:
        """The files that the store lacks, or has archived. The marker alone is not trusted."""
        url = f"s3://{self.store.bucket}/{self.root}"
        there = {path: entry["Size"] for path, entry in list_objects(self.access(), url) if not is_archived(entry)}
        return [name for name, size in self.sizes.items() if there.get(f"{url}/{name}") != size]

    def is_marked(self) -> bool:
        client = self.access().client()
        with suppress(client.exceptions.ClientError):
            return bool(client.head_object(Bucket=self.store.bucket, Key=self.marker))
        return False

    def send(self, names: list[str]) -> None:
        total = sum(self.sizes[name] for name in names)
        log.info("Uploading %s (%s) to %s", counted(len(names), "file"), byte_size(total), self.store.url)
        with progress("Uploading", total) as advance:
            small = [name for name in names if self.sizes[name] <= SMALL and not _is_manifest(name)]
            if self.store.is_ours and len(small) > BUNDLE:
                bundles = (small[start : start + BUNDLE] for start in range(0, len(small), BUNDLE))
                _in_parallel(self._send_bundle, bundles, advance)
                names = self.missing()
            _in_parallel(self._send_file, filterfalse(_is_manifest, names), advance)
            _in_parallel(self._send_file, filter(_is_manifest, names), advance)

    def mark(self) -> None:
        summary = json.dumps({"files": len(self.sizes), "bytes": sum(self.sizes.values())})
        self.access().client().put_object(Bucket=self.store.bucket, Key=self.marker, Body=summary.encode())

    def _send_file(self, name: str, advance: Advance) -> None:
        from boto3.s3.transfer import TransferConfig

        client, path, key = self.access().client(), self.folder / name, f"{self.root}/{name}"
        if self.sizes[name] >= IN_PARTS_FROM:
            config = TransferConfig(IN_PARTS_FROM, max_concurrency=4, preferred_transfer_client="classic")
            client.upload_file(str(path), self.store.bucket, key, Callback=advance, Config=config)
        else:
            with path.open("rb") as body:
                client.put_object(Bucket=self.store.bucket, Key=key, Body=body)
            advance(self.sizes[name])

    def _send_bundle(self, names: list[str], advance: Advance) -> None:
        """MinIO unpacks an archive into ordinary objects, for about a third of the CPU time of sending each."""
        body = io.BytesIO()
        with tarfile.open(fileobj=body, mode="w", dereference=True) as archive:
            for name in names:
                archive.add(self.folder / name, f"{self.root}/{name}")
        unpacked = {"Key": f"{self.root}.tar", "Metadata": {"snowball-auto-extract": "true"}}
        self.access().client().put_object(Bucket=self.store.bucket, Body=body.getvalue(), **unpacked)
        advance(sum(self.sizes[name] for name in names))


def _is_manifest(name: str) -> bool:
    return name.startswith("manifest.")


def _in_parallel(send: Callable[[T, Advance], None], items: Iterable[T], advance: Advance) -> None:
    pool = ThreadPoolExecutor(THREADS)
    try:
        for _ in pool.map(lambda item: send(item, advance), items):
            pass
    finally:
        pool.shutdown(cancel_futures=True)  # after a failure or Ctrl-C, the rest are not tried
