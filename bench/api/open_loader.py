"""The loader that a trial measured, for a user's own training loop."""

import math
import os
import sys
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from loaderbench.api import ddp
from loaderbench.api.delivered import ResumedByIds
from loaderbench.api.training_config import ConfigSource, TrainingConfig
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import LoaderSpec, Package, Spec
from loaderbench.loaders.registry import Custom
from loaderbench.loaders.shared.torch_loader import EpochSampler
from loaderbench.models.transfer import BatchTransform, copier
from loaderbench.ranks.communicator import Communicator, torchrun_size
from loaderbench.settings import Config, RunOptions
from loaderbench.storage.stores import Sources, Stores
from loaderbench.sweep.plan import Plan, RefusedPlan, plan_all
from loaderbench.sweep.runner import Runner
from loaderbench.sweep.support import adapter_of
from loaderbench.timing.protocols import length_of
from loaderbench.trial import environment as allocator
from loaderbench.trial import opening
from loaderbench.trial.job import Data, Outcome, Samples
from loaderbench.trial.resumable import Resumable, ResumedByOwnState
from loaderbench.trial.server import Host


def open_loader(
    config: ConfigSource,
    data_dir: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | Sequence[str] | None = None,
    device: str | torch.device | None = None,
) -> "TrainingLoader":
    """Open a configuration's loader in this process, preparing its data if need be.

    If torch.distributed is set up, the loader delivers this rank's share. In training every rank gets the same number
    of batches, so every rank must open the loader, and iterate it, together.

    Args:
        config: A YAML file of keys such as `best.yaml`, a trial's record (`trials/ID.json`), a row of `load_results`,
            or a mapping such as `{"loader": "webdataset", "workers": 4}`.
        data_dir: Where prepared data is kept. By default the configuration's, or else the user's cache folder.
        overrides: Keys to replace, as a mapping or as the command line has them. `{"phase": "eval"}` or
            `["phase=eval"]` gives the validation loader.
        device: The device that the batches are for. By default the GPU that `torch.cuda.set_device` chose, or else
            the one that `LOCAL_RANK` names; the CPU if there is no GPU, or if you give the key `gpus=0`.

    Raises:
        UsageError: If the configuration cannot be opened here, or `phase=eval` finds no held-out split.
    """
    rank, ranks = _rank_and_size()
    asked = TrainingConfig(config, overrides or {}, data_dir)
    target = _device(device or ("cpu" if asked.wants_cpu else None), rank)
    chosen, options = asked.for_job(ranks, has_gpu=target.type == "cuda")
    basic = opening.basic_spec(chosen, rank, ranks, chosen.seed, str(target))
    sources = Sources(options.data_dir)
    (plan,) = plan_all([chosen], options.data_dir, sources)
    if chosen.allocator:
        _warn_of_unset("Trials run allocator=retain", allocator.ENVIRONMENT, stacklevel=3)
    if plan.samples is None:
        if isinstance(plan, RefusedPlan) and (
            chosen.loader.name != "custom" or chosen.normalize or chosen.reduced_decode
        ):
            raise UsageError(plan.refusal.message)
        return _open_custom(chosen, basic)
    asked.require_held_out(chosen, sources)
    with ExitStack() as cleanup:
        data = _staged(plan, plan.samples, options, cleanup)
        return open_staged(chosen, data, basic, cleanup)


@dataclass(frozen=True)
class _Pipeline:
    """The parts of an open loader."""

    resumable: Resumable
    batches: Iterable[Any]  # `resumable` itself, or as many of its batches as the other ranks have
    finish: BatchTransform = lambda batch: batch


class TrainingLoader:
    """What `open_loader` returns. Each iteration is the next epoch, or the rest of a restored one.

    Attributes:
        classes: The names of the labels, in order. None for a custom loader that does not name them.
    """

    def __init__(
        self, pipeline: _Pipeline, length: int | None, classes: Sequence[str] | None, device: str, cleanup: ExitStack
    ) -> None:
        self._pipeline: _Pipeline | None = pipeline
        self._length, self.classes, self._device = length, classes, device
        self._finalizer = weakref.finalize(self, _close_in, os.getpid(), cleanup.pop_all())

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._open().batches)
        while True:
            with _current(self._device):
                if (batch := next(batches, ddp.END)) is ddp.END:
                    return
                batch = self._open().finish(batch)
            yield batch

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next. Epochs count from 0."""
        return self._open().resumable.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next iteration delivers.

        Args:
            epoch: Its number, from 0. It starts at its first batch, unless a place within it was loaded.
        """
        if not isinstance(epoch, Integral) or epoch < 0:
            raise UsageError(f"set_epoch takes a whole number from 0 on, not {epoch!r}.")
        self._open().resumable.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed out. Batches that were only prefetched do not count."""
        return self._open().resumable.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to a saved place, so that the next iteration delivers the rest of its epoch.

        Args:
            state: What `state_dict` returned. In training, the state of any one rank serves all ranks of a library's
                loader, and their number may have changed.

        Raises:
            UsageError: If the state is damaged, or is that of another loader, seed or dataset.
        """
        self._open().resumable.load_state_dict(state)

    def __len__(self) -> int:
        """The batches of a whole epoch on this rank."""
        if self._length is None:
            raise TypeError("This library makes its batches as it streams, so their number is not known beforehand.")
        return self._length

    def __bool__(self) -> bool:
        return True  # or Python would ask __len__

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers, remove the library's caches, and stop a MinIO that was started for this loader."""
        self._pipeline = None
        self._finalizer()

    def _open(self) -> _Pipeline:
        if self._pipeline is None:
            raise UsageError("This loader is closed.")
        return self._pipeline


def open_staged(config: Config, data: Data, basic: Spec, cleanup: ExitStack) -> TrainingLoader:
    """A library's loader, on data that is in its format already. The loader takes over `cleanup`."""
    adapter, peers = adapter_of(config), _peers(basic)
    # The host's other ranks may still be writing there when this one closes.
    temporary = tempfile.TemporaryDirectory(prefix="loaderbench-", ignore_cleanup_errors=peers is not None)
    folder = Path(cleanup.enter_context(temporary))
    with peers.on_this_host(folder) if peers else nullcontext(folder) as scratch, _current(basic.device):
        whole = opening.loader_spec(config, data, basic, scratch)
        share = opening.sharded(whole, config)
        if adapter.supports.subsets:
            loader: Resumable = ResumedByIds(adapter, share, config, basic, peers)
        else:
            loader = ResumedByOwnState.of_library(adapter, share, config, basic)
        cleanup.callback(loader.close)
        pipeline = _Pipeline(loader, ddp.InStep(loader, peers) if peers and not adapter.supports.subsets else loader)
        if config.normalize or config.device_prefetch:
            pipeline = replace(pipeline, finish=_finisher(whole, config))
    if share.world_size > 1 and basic.rank == 0 and (repeats := adapter.evening_out(opening.pooled(share, config))[1]):
        text = f"{config.loader.name} repeats up to {repeats} of an epoch's samples, to give its ranks equal shares."
        warnings.warn(text, stacklevel=3)
    if peers:  # the last rank has the smallest share
        share = opening.sharded(replace(whole, rank=whole.world_size - 1), config)
    length = math.ceil(len(EpochSampler(share)) / share.batch_size) if adapter.supports.ordered else None
    return TrainingLoader(pipeline, length, list(whole.manifest.classes), basic.device, cleanup)


def _open_custom(config: Config, basic: Spec) -> TrainingLoader:
    with ExitStack() as cleanup, _current(basic.device):
        own = Custom().open(basic)
        loader, length = ResumedByOwnState.of_custom(own, config, basic), length_of(own)
        cleanup.callback(loader.close)
        if peers := _peers(basic):
            lengths: list[Any] = peers.gather(length)
            length = None if None in lengths else min(lengths)
        classes = getattr(own, "classes", getattr(getattr(own, "dataset", None), "classes", None))
        pipeline = _Pipeline(loader, ddp.InStep(loader, peers) if peers else loader)
        return TrainingLoader(pipeline, length, classes, basic.device, cleanup)


def _staged(plan: Plan, samples: Samples, options: RunOptions, cleanup: ExitStack) -> Data:
    """Convert the samples to the library's format and upload them, unless that was done."""
    if isinstance(plan, RefusedPlan):
        raise UsageError(plan.refusal.message)
    name, python = plan.config.loader.name, plan.installation.python
    if Path(python).parent != Path(sys.executable).parent:
        raise UsageError(f"{name} has an environment of its own: run this with {python}.")
    with Host() as host:
        stores = cleanup.enter_context(Stores(options.data_dir, for_training=True))
        staged = Runner(host, stores, options, Communicator()).stage_samples(plan, samples)
    if isinstance(staged, Outcome):
        raise UsageError(staged.message)
    _warn_of_environment(name, adapter_of(plan.config).package)
    return staged.data


def _finisher(spec: LoaderSpec, config: Config) -> BatchTransform:
    """What a trial does between the loader and the step: copy the payload to the device, and convert it there."""
    copy, name = copier(torch.device(spec.device), bool(config.device_prefetch)), spec.work.schema.payload.name
    return lambda batch: spec.work.finish({**batch, name: copy(batch[name])})


def _rank_and_size() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if (torchrun_size() or 1) > 1:
        raise UsageError(
            "Call torch.distributed.init_process_group before open_loader, or each of torchrun's ranks would get "
            "the same batches."
        )
    return 0, 1


def _peers(spec: Spec) -> ddp.Peers | None:
    """In validation each rank reads at its own pace."""
    return ddp.Peers() if spec.world_size > 1 and spec.phase == "train" else None


def _device(asked: str | torch.device | None, rank: int) -> torch.device:
    device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise UsageError(f"device={device} was asked for, and torch can use no GPU here.")
    if device.type != "cuda" or device.index is not None:
        return device
    # GPU 0 is also the current one of a script that has chosen none, so only another number shows a choice.
    chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    # A launcher may leave each rank just one GPU in CUDA_VISIBLE_DEVICES.
    return torch.device("cuda", chosen or int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())


def _current(device: str) -> torch.cuda.device:
    """Makes a GPU the current one for a while, since libraries pin memory and make streams on that. -1 is none."""
    return torch.cuda.device(device if device.startswith("cuda") else -1)


def _warn_of_environment(name: str, package: Package) -> None:
    _warn_of_unset(f"Trials run {name}", package.environment, stacklevel=5)
    if package.calls_home:
        warnings.warn(f"{name} reports to its makers, which trials prevent and open_loader cannot.", stacklevel=4)


def _warn_of_unset(what: str, environment: Mapping[str, str], stacklevel: int) -> None:
    """A trial sets these variables for its own processes, but we leave the user's environment alone."""
    if unset := [f"{key}={value}" for key, value in environment.items() if os.environ.get(key) != value]:
        text = f"{what} with {' '.join(unset)}, and this process does not: set that first."
        warnings.warn(text, stacklevel=stacklevel)


def _close_in(pid: int, cleanup: ExitStack) -> None:
    if os.getpid() == pid:  # a forked worker has a copy of the loader, and must not remove the original's caches
        cleanup.close()
