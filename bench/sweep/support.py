"""Whether a library can run a configuration, and whether it is here, from its adapter's declarations."""

import sys

from loaderbench import user_code
from loaderbench.datasets import catalog
from loaderbench.datasets.location import Origin
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.modality import find_modality, missing_package
from loaderbench.datasets.schema import Schema
from loaderbench.datasets.sources.source import Forecast
from loaderbench.errors import Unavailable, Unsupported
from loaderbench.loaders.adapter import PLAIN_FILES, Adapter
from loaderbench.loaders.registry import Custom, find_adapter
from loaderbench.loaders.setup.environments import Installation, locate
from loaderbench.settings import Config
from loaderbench.storage.settings import read_source
from loaderbench.trial import environment

_COPY = "leave out dataset.in_place, and set dataset.samples to copy only a sample"
_LAYOUTS = {"files": ("files", "pytorch"), "tars": ("tars", "webdataset"), "parquet": ("Parquet", "huggingface")}


def adapter_of(config: Config) -> Adapter:
    return find_adapter(config.loader.name, config.loader.knobs.get("adapter"))


def reads_dataset(config: Config) -> bool:
    return not isinstance(adapter_of(config), Custom)


def dataset_forecast(config: Config) -> Forecast | None:
    """The dataset's size, where that is known before it is prepared."""
    return catalog.forecast(config.dataset.name, config.dataset.knobs, config.split) if reads_dataset(config) else None


def require(config: Config, schema: Schema | None, origin: Origin | None = None) -> None:
    """Raise `Unsupported` for the first thing that is asked for and cannot be done."""
    if config.barrier.name != "bsp" and config.model.name not in ("none", "emulated"):
        raise Unsupported(
            "A real model's all-reduce is itself BSP: a looser barrier needs model=emulated or model=none."
        )
    if config.barrier.name != "bsp" and config.protocol.name == "cutoff":
        raise Unsupported("protocol=cutoff counts steps that all ranks share, so it needs barrier=bsp.")
    can, is_ours, is_remote = adapter_of(config).supports, reads_dataset(config), config.storage.name != "local"
    who = config.loader.name if is_ours else "A custom loader brings its own data, so here it"
    sharding = config.sharding_among(config.ranks) if is_ours or config.sharding != "auto" else None
    lacked = can.lacks(schema) if schema else None
    needs = {
        "read from remote storage": (is_remote, can.remote),
        "read from local storage": (not is_remote, can.local),
        "start from a cold cache": (config.cache == "cold", is_ours),
        f"carry {lacked}": (lacked is not None, False),
        "filter by class": (config.filter != "none", can.filter is not None),
        "run on several ranks": (config.ranks > 1, can.ranks),
        "give an order by index, which rect=true needs": (config.rect, can.ordered),
        f"be given a rank's share, which {sharding} sharding needs": (sharding is not None, can.subsets),
    }
    for what, (is_asked, is_possible) in needs.items():
        if is_asked and not is_possible:
            raise Unsupported(f"{who} cannot {what}.")
    if origin:
        _require_layout(config, origin)


def require_optimisations(config: Config, manifest: Manifest | None) -> None:
    """An optimisation that cannot act is refused, or the stock recipe would be measured under its name."""
    _require_optimisations_of_host(config)
    asked = {
        "normalize=device": config.normalize,
        "reduced_decode=true": config.reduced_decode,
        "decoder=native": config.decoder == "native",
    }
    modality = find_modality(manifest.schema.modality) if manifest else None
    for optimisation in filter(asked.get, asked):
        if manifest is None or modality is None:
            raise Unsupported(
                f"A custom loader does its own decoding and transforms, so {optimisation} cannot act on it."
            )
        if optimisation not in modality.optimisations:
            raise Unsupported(f"There is no {optimisation} for {manifest.schema.modality} data.")
        if not adapter_of(config).supports.offers(optimisation):
            raise Unsupported(f"{config.loader.name} does not support {optimisation}.")
    if manifest and modality:
        modality.require_optimisations(config, manifest)


def _require_optimisations_of_host(config: Config) -> None:
    for key in ("device_prefetch", "model.cudnn_benchmark"):
        if config.keys().get(key) and not config.gpus:
            raise Unsupported(f"{key}=true would do nothing without a GPU.")
    if config.allocator and not environment.can_retain():
        raise Unsupported("allocator=retain sets glibc's thresholds, and this system has another C library.")


def require_in_place(config: Config) -> None:
    """Raise `Unsupported` for what rules out `dataset.in_place` with any library, before any data is read."""
    if not config.in_place:
        return
    is_in_bucket, storage = read_source(config) is not None, config.storage
    if storage.name != "local" and not is_in_bucket:
        raise Unsupported(
            f"In place nothing is uploaded, so data on a disk cannot be read from {storage.name}: {_COPY}."
        )
    if is_in_bucket and storage.name == "minio" and not storage.knobs["endpoint"]:
        raise Unsupported(
            "The MinIO that loaderbench starts does not have the data: set storage.endpoint, or storage=s3."
        )
    if config.rect:
        raise Unsupported(f"rect=true needs the size of every image, and in place few are read: {_COPY}.")


def _require_layout(config: Config, origin: Origin) -> None:
    adapter, (layout, readers) = adapter_of(config), _LAYOUTS[origin.layout]
    if origin.layout != ("files" if adapter.format == PLAIN_FILES else adapter.supports.in_place):
        raise Unsupported(f"{config.loader.name} cannot read {layout} in place, as {readers} can: {_COPY}.")
    if origin.obstacle:
        raise Unsupported(f"{config.loader.name} would misread these {layout} ({origin.obstacle}): {_COPY}.")


def installation(config: Config) -> Installation:
    if isinstance(adapter := adapter_of(config), Custom):
        references, further = adapter.code(config.loader.knobs)
        return Installation(sys.executable, user_code.source_hash(*references, further=further))
    if package := missing_package(config.decoder):
        raise Unavailable(f"{package} is not installed: run `pip install {package}`.")
    return locate(config.loader.name, adapter.package, config.loader.knobs.get("python"))
