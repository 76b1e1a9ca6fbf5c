"""Puts prepared data where a configuration wants it, and links each trial to it."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from loaderbench.console import console
from loaderbench.datasets import catalog
from loaderbench.datasets.cache import digest
from loaderbench.datasets.location import Location, Origin, S3Access, is_loopback
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.sources.bucket import Bucket
from loaderbench.errors import UsageError
from loaderbench.ranks.hosts import torchrun_size
from loaderbench.settings import Config
from loaderbench.storage.access import Credentials, StorageError, explained, given_keys
from loaderbench.storage.link import DiskReads, Link, Proxy
from loaderbench.storage.minio import Server
from loaderbench.storage.pagecache import Pages, require_eviction
from loaderbench.storage.relay import Shape
from loaderbench.storage.settings import Store, read_shape, read_source, store_of_trials
from loaderbench.storage.upload import open_bucket, place_of, upload

log = logging.getLogger(__name__)


def confirm_upload(store: Store, strangers: list[str], nbytes: int, may_ask: bool) -> None:
    """Without a terminal it only warns, so that a script goes on."""
    log.warning(
        "storage.url is written to: %.1f MB are about to be uploaded to %s, beside objects that are not loaderbench's, "
        "such as %s. To measure the data that is there, leave out storage.url, and set dataset=folder, shards or "
        "parquet with dataset.path=%s",
        nbytes / 1e6,
        store.url,
        strangers[0],
        store.url.rstrip("/"),
    )
    if may_ask and _has_terminal():
        console.print("Upload there? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise UsageError("Nothing was uploaded: use dataset.path to read, or an empty prefix as storage.url.")


def _has_terminal() -> bool:
    """A background job that read from it would be stopped."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()) or torchrun_size():
        return False
    with suppress(OSError):  # it is not this process's controlling terminal, so it cannot stop it
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return True


__all__ = ["Link", "StorageError", "Stores", "check_storage"]


def check_storage(config: Config) -> None:
    """Refuse wrong `storage` and `network` knobs, without touching a store."""
    source, store, shape = read_source(config), store_of_trials(config), read_shape(config.network)
    if source and store and not (store.is_source or store.is_ours) and store.url.startswith(source.url):
        raise UsageError(f"Copies in {store.url} would be taken for data of dataset.path: upload to another prefix.")
    if source:
        given_keys()
    if store is None or store.is_ours:
        return
    given_keys()
    if shape and not _can_relay(store.endpoint):
        raise UsageError(
            f"network={config.network.name} simulates a link to an http:// storage.endpoint that is reached without "
            f"a proxy: use {'one' if store.is_source else 'storage=minio'}, or network=direct to measure the real link."
        )


class Stores:
    """The stores of one sweep. A server starts when it is first needed, and ends with the block or the process."""

    def __init__(self, data_dir: Path, for_training: bool = False) -> None:
        """Trials are given keys before each. A loader `for_training` is given the means to renew them."""
        self.data_dir, self.for_training = data_dir, for_training
        self._server: Server | None = None
        self._credentials: dict[Store, Credentials] = {}
        self._copies: dict[tuple[Store, Path], str] = {}
        self._wrong_keys: dict[Store, str] = {}
        self._strangers: dict[Store, list[str]] = {}
        self._pages: dict[Path, Pages] = {}
        self._built: dict[Path, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_server()

    def place(self, config: Config, folder: Path, origin: Origin | None = None) -> Location:
        """Where the folder's contents, or its `origin`, can be read. Call it before each trial: keys expire."""
        store = store_of_trials(config)
        if config.cache == "cold" and (store is None or store.is_ours):
            require_eviction()
        self._notice_rebuilding(folder)
        if store is None:
            return Location(origin.root if origin else str(folder))
        if store in self._wrong_keys:
            raise StorageError(self._wrong_keys[store])
        try:
            access = self._own_access(store) if store.is_ours else self._their_access(store)
            if origin:
                return Location(origin.root, access)
            if (store, folder) not in self._copies:
                renew = (lambda: access) if store.is_ours else self._credentials[store].access
                self._copies[store, folder] = upload(
                    folder, store, renew, self._server if store.is_ours else None, partial(self._confirm, store)
                )
        except StorageError as error:
            if store.is_ours and self._server and (death := self._server.death()):
                raise StorageError(f"The MinIO server died during the upload ({death}).") from None
            # Anything else may pass, or concern this folder alone. Trying a wrong key again may lock an account.
            if error.is_wrong_key:
                self._wrong_keys[store] = str(error)
            self._credentials.pop(store, None)  # the user may sign in again meanwhile
            raise
        return Location(f"s3://{store.bucket}/{self._copies[store, folder]}", access)

    @contextmanager
    def link(self, config: Config, folder: Path, location: Location) -> Iterator[Link]:
        """Around one trial: sets the cache's state, and puts a fresh proxy before the store."""
        store, shape = store_of_trials(config), read_shape(config.network)
        server = self._server if store and store.is_ours else None
        share = disk = proxy = None
        with ExitStack() as stack:
            if store is None:
                share = self._set_cache(config.cache, folder, config.in_place)
                if config.cache == "cold" and (disk := DiskReads.beneath(Path(location.root))):
                    stack.callback(disk.close)
            elif server:
                share = self._set_cache(config.cache, server.objects / location.root.removeprefix("s3://"))
            access = location.s3
            is_wanted = shape or config.storage.knobs.get("count", True)
            if access and shape and access.addressing_style == "virtual":
                raise StorageError(
                    f"network={config.network.name} needs path-style addressing, and the profile's is virtual: "
                    "change its addressing_style, or use network=direct."
                )
            if access and access.endpoint and is_wanted and access.is_path_style and _can_relay(access.endpoint):
                proxy = stack.enter_context(closing(Proxy(access.endpoint, shape or Shape(), config.seed)))
                location = replace(location, s3=replace(access, endpoint=proxy.endpoint))
            link = Link(location, config.cache, share, disk, server, proxy, shape)
            yield link
            link.settle()

    def _own_access(self, store: Store) -> S3Access:
        if self._server and (death := self._server.death()):
            log.warning("The MinIO server died (%s): starting it again", death)
            self.stop_server()
        self._server = self._server or Server(self.data_dir)
        if not any(known == store for known, _ in self._copies):
            open_bucket(store, self._server.access)
        return self._server.access

    def _their_access(self, store: Store) -> S3Access:
        if store not in self._credentials:
            credentials = Credentials(store)
            credentials.region, strangers = open_bucket(store, credentials.access())
            self._strangers.setdefault(store, strangers)
            self._credentials[store] = credentials
        credentials = self._credentials[store]
        return credentials.lasting_access() if self.for_training else credentials.access()

    def _confirm(self, store: Store, nbytes: int) -> None:
        if strangers := self._strangers.get(store):
            confirm_upload(store, strangers, nbytes, may_ask=not self.for_training)
            self._strangers[store] = []

    def _notice_rebuilding(self, folder: Path) -> None:
        """Some libraries name their files anew each time, so what is known of an earlier build is dropped."""
        with suppress(OSError):  # whoever reads the folder will say so
            built = folder.stat().st_mtime_ns
            if self._built.setdefault(folder, built) != built:
                self._built[folder] = built
                self._copies = {key: root for key, root in self._copies.items() if key[1] != folder}
                self._pages.clear()

    def stop_server(self) -> None:
        if self._server:
            self._server.close()
        self._server = None
        self._copies = {key: root for key, root in self._copies.items() if not key[0].is_ours}  # check them again
        self._pages.clear()

    def _set_cache(self, cache: str, folder: Path, in_place: bool = False) -> float | None:
        try:
            if folder not in self._pages:
                self._pages[folder] = Pages.in_place(Prepared.open(folder).manifest) if in_place else Pages(folder)
            return self._pages[folder].evict() if cache == "cold" else self._pages[folder].warm()
        except OSError as error:
            self._pages.pop(folder, None)
            raise StorageError(f"Cannot read {error.filename} ({error.strerror}): run again to mend it.") from None


def _can_relay(endpoint: str | None) -> bool:
    """Our proxy cannot stand before TLS, nor reach a store that only the user's own proxy can."""
    if endpoint is None or not endpoint.startswith("http://"):
        return False
    from urllib.request import getproxies, proxy_bypass

    return is_loopback(endpoint) or "http" not in getproxies() or bool(proxy_bypass(urlsplit(endpoint).netloc))


class Sources:
    """Each dataset is prepared once, and each bucket listed once."""

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir
        self._prepared: dict[str, Prepared] = {}
        self._buckets: dict[Store, Bucket] = {}

    def prepare(self, config: Config) -> Prepared:
        store = read_source(config)
        key = digest(config.dataset.name, config.dataset.knobs, config.split, store)
        if key not in self._prepared:
            self._prepared[key] = self._from(store, config) if store else self._with(None, config)
        return self._prepared[key]

    def _from(self, store: Store, config: Config) -> Prepared:
        if config.storage.name == "local":
            log.info("Trials read a local copy of %s: dataset.in_place=true times the bucket itself", store.url)
        try:
            if store not in self._buckets:
                credentials = Credentials(store)
                credentials.region = open_bucket(store, credentials.access()).region
                self._buckets[store] = Bucket(credentials.lasting_access())  # a long copy outlasts temporary keys
            with explained(place_of(store, self._buckets[store].access), is_source=True):
                return self._with(self._buckets[store], config)
        except StorageError as error:
            raise UsageError(str(error)) from None

    def _with(self, bucket: Bucket | None, config: Config) -> Prepared:
        return catalog.prepare(config.dataset.name, config.dataset.knobs, config.split, self.data_dir, bucket)
