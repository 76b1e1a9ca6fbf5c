"""What the knobs of `storage` and `network` mean together."""

import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from loaderbench.datasets.sources import patterns
from loaderbench.datasets.sources.bucket import BUCKET_NAME, bucket_and_key
from loaderbench.datasets.sources.tree import is_url
from loaderbench.errors import UsageError
from loaderbench.settings import Choice, Config
from loaderbench.storage.relay import Shape
from loaderbench.storage.secrets import scrub

OWN_BUCKET = "loaderbench"
_ACCESS_KNOBS = ("endpoint", "profile", "region", "anonymous", "requester_pays")


@dataclass(frozen=True)
class Store:
    """An object store, and the place in it that is ours to write, unless it `is_source`."""

    name: str
    bucket: str
    prefix: str  # empty, or ends in a slash
    endpoint: str | None
    profile: str | None
    region: str | None
    is_source: bool = False  # it holds the user's data, and is only read
    anonymous: bool = False
    requester_pays: bool = False

    @property
    def is_ours(self) -> bool:
        """Whether it is the MinIO that loaderbench starts."""
        return self.name == "minio" and self.endpoint is None

    @property
    def may_create_bucket(self) -> bool:
        is_default = (self.name, self.bucket, self.prefix) == ("minio", OWN_BUCKET, "")
        return self.is_ours or (is_default and not self.is_source)

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"


def where_trials_read(storage: Choice, dataset: Choice) -> Choice:
    """A row's `storage` is where its trial read from, whichever option gave the access to `dataset.path`."""
    if not is_url(dataset.knobs.get("path") or ""):
        return Choice("local") if storage.name == "local" else storage
    access = {knob: storage.knobs.get(knob) for knob in _ACCESS_KNOBS}
    if dataset.knobs.get("in_place"):
        name = "s3" if storage.name == "local" else storage.name
        return Choice(name, {"url": None, **access, "count": storage.knobs.get("count", True)})
    # A server that has the user's data is written to only at a `storage.url`.
    is_ours = storage.name == "minio" and not access["endpoint"]
    return storage if is_ours or storage.knobs.get("url") else Choice("local", access)


def read_source(config: Config) -> Store | None:
    """The store that has `dataset.path`, if that is in one."""
    if not is_url(path := config.dataset.knobs.get("path") or ""):
        return None
    bucket, key = bucket_and_key(path)
    name = "minio" if config.storage.name == "minio" and config.storage.knobs.get("endpoint") else "s3"
    store = read_store(Choice(name, {**config.storage.knobs, "url": f"s3://{bucket}"}))
    assert store is not None
    folder = patterns.fixed_folder(key) if patterns.is_pattern(key) else key
    return replace(store, prefix=f"{folder}/".removeprefix("/"), is_source=True)


def store_of_trials(config: Config) -> Store | None:
    """None for the local disk."""
    source = read_source(config)
    if config.in_place:
        return source
    store = read_store(config.storage)
    # With a source, these two knobs describe its bucket, and not the one that we upload to.
    return replace(store, anonymous=False, requester_pays=False) if source and store else store


def read_store(storage: Choice) -> Store | None:
    """None for the local disk."""
    if storage.name == "local":
        return None
    url, endpoint, profile, region = (
        storage.knobs.get(knob) or None for knob in ("url", "endpoint", "profile", "region")
    )
    if url is None and storage.name != "minio":
        raise UsageError(
            f"storage={storage.name} needs a place to write to: add storage.url=s3://bucket/prefix. To read data that "
            "is in a bucket already, use dataset.path=s3://bucket/prefix."
        )
    place = re.fullmatch(rf"s3://({BUCKET_NAME})(/.*)?", url or f"s3://{OWN_BUCKET}")
    parts = [part for part in (place[2] or "").split("/") if part] if place else []
    if place is None or {".", ".."} & set(parts):
        raise UsageError(scrub(f"storage.url must look like s3://bucket/prefix, not {url!r}."))
    if region is not None and not re.fullmatch(r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*", region):
        raise UsageError(f"storage.region must look like us-east-1, not {region!r}.")
    prefix = "".join(f"{part}/" for part in parts)
    anonymous, pays = (bool(storage.knobs.get(knob)) for knob in ("anonymous", "requester_pays"))
    if anonymous and pays:
        raise UsageError("A requester-pays bucket must know whom to bill: leave out storage.anonymous.")
    endpoint = endpoint and _endpoint(endpoint)
    return Store(storage.name, place[1], prefix, endpoint, profile, region, anonymous=anonymous, requester_pays=pays)


def read_shape(network: Choice) -> Shape | None:
    """None for a direct link."""
    if network.name == "direct":
        return None
    rtt, jitter, least = (float(network.knobs.get(knob) or 0) for knob in ("rtt_ms", "jitter_ms", "min_ms"))
    if rtt < least or (jitter and rtt == least):
        raise UsageError(
            f"A round trip of {rtt:g} ± {jitter:g} ms cannot have a minimum of {least:g} ms: "
            "set network.rtt_ms above network.min_ms."
        )
    return Shape(rtt, jitter, least, network.knobs.get("mbps"))


def _endpoint(endpoint: str) -> str:
    try:
        parts = urlsplit(endpoint)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"\w+://[\w.:\[\]-]+/?", endpoint):
        raise UsageError(scrub(f"storage.endpoint must look like http://host:9000, not {endpoint!r}."))
    return f"{parts.scheme}://{parts.netloc}"
