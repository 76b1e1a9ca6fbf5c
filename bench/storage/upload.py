"""Copies a folder into a store, once. It writes only beneath the store's prefix, and deletes nothing."""

import json
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from loaderbench.datasets.cache import digest
from loaderbench.datasets.location import S3Access
from loaderbench.datasets.progress import progress
from loaderbench.storage.errors import explained
from loaderbench.storage.files import file_sizes
from loaderbench.storage.settings import Store

log = logging.getLogger(__name__)

THREADS = 16
IN_PARTS_FROM = 64 * 2**20


def open_bucket(store: Store, access: S3Access) -> str:
    """See that the bucket can be listed, soon giving up if not, and return its region."""
    with explained(_place(store, access)):
        client = access.client(attempts=3)
        try:
            reply = client.list_objects_v2(Bucket=store.bucket, Prefix=store.prefix, MaxKeys=1)
        except client.exceptions.NoSuchBucket:
            if not store.may_create_bucket:
                raise
            with suppress(client.exceptions.BucketAlreadyOwnedByYou):  # another run was quicker
                client.create_bucket(Bucket=store.bucket)
            return access.region
    return str(reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or access.region)


def upload(folder: Path, store: Store, access: Callable[[], S3Access]) -> str:
    """Send what is missing or has the wrong size, and return the copy's key. Keys may be renewed on the way."""
    with explained(_place(store, access())):
        sizes = file_sizes(folder)
        # Some libraries name their files at random: two builds of the same data must not mingle.
        root = f"{store.prefix}{folder.name}-{digest(sizes)[:8]}"
        marker = f"{root}.complete"  # beside the copy, where no library's listing meets it
        there = _list(access().client(), store.bucket, root)
        missing = [name for name, size in sizes.items() if there.get(f"{root}/{name}") != size]
        if missing:
            total = sum(sizes[name] for name in missing)
            log.info("Uploading %s files (%.1f MB) to s3://%s/%s", f"{len(missing):,}", total / 1e6, store.bucket, root)
            with progress("Uploading", total) as advance:

                def send(name: str) -> None:
                    _send(access().client(), folder / name, store.bucket, f"{root}/{name}", advance)

                _in_parallel(send, (name for name in missing if not name.startswith("manifest.")))
                _in_parallel(send, (name for name in missing if name.startswith("manifest.")))
        if missing or marker not in there:
            summary = json.dumps({"files": len(sizes), "bytes": sum(sizes.values())})
            access().client().put_object(Bucket=store.bucket, Key=marker, Body=summary.encode())
    return root


def _place(store: Store, access: S3Access) -> str:
    return f"{store.url} at {access.endpoint}" if access.endpoint else store.url


def _list(client: Any, bucket: str, prefix: str) -> dict[str, int]:
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    return {entry["Key"]: entry["Size"] for page in pages for entry in page.get("Contents", ())}


def _send(client: Any, path: Path, bucket: str, key: str, advance: Callable[[float], None]) -> None:
    from boto3.s3.transfer import TransferConfig

    size = path.stat().st_size
    if size >= IN_PARTS_FROM:
        config = TransferConfig(IN_PARTS_FROM, max_concurrency=4, preferred_transfer_client="classic")
        client.upload_file(str(path), bucket, key, Callback=advance, Config=config)
    else:
        with path.open("rb") as body:
            client.put_object(Bucket=bucket, Key=key, Body=body)
        advance(size)


def _in_parallel(send: Callable[[str], None], names: Iterable[str]) -> None:
    pool = ThreadPoolExecutor(THREADS)
    try:
        for _ in pool.map(send, names):
            pass
    finally:
        pool.shutdown(cancel_futures=True)  # after a failure or Ctrl-C, the rest are not tried
