"""How a configuration's keys bear on each other."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from loaderbench.config.schema import NULL_MEANS
from loaderbench.datasets import catalog
from loaderbench.datasets.modality import ANY_DATA_MODELS, find_modality
from loaderbench.errors import UsageError
from loaderbench.loaders.registry import find_adapter
from loaderbench.loaders.setup import cuda
from loaderbench.ranks.communicator import torchrun_size
from loaderbench.settings import Choice, Config
from loaderbench.storage.settings import where_trials_read
from loaderbench.storage.stores import check_storage

log = logging.getLogger(__name__)


def normalised(keys: dict[str, Any], has_gpus: bool | None = None) -> Config:
    """Fill in what depends on other keys, and clear what has no effect, so that equal measurements get one id.

    `has_gpus` is given where the trials run on other hosts.
    """
    ranks = keys["ranks"] or torchrun_size()
    if keys["gpus"] is None:
        keys["gpus"] = (ranks or 1) if (_can_use_gpus() if has_gpus is None else has_gpus) else 0
    keys["ranks"] = ranks or max(keys["gpus"], 1)
    if keys["phase"] == "eval":
        keys["shuffle"] = False
    if keys["phase"] == "eval" or keys["ranks"] == 1:
        keys["barrier"] = Choice("bsp")
    if keys["loader"].name == "custom":  # it brings its own data, decoder and transforms
        keys |= {"dataset": Choice("custom"), "transform": Choice("custom"), "decoder": "custom"}
    elif modality := catalog.modality_of(keys["dataset"].name):  # the defaults, which are for images, stand for its own
        if "native" not in modality.decoders and keys["decoder"] in (None, "pil"):
            keys["decoder"] = modality.decoders[0]
        keys["transform"] = Choice(modality.transforms[0]) if keys["transform"].name == "paper" else keys["transform"]
    else:
        keys["decoder"] = keys["decoder"] or "pil"
    if keys["dataset"].knobs.get("in_place") is False:
        keys["dataset"] = Choice(keys["dataset"].name, {**keys["dataset"].knobs, "in_place": None})
    keys["storage"] = where_trials_read(keys["storage"], keys["dataset"])
    if keys["storage"].name == "local":
        keys["network"] = Choice("direct")
    keys["bucketing"] = (keys["bucketing"] and not keys["dataset"].knobs.get("packing")) or None
    config = Config(**keys)
    adapter = find_adapter(config.loader.name, config.loader.knobs.get("adapter"))
    config = config.with_keys({"decoder": config.decoder or "pil", **adapter.normalise(config.keys())})
    return config.with_keys({key: None for key, value in config.keys().items() if (key, value) in NULL_MEANS.items()})


@cache
def _can_use_gpus() -> bool:
    if obstacle := cuda.torch_obstacle():
        log.warning("The GPUs here are left unused. %s", obstacle)
    return cuda.driver() is not None and not obstacle


def check(config: Config) -> None:
    """All that can be refused without reading any data."""
    if config.gpus not in (0, config.ranks):
        raise UsageError(f"gpus={config.gpus} does not fit ranks={config.ranks}: a rank has one GPU, or set gpus=0.")
    if torchrun_size() not in (None, config.ranks):
        raise UsageError(f"torchrun started {torchrun_size()} ranks, so ranks={config.ranks} cannot be run.")
    if config.phase == "train" and (config.rect or config.sharding == "rank0"):
        raise UsageError(f"{'rect=true' if config.rect else 'sharding=rank0'} is for validation: add phase=eval.")
    if config.rect and config.transform.name == "custom":
        raise UsageError(
            "rect=true resizes and pads the images itself, so it cannot follow a custom transform or loader."
        )
    check_storage(config)
    if config.loader.name != "custom":
        catalog.check(config.dataset.name, config.dataset.knobs)
        if modality := catalog.modality_of(config.dataset.name):
            modality.check_choices(config)
        _check_knobs(config.loader)
        if config.filter == "paper":
            catalog.paper_classes(config.dataset.name)
    elif config.bucketing or config.model.name not in (*ANY_DATA_MODELS, *find_modality("image").models):
        choice = "bucketing=true" if config.bucketing else f"model={config.model.name}"
        raise UsageError(f"{choice} needs the batches of one of our datasets, so it cannot follow a custom loader.")
    elif bool(config.loader.knobs.get("units")) != bool(config.loader.knobs.get("unit")):
        raise UsageError(
            "Give both loader.units=file.py:function, which counts them, and loader.unit=tokens or the like."
        )


def _check_knobs(loader: Choice) -> None:
    adapter = find_adapter(loader.name, loader.knobs.get("adapter"))
    for knob in adapter.positive_knobs:
        if loader.knobs[knob] <= 0:
            raise UsageError(f"loader.{knob} must be above 0.")
    adapter.check(loader.knobs)


def for_verifying(configs: Sequence[Config]) -> list[Config]:
    """`verify` reads two epochs with no model, so configurations that differ only in those are one."""
    same = [
        replace(config, model=Choice("none"), barrier=Choice("bsp"), protocol=Choice("epochs", {"epochs": 2}))
        for config in configs
    ]
    return list({config.id: config for config in same}.values())
