"""The loader that a trial measured, for a user's own training loop."""

import json
import os
import shlex
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
import yaml

from loaderbench.api import ddp
from loaderbench.config.expand import config_from_keys, options_from_keys
from loaderbench.config.groups import Groups
from loaderbench.config.overrides import DEFAULT, parse
from loaderbench.datasets.modality import find_modality
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Work
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import Package, Spec
from loaderbench.loaders.registry import Custom
from loaderbench.models.transfer import Stage, copier
from loaderbench.ranks.communicator import Communicator
from loaderbench.results.columns import COLUMNS
from loaderbench.settings import RunOptions
from loaderbench.storage.stores import Stores
from loaderbench.sweep.host import Host
from loaderbench.sweep.plan import Plan, RefusedPlan, plan_all
from loaderbench.sweep.runner import Runner
from loaderbench.sweep.support import adapter_of
from loaderbench.trial import environment as allocator
from loaderbench.trial import opening
from loaderbench.trial.job import Outcome, Samples

# What shaped the measurement but not the loader. The ranks are those of the caller's own process group.
_NOT_THE_LOADER = ("model", "protocol", "network", "barrier", "ranks", "gpus", "cache")


class Loader:
    """Iterate it once per epoch. `close` ends its workers, removes its caches and stops a MinIO started for it.

    `classes` names the labels in order. It is None for a custom loader that does not name them.
    """

    def __init__(self, opened: ddp.Opened, cleanup: ExitStack) -> None:
        self._opened: ddp.Opened | None = opened
        self._length, self.classes = opened.length, opened.classes
        self._finalizer = weakref.finalize(self, _close_in, os.getpid(), cleanup)

    def __iter__(self) -> Iterator[Any]:
        yield from self._open().batches

    @property
    def epoch(self) -> int:
        """The one that is under way, or else the next. They count from 0."""
        return self._open().resumable.epoch

    def set_epoch(self, epoch: int) -> None:
        """The next iteration is that epoch: from its start, unless a place within it has just been loaded."""
        if not isinstance(epoch, Integral) or epoch < 0:
            raise UsageError(f"set_epoch takes a whole number from 0 on, not {epoch!r}.")
        self._open().resumable.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. Batches that were only prefetched do not count."""
        return self._open().resumable.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next iteration delivers the rest of the saved epoch, or all of it, with a warning, if it cannot."""
        self._open().resumable.load_state_dict(state)

    def __len__(self) -> int:
        """The batches of a whole epoch on this rank."""
        if self._length is None:
            raise TypeError("This library makes its batches as it streams, so their number is not known beforehand.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._opened = None
        self._finalizer()

    def _open(self) -> ddp.Opened:
        if self._opened is None:
            raise UsageError("This loader is closed.")
        return self._opened


def open_loader(
    config: str | os.PathLike[str] | Mapping[str, Any],
    data_dir: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
) -> Loader:
    """Open a configuration's loader in this process, preparing its data if need be.

    `config` is a trial's record (`trials/ID.json`), a YAML file of keys such as `best.yaml`, a row of `load_results`,
    or a mapping such as `{"loader": "webdataset", "workers": 4}`. If torch.distributed is set up, the loader delivers
    this rank's share. In training every rank gets the same number of batches: an epoch ends when the first rank runs
    dry, and a warning counts what that drops. Every rank must then open the loader, and iterate it, together.

    `overrides` replace keys, as a mapping or as the command line has them: `{"phase": "eval"}` or `["phase=eval"]`
    gives the validation loader.
    """
    groups = Groups()
    keys = _overridden(_keys(config, groups), overrides or {}, groups)
    keys |= {"data_dir": os.fspath(data_dir)} if data_dir else {}
    chosen, options = config_from_keys(keys, groups), options_from_keys(keys, groups)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
    basic = opening.basic_spec(chosen, rank, size, chosen.seed, device)
    (plan,) = plan_all([replace(chosen, ranks=size)], options.data_dir)
    if chosen.allocator:
        _warn_of_unset("Trials run allocator=retain", allocator.ENVIRONMENT, stacklevel=3)
    with ExitStack() as cleanup:
        if isinstance(plan, RefusedPlan) and plan.samples is None and (chosen.normalize or chosen.reduced_decode):
            raise UsageError(plan.refusal.message)
        if plan.samples is None:
            own = Custom().open(basic)
            cleanup.callback(getattr(own, "close", lambda: None))
            opened = ddp.evened_custom(own, chosen, basic)
        else:
            opened = _open_library(plan, plan.samples, options, basic, cleanup)
        return Loader(opened, cleanup.pop_all())


def _keys(config: str | os.PathLike[str] | Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    if isinstance(config, str | os.PathLike):
        config = _read(Path(config).expanduser())
    keys = {}
    for key, value in config.items():
        is_result = key in COLUMNS and key not in groups.defaults
        if is_result or str(key).partition(".")[0] in _NOT_THE_LOADER or _is_missing(value):
            continue
        keys[str(key).lstrip("+")] = value.item() if isinstance(value, np.generic) else value
    if isinstance(keys.get("filter"), str) and keys["filter"].startswith('["'):  # as trials.csv has it
        keys["filter"] = json.loads(keys["filter"])
    if keys.get("loader") == "custom":  # these say "custom" only to show that they are not ours
        keys = {key: value for key, value in keys.items() if key not in ("dataset", "transform", "decoder")}
    return keys


def _overridden(saved: dict[str, Any], overrides: Mapping[str, Any] | Sequence[str], groups: Groups) -> dict[str, Any]:
    """None is a key's default. What belonged to a replaced choice goes with it."""
    if not isinstance(overrides, Mapping):
        typed = parse(shlex.split(overrides) if isinstance(overrides, str) else overrides, True, groups.options)
        if several := [key for key, values in typed.items() if values[1:]]:
            raise UsageError(f"open_loader opens one loader: give {several[0]} one value.")
        overrides = {key: None if value is DEFAULT else value for key, (value,) in typed.items()}
    if results := [key for key in overrides if key in COLUMNS and key not in groups.defaults]:
        raise UsageError(f"{results[0]} is a column of the results, not a key that overrides can set.")
    changed = {key for key, value in overrides.items() if value != saved.get(key, groups.defaults.get(key))}
    if "phase" in changed:  # or it would validate on the training split, or train in stored order
        changed |= {"dataset.split", *(["shuffle", "rect", "sharding"] if saved.get("phase") == "eval" else [])}
    kept = {key: value for key, value in saved.items() if not {key, key.partition(".")[0]} & changed}
    return kept | _keys(overrides, groups)


def _is_missing(value: Any) -> bool:
    """Without importing pandas, which does not run on the old numpy in Hub's environment."""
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


def _open_library(plan: Plan, samples: Samples, options: RunOptions, basic: Spec, cleanup: ExitStack) -> ddp.Opened:
    if isinstance(plan, RefusedPlan):
        raise UsageError(plan.refusal.message)
    config, adapter = plan.config, adapter_of(plan.config)
    if Path(plan.installation.python).parent != Path(sys.executable).parent:
        raise UsageError(
            f"{config.loader.name} has an environment of its own: run this with {plan.installation.python}."
        )
    with Host() as host:
        stores = cleanup.enter_context(Stores(options.data_dir, for_training=True))
        staged = Runner(host, stores, options, Communicator()).stage_samples(plan, samples)
    if isinstance(staged, Outcome):
        raise UsageError(staged.message)
    _warn_of_environment(config.loader.name, adapter.package)
    opened = ddp.open_evened(adapter, config, staged.data, basic, cleanup)
    if not (config.normalize or config.device_prefetch):
        return opened
    manifest = Prepared.open(samples.folder).manifest
    work = find_modality(manifest.schema.modality).work(config, manifest)
    copy = copier(torch.device(basic.device), bool(config.device_prefetch) and basic.device != "cpu")
    return opened._replace(batches=_Finished(opened.batches, work, copy))


@dataclass(frozen=True)
class _Finished:
    """The payload as a trial's step got it: on the device, and never as raw bytes."""

    batches: Iterable[Any]
    work: Work
    copy: Stage

    def __iter__(self) -> Iterator[Any]:
        name = self.work.schema.payload.name
        for batch in self.batches:
            yield self.work.finish({**batch, name: self.copy(batch[name])})


def _warn_of_environment(name: str, package: Package) -> None:
    _warn_of_unset(f"Trials run {name}", package.environment, stacklevel=5)
    if package.calls_home:
        warnings.warn(f"{name} reports to its makers, which trials prevent and open_loader cannot.", stacklevel=4)


def _warn_of_unset(what: str, environment: Mapping[str, str], stacklevel: int) -> None:
    """A trial sets these for its own processes. This process is the user's."""
    if unset := [f"{key}={value}" for key, value in environment.items() if os.environ.get(key) != value]:
        text = f"{what} with {' '.join(unset)}, and this process does not: set that first."
        warnings.warn(text, stacklevel=stacklevel)


def _close_in(pid: int, cleanup: ExitStack) -> None:
    if os.getpid() == pid:  # a forked worker has a copy of the loader, and must leave the original's things alone
        cleanup.close()
