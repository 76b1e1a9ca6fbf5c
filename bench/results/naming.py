"""Configurations and changes in words. Defaults are left out, and so are knobs that have one value throughout."""

import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from loaderbench.formatting import as_typed, counted, percent_change
from loaderbench.results.grouping import LOADER, ConfigKeys, Configuration, frozen, only, without
from loaderbench.results.statistics import Interval

_DEFAULTS = {
    "command": "run",
    "filter": "none",
    "network": "direct",
    "transform": "paper",
    "decoder": "pil",
    "phase": "train",
    "sharding": "auto",
    "rect": False,
    "barrier": "bsp",
    "cache": "warm",
    "shuffle": True,
    "seed": 0,
}
_OWN_DECODERS = ("custom", "none", "soundfile", "pyav")  # the defaults for other data than images
_ORDER = (
    *("dataset", "dataset.path", "dataset.samples", "dataset_fingerprint", "filter", "model"),
    *("loader", "loader_version", "workers", "batch_size", "others"),
    *("ranks", "storage", "network", "protocol", "timed_as", "machine_id"),
)
_UNITS = {
    "dataset.samples": "images",
    "dataset.image_size": "px",
    "dataset.short_side": "px short side",
    "model.step_ms": "ms step",
}
_SAMPLES = {"tokens": "documents", "audio_s": "recordings", "frames": "clips"}  # by the data's unit
_ALWAYS_NAMED = (*_UNITS, "dataset.path", "model.factory", "loader.factory", "transform.factory")
_STORAGE = {"local": "local disk", "minio": "MinIO", "s3": "S3"}
_TIMED_AS = {"steady": "steady window", "epochs": "whole epochs", "cutoff": "cutoff"}


class ConfigNames:
    """Knows a set of configurations, so as to say just enough to tell them apart."""

    def __init__(self, configurations: Sequence[Configuration]) -> None:
        knobs = {key for configuration in configurations for key in configuration.keys if "." in key}
        self._values: dict[tuple[str, Hashable], set[Any]] = defaultdict(set)
        for configuration in configurations:
            for key, value in (dict.fromkeys(knobs) | dict(configuration.keys)).items():  # unset is a value too
                self._values[key, _scope(key, configuration.keys)].add(value)

    def describe(self, keys: ConfigKeys, hide: Iterable[str] = ()) -> str:
        """Any of a configuration's keys, such as its workload's, except those to `hide` and their knobs."""
        return ", ".join(self.phrases(keys, hide))

    def phrases(self, keys: ConfigKeys, hide: Iterable[str] = ()) -> list[str]:
        shown = sorted(without(keys, hide), key=_place)
        return [phrase for key in shown for phrase in self._phrase(key, keys)]

    def loader(self, keys: ConfigKeys) -> str:
        """The library's name, with the version and knobs that set it apart from others of that name."""
        name, *details = self.phrases(only(keys, LOADER))
        return f"{name} ({', '.join(details)})" if details else name

    def unsaid(self) -> dict[str, list[str]]:
        """The knobs that had one value throughout, under the option that owns them."""
        options = defaultdict(list)
        for (key, option), values in self._values.items():
            if "." in key and key not in _ALWAYS_NAMED and len(values) == 1 and None not in values:
                group, _, knob = key.partition(".")
                options[f"{group}={option}"].append(f"{knob}={as_typed(*values)}")
        return {option: sorted(knobs) for option, knobs in sorted(options.items())}

    def _varies(self, key: str, keys: ConfigKeys) -> bool:
        return len(self._values.get((key, _scope(key, keys)), ())) > 1

    def _phrase(self, key: str, keys: ConfigKeys) -> Iterator[str]:
        value = keys[key]
        if (key in _DEFAULTS and value == _DEFAULTS[key]) or (key == "decoder" and value in _OWN_DECODERS):
            return
        if (key, value) == ("transform", "none") and "unit" in keys:  # which is the default for such data
            return
        if key == "unit":
            yield from [f"in {value}"] if brings_own_data(keys) else []
        elif key.partition(".")[0] in ("dataset", "transform", "storage") and brings_own_data(keys):
            yield from ["the loader's own data"] if key == "dataset" else []
        elif key in _ALWAYS_NAMED:
            yield self._always_named(key, keys)
        elif key in ("protocol", "gpus", "device") or "." in key or key.endswith(("_id", "_version", "_fingerprint")):
            yield from self._if_needed(key, keys)
        else:
            yield phrase_of(key, keys)

    def _always_named(self, key: str, keys: ConfigKeys) -> str:
        if key == "dataset.samples" and keys.get("unit") in _SAMPLES:
            return f"{as_typed(keys[key])} {_SAMPLES[keys['unit']]}"
        if key in _UNITS:
            return f"{as_typed(keys[key])} {_UNITS[key]}"
        others = self._values.get((key, _scope(key, keys)), set()) - {keys[key], None}
        name = PurePath(str(keys[key])).name
        return name if name and all(PurePath(str(other)).name != name for other in others) else str(keys[key])

    def _if_needed(self, key: str, keys: ConfigKeys) -> Iterator[str]:
        value = keys[key]
        if key == "protocol":
            if value != keys.get("timed_as") and keys.get("command") != "verify":
                yield f"protocol={value}"
        elif key in ("gpus", "device") or (key, keys.get("model")) == ("model.overlap", "emulated"):
            return  # said with the ranks, or with the model
        elif key == "dataset.in_place":
            yield from ["in place"] if value else []
        elif key == "dataset.packing" and value:
            yield "packed"
        elif self._varies(key, keys) and key != "dataset.packing":
            words = {"machine_id": "machine", "loader_version": "version", "dataset_fingerprint": "data"}
            if key in words:
                yield f"{words[key]} {value[:8] if key == 'dataset_fingerprint' else value}"
            else:
                yield f"{key.removeprefix('loader.').removeprefix('dataset.')}={as_typed(value)}"


def phrase_of(key: str, keys: ConfigKeys) -> str:
    value = keys[key]
    match key:
        case "loader":
            return str(value)
        case "dataset":
            return f"{value} dataset"
        case "filter":
            return f"filter {classes_of(value)}"
        case "model" if value == "emulated" and not keys.get("model.overlap"):
            return "emulated model that blocks"
        case "model":
            return {"none": "no model", "emulated": "emulated model", "custom": "custom model"}.get(value, str(value))
        case "workers":
            return counted(value, "worker")
        case "batch_size":
            return f"batch {value}"
        case "ranks":
            return _ranks(value, keys.get("gpus", 0))
        case "storage":
            return _STORAGE.get(value, str(value))
        case "network":
            return "direct link" if value == "direct" else f"simulated {value} link"
        case "timed_as":
            return _TIMED_AS.get(value, str(value))
        case "bucketing":
            return "bucketed"
        case "phase" if value == "eval":
            return "validation"
    return f"{key}={as_typed(value)}"


def change_in_words(ratio: Interval, with_interval: bool = False) -> str:
    """`+53%` for a finding. Otherwise no figure that noise could explain: `within 8%`, or `inconclusive`."""
    if ratio.is_finding and ratio.low and ratio.high:
        interval = f" ({percent_change(ratio.low)} to {percent_change(ratio.high)})"
        return percent_change(ratio.value) + interval * with_interval
    return f"within {reach_in_words([ratio])}" if ratio.is_near_one else "inconclusive"


def reach_in_words(ratios: Iterable[Interval]) -> str:
    """The largest difference that any of these ratios' intervals allows, rounded up."""
    return f"{max(1, math.ceil(100 * max(ratio.reach or 0 for ratio in ratios)))}%"


def brings_own_data(keys: ConfigKeys) -> bool:
    is_custom = "custom" in (keys.get("loader"), keys.get("dataset"))
    return "dataset_fingerprint" not in keys and ("timed_as" in keys or is_custom)


def classes_of(filter: str) -> str:
    try:
        names = json.loads(filter)
    except ValueError:
        return filter
    return f"[{', '.join(map(str, names))}]" if isinstance(names, list) else filter


def _ranks(ranks: int, gpus: int) -> str:
    if not gpus:
        return counted(ranks, "CPU rank")
    return counted(gpus, "GPU") if gpus == ranks else f"{counted(ranks, 'rank')} on {counted(gpus, 'GPU')}"


def _scope(key: str, keys: ConfigKeys) -> Hashable:
    """The group within which a key counts as varying. For a knob, that is the option that owns it."""
    if key == "dataset_fingerprint":
        return frozen(only(keys, ("dataset", "phase", "seed")))
    if key == "loader_version":
        return keys.get("loader"), keys.get("loader.factory")
    return keys.get(key.partition(".")[0]) if "." in key else None


@cache
def _place(key: str) -> tuple[int, int, str]:
    head = key.partition(".")[0]
    return _ORDER.index(head if head in _ORDER else "others"), _ORDER.index(key) if key in _ORDER else len(_ORDER), key
