"""From what a user hands to `open_loader` to the configuration of the real job."""

import json
import os
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from loaderbench.config.expand import config_from_keys, options_from_keys
from loaderbench.config.groups import Groups
from loaderbench.config.overrides import DEFAULT, parse
from loaderbench.datasets import catalog
from loaderbench.errors import UsageError
from loaderbench.results.columns import COLUMNS
from loaderbench.settings import Config, RunOptions
from loaderbench.storage.stores import Sources

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

# These keys shaped a measurement but not its loader. The ranks and GPUs are those of the user's job.
_NOT_THE_LOADER = ("model", "protocol", "network", "barrier", "ranks", "gpus", "cache")
_PROBED_SAMPLES = 16


class TrainingConfig:
    """A saved or typed configuration with its overrides, and without what only served a benchmark."""

    def __init__(
        self,
        source: ConfigSource,
        overrides: Mapping[str, Any] | Sequence[str],
        data_dir: str | os.PathLike[str] | None,
    ) -> None:
        self._groups = groups = Groups()
        given = _read(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else source
        self._overrides = _parsed(overrides, groups)
        self._saved = _loader_keys(given, groups)
        self._keys = _overridden(self._saved, self._overrides, groups)
        if data_dir:
            self._keys["data_dir"] = os.fspath(data_dir)
        elif given is not source and "data_dir" in self._keys.keys() - self._overrides.keys():
            self._drop_foreign_data_dir()
        was_measured = "protocol" in given  # as in a trial's record, its row, or a best.yaml that copies them
        if was_measured and "dataset.samples" not in self._overrides:
            self._use_all_samples()
        # A file's or a measurement's `gpus` tells of the host that was benchmarked.
        typed = given if given is source and not was_measured else {}
        self.wants_cpu = {**typed, **self._overrides}.get("gpus") == 0

    def for_job(self, ranks: int, has_gpu: bool) -> tuple[Config, RunOptions]:
        keys = self._keys | {"ranks": ranks, "gpus": ranks * has_gpu}
        if not has_gpu:
            keys.pop("device_prefetch", None)
        return config_from_keys(keys, self._groups), options_from_keys(keys, self._groups)

    def require_held_out(self, config: Config, sources: Sources) -> None:
        """Refuse to validate on the training samples, which is what data without a validation split would give."""
        trained_on = (self._saved.get("phase") != "eval" and self._saved.get("dataset.split")) or "train"
        is_other_data = self._keys.get("dataset.path") != self._saved.get("dataset.path")
        if config.phase != "eval" or is_other_data or self._keys.get("dataset.split") == trained_on:
            return
        if catalog.is_generated(config.dataset.name) or not config.dataset.knobs.get("path"):
            return  # ours, and those that we download, have both splits
        training = replace(config, phase="train").with_keys({"dataset.split": trained_on})
        if _are_same_samples(config, training, sources):
            raise UsageError(
                f"{config.dataset.knobs['path']} has no held-out split, so phase=eval would deliver the training "
                "samples: put a `val` split beside `train`, or name one in overrides with dataset.split or "
                f"dataset.path (dataset.split={trained_on} evaluates on the training samples)."
            )

    def _drop_foreign_data_dir(self) -> None:
        """A file from another host may name a folder that cannot exist here."""
        try:
            Path(str(self._keys["data_dir"])).expanduser().mkdir(parents=True, exist_ok=True)
        except OSError as error:
            text = f"Cannot make the file's data_dir, {self._keys.pop('data_dir')} ({error.strerror})"
            warnings.warn(f"{text}, so the data is prepared in the user's cache folder.", stacklevel=4)

    def _use_all_samples(self) -> None:
        """On real data `dataset.samples` only made the benchmark quicker. Generated data is defined by it."""
        if catalog.is_generated(self._keys.get("dataset", self._groups.defaults["dataset"])):
            return
        if samples := self._keys.pop("dataset.samples", None):
            text = f"The benchmark read only dataset.samples={int(samples)}, but this loader delivers all the data"
            warnings.warn(f"{text}: to keep that limit, give it in overrides.", stacklevel=4)


def _are_same_samples(config: Config, other: Config, sources: Sources) -> bool:
    """Judged by a few samples where there are that many, so that the other split need not be copied."""

    def fingerprint(of: Config, samples: int | None) -> str | None:
        try:
            return sources.prepare(of.with_keys({"dataset.samples": samples})).manifest.fingerprint
        except UsageError:  # it has fewer samples, or no such split
            return None

    samples = _PROBED_SAMPLES if fingerprint(config, _PROBED_SAMPLES) else config.dataset.knobs["samples"]
    return fingerprint(config, samples) == fingerprint(other, samples)


def _loader_keys(config: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    keys = {}
    for key, value in config.items():
        if _is_result(key, groups) or str(key).partition(".")[0] in _NOT_THE_LOADER or _is_missing(value):
            continue
        keys[str(key).lstrip("+")] = value.item() if isinstance(value, np.generic) else value
    if isinstance(keys.get("filter"), str) and keys["filter"].startswith('["'):  # as trials.csv has it
        keys["filter"] = json.loads(keys["filter"])
    if keys.get("loader") == "custom":  # its results have "custom" for these, which is no option to choose
        keys = {key: value for key, value in keys.items() if key not in ("dataset", "transform", "decoder")}
    return keys


def _parsed(overrides: Mapping[str, Any] | Sequence[str], groups: Groups) -> Mapping[str, Any]:
    """As a mapping, in which None stands for a key's default."""
    if not isinstance(overrides, Mapping):
        typed = parse(shlex.split(overrides) if isinstance(overrides, str) else overrides, True, groups.options)
        if several := [key for key, values in typed.items() if values[1:]]:
            raise UsageError(f"open_loader opens one loader: give {several[0]} one value.")
        overrides = {key: None if value is DEFAULT else value for key, (value,) in typed.items()}
    if results := [key for key in overrides if _is_result(key, groups)]:
        raise UsageError(f"{results[0]} is a column of the results, not a key that overrides can set.")
    return overrides


def _overridden(saved: dict[str, Any], overrides: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    """A replaced choice takes along its knobs, and the saved keys that followed from it."""
    changed = {key for key, value in overrides.items() if value != saved.get(key, groups.defaults.get(key))}
    if "phase" in changed:  # or it would validate on the training split, or train in stored order
        changed |= {"dataset.split", *(["shuffle", "rect", "sharding"] if saved.get("phase") == "eval" else [])}
    if saved.get("decoder") == "native" and changed & {"loader", "transform", "dataset"}:
        changed.add("decoder")
    if "storage" in changed:
        changed.add("loader.streaming")
    kept = {key: value for key, value in saved.items() if not {key, key.partition(".")[0]} & changed}
    return kept | _loader_keys(overrides, groups)


def _is_result(key: str, groups: Groups) -> bool:
    return key in COLUMNS and key not in groups.defaults


def _is_missing(value: Any) -> bool:
    """None, NaN or NA. It does not import pandas, which does not run on the old numpy in Hub's environment."""
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    return bool(is_nan or value is None or value is getattr(sys.modules.get("pandas"), "NA", None))


def _read(file: Path) -> Mapping[str, Any]:
    try:
        text = file.read_text(encoding="utf-8-sig")
        saved = json.loads(text) if file.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the configuration {file}: {' '.join(str(error).split())}") from None
    if not isinstance(saved, dict) or not isinstance(saved.get("config", saved), dict):
        raise UsageError(f"{file} must hold keys and their values.")
    if saved.get("filter") is not None and file.suffix != ".json":
        saved["filter"] = yaml.load(text, yaml.BaseLoader)["filter"]  # or the class 010 would be 8
    return dict(saved.get("config", saved))
