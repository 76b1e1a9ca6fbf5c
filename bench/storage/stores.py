"""Puts prepared data where a configuration wants it, and links each trial to it."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from loaderbench.datasets import catalog
from loaderbench.datasets.cache import digest
from loaderbench.datasets.location import Location, Origin, S3Access, users_proxy
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.sources.bucket import Bucket
from loaderbench.errors import UsageError
from loaderbench.ranks.communicator import torchrun_size
from loaderbench.settings import Config
from loaderbench.storage.access import Credentials, StorageError, explained, given_keys
from loaderbench.storage.counters import ByteCounter, count_disk_reads, count_received, interface_to
from loaderbench.storage.link import Link, Proxy
from loaderbench.storage.minio import Server
from loaderbench.storage.pagecache import Pages, require_eviction
from loaderbench.storage.relay import Shape
from loaderbench.storage.settings import Store, read_shape, read_source, store_of_trials
from loaderbench.storage.upload import confirm_upload, open_bucket, upload

__all__ = ["Link", "Sources", "StorageError", "Stores", "check_storage"]

log = logging.getLogger(__name__)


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
        """Each trial is given keys that are fixed. A loader `for_training` is given the means to renew them."""
        self.data_dir, self.for_training = data_dir, for_training
        self._server: Server | None = None
        self._credentials: dict[Store, Credentials] = {}
        self._copies: dict[tuple[Store, Path], str] = {}
        self._wrong_keys: dict[Store, str] = {}
        self._unknown_files: dict[Store, list[str]] = {}
        self._pages: dict[Path, Pages] = {}
        self._built: dict[Path, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_server()

    def place(self, config: Config, folder: Path, origin: Origin | None = None) -> Location:
        """Where the folder's contents, or its `origin`, can be read. It uploads what is missing."""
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
                access = access if store.is_ours else self._their_access(store)  # an upload may take hours
        except StorageError as error:
            if store.is_ours and self._server and (death := self._server.death()):
                raise StorageError(f"The MinIO server died during the upload ({death}).") from None
            # Trying a wrong key again may lock an account. Other errors may be passing, so they are not remembered.
            if error.is_wrong_key:
                self._wrong_keys[store] = str(error)
            self._credentials.pop(store, None)  # the user may sign in again meanwhile
            raise
        return Location(f"s3://{store.bucket}/{self._copies[store, folder]}", access)

    @contextmanager
    def link(self, config: Config, folder: Path, location: Location) -> Iterator[Link]:
        """Around one trial: sets the cache's state, renews the keys, and counts what comes from the store."""
        store, shape = store_of_trials(config), read_shape(config.network)
        server = self._server if store and store.is_ours else None
        link = Link(location, config.cache, server=server, shape=shape)
        with ExitStack() as stack:
            if store is None:
                link.cached_share = self._set_cache(config.cache, folder, config.in_place)
                link.disk = count_disk_reads(Path(location.root)) if config.cache == "cold" else None
            elif server:
                link.cached_share = self._set_cache(config.cache, server.objects / location.root.removeprefix("s3://"))
            if store and location.s3:
                access = self._credentials[store].access_for_trial() if store in self._credentials else location.s3
                link.have_keys_expired = partial(_have_expired, store, access)
                link.proxy = _proxy(config, access, shape)
                link.interface = None if link.proxy else _interface_counter(config, access)
                endpoint = link.proxy.endpoint if link.proxy else access.endpoint
                link.location = replace(location, s3=replace(access, endpoint=endpoint))
            for opened in filter(None, [link.disk, link.proxy, link.interface]):
                stack.callback(opened.close)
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
            credentials.region, unknown_files = open_bucket(store, credentials.access())
            self._unknown_files.setdefault(store, unknown_files)
            self._credentials[store] = credentials
        credentials = self._credentials[store]
        access = credentials.lasting_access() if self.for_training else credentials.access()
        if self.for_training and access.token and not access.renews:
            log.warning(
                "The keys for %s are temporary and cannot be renewed, so reading fails when they expire: "
                "use a role, SSO or a credential_process, through storage.profile.",
                store.url,
                extra={"once": True},
            )
        return access

    def _confirm(self, store: Store, nbytes: int) -> None:
        if unknown_files := self._unknown_files.get(store):
            confirm_upload(store, unknown_files, nbytes, may_ask=not self.for_training)
            self._unknown_files[store] = []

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


def _proxy(config: Config, access: S3Access, shape: Shape | None) -> Proxy | None:
    if shape and access.addressing_style == "virtual":
        raise StorageError(
            f"network={config.network.name} needs path-style addressing, and the profile's is virtual: "
            "change its addressing_style, or use network=direct."
        )
    is_wanted = shape or config.storage.knobs.get("count", True)
    if access.endpoint and is_wanted and access.is_path_style and _can_relay(access.endpoint):
        return Proxy(access.endpoint, shape or Shape(), config.seed)
    return None


def _can_relay(endpoint: str | None) -> bool:
    """Our proxy cannot stand before TLS, nor reach a store that only the user's own proxy can."""
    return endpoint is not None and endpoint.startswith("http://") and not users_proxy(endpoint)


def _interface_counter(config: Config, access: S3Access) -> ByteCounter | None:
    """None where the interface would count other bytes too, or another rank of this host counts them."""
    url, size = min(access.urls()), torchrun_size()
    if size and os.environ.get("LOCAL_RANK", "0") != "0":
        return None
    has_gradients = config.ranks > 1 and config.model.name not in ("none", "emulated")
    spans_hosts = size and size > int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not (interface := interface_to(users_proxy(url) or url)):
        return None
    if has_gradients and (spans_hosts or interface == interface_to("http://127.0.0.1")):
        return None
    return count_received(interface)


def _have_expired(store: Store, access: S3Access) -> bool:
    """Asks the store, since libraries report expired keys in many ways, or hang."""
    try:
        if access.token:
            open_bucket(store, access)
    except StorageError as error:
        return error.code in ("ExpiredToken", "InvalidAccessKeyId", "InvalidToken", "InvalidTokenId")
    return False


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
            with explained(store, (bucket := self._buckets[store]).access):
                data = self._with(bucket, config)
                if origin := data.manifest.origin:  # objects may have been archived since they were indexed
                    keys = origin.shards or map(data.manifest.key, range(len(data)))
                    bucket.require_readable(f"{origin.root}/{key}" for key in keys)
                return data
        except StorageError as error:
            raise UsageError(str(error)) from None

    def _with(self, bucket: Bucket | None, config: Config) -> Prepared:
        return catalog.prepare(config.dataset.name, config.dataset.knobs, config.split, self.data_dir, bucket)
