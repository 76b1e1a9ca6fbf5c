"""The same number of batches on every rank. Under DDP, a rank that takes one more step waits in it for ever."""

import math
import os
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Spec
from loaderbench.loaders.shared.torch_loader import EpochSampler
from loaderbench.settings import Config
from loaderbench.timing.protocols import length_of
from loaderbench.trial import opening
from loaderbench.trial.job import Data
from loaderbench.trial.resumable import Resumable

_END: Any = object()


class Opened(NamedTuple):
    resumable: Resumable
    batches: Iterable[Any]  # the same, or as many of them as the other ranks have
    length: int | None  # the batches of an epoch, where that is known
    classes: Sequence[str] | None


class Peers:
    """The caller's ranks, in a gloo group of our own, so that asking them never waits for a device."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo")

    def all(self, flag: bool) -> bool:
        flags = torch.tensor([int(flag)])
        dist.all_reduce(flags, dist.ReduceOp.MIN, self._group)
        return bool(flags)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, self._group)
        return values


class Evened:
    """Ends each epoch after `limit` batches, or once `Peers` say that one of them has run dry, as a trial does."""

    def __init__(self, batches: Resumable, limit: int | Peers, samples: Callable[[Any], int] | None) -> None:
        self.batches, self.limit, self.samples = batches, limit, samples
        self._has_warned = False

    def __iter__(self) -> Iterator[Any]:
        batches, limit = iter(self.batches), self.limit
        for step in count(self.batches.skips):
            batch = next(batches, _END)
            has_batch = batch is not _END
            if not (limit.all(has_batch) if isinstance(limit, Peers) else has_batch and step < limit):
                break
            yield batch
        if not step:
            raise UsageError(f"One of the {dist.get_world_size()} ranks gets no samples: use fewer ranks.")
        if has_batch:
            self._drop(batch, batches, step)
        if isinstance(limit, Peers):
            limit.all(True)  # or a rank could close its loader, and remove the cache that another still reads

    def _drop(self, first: Any, rest: Iterator[Any], steps: int) -> None:
        """Read to the end, since some libraries begin their next epoch only from there."""
        size = self.samples or (lambda batch: 1)
        dropped = size(first) + sum(map(size, rest))
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Rank {dist.get_rank()} dropped {dropped} of its {'samples' if self.samples else 'batches'} in this "
                f"epoch, so that every rank takes {steps} steps. Later epochs do likewise, without a warning.",
                stacklevel=4,
            )


def evened_custom(own: Any, config: Config, spec: Spec) -> Opened:
    loader = Resumable.of_custom(own, config, spec)
    classes = getattr(own, "classes", getattr(getattr(own, "dataset", None), "classes", None))
    if not _trains_together(spec):
        return Opened(loader, loader, length_of(own), classes)
    peers = Peers()
    lengths = peers.gather(length_of(own))
    return Opened(loader, Evened(loader, peers, None), None if None in lengths else min(lengths), classes)


def open_evened(adapter: Adapter, config: Config, data: Data, basic: Spec, cleanup: ExitStack) -> Opened:
    """Where a library reads by index, the shares' sizes are known, and the ranks need not talk."""
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="loaderbench-")))
    peers = Peers() if _trains_together(basic) and not adapter.supports.ordered else None
    with ExitStack() as while_opening:
        if peers:
            scratch, variables = _on_this_host(peers, scratch, basic)
            os.environ.update(variables)
            for name in variables:  # none of them was set
                while_opening.callback(os.environ.pop, name, None)
        whole = opening.loader_spec(config, data, basic, scratch)
        share = opening.sharded(whole, config)
        loader = Resumable.of_library(adapter, share, config, basic)
    cleanup.callback(loader.close)
    classes = list(whole.manifest.classes)
    if not _trains_together(basic):
        return Opened(loader, loader, _batches_of(share) if adapter.supports.ordered else None, classes)
    if share.world_size > 1 and basic.rank == 0:
        _warn_of_evening_out(config.loader.name, *adapter.evening_out(opening.pooled(share, config)))
    if peers:
        return Opened(loader, Evened(loader, peers, _samples_of), None, classes)
    fewest = _batches_of(opening.sharded(replace(whole, rank=whole.world_size - 1), config))  # first ranks get the rest
    return Opened(loader, Evened(loader, fewest, _samples_of), fewest, classes)


def _on_this_host(peers: Peers, scratch: Path, spec: Spec) -> tuple[Path, dict[str, str]]:
    """One scratch folder for a host's ranks, and the variables that torchrun would set. Mosaic needs both."""
    here = socket.gethostname()
    everyone = enumerate(peers.gather((here, scratch)))
    local = {rank: folder for rank, (host, folder) in everyone if host == here and folder.is_dir()}
    variables = {"RANK": spec.rank, "WORLD_SIZE": spec.world_size}
    variables |= {"LOCAL_RANK": list(local).index(spec.rank), "LOCAL_WORLD_SIZE": len(local)}
    return local[min(local)], {name: str(value) for name, value in variables.items() if name not in os.environ}


def _warn_of_evening_out(library: str, drops: int, repeats: int) -> None:
    for verb, samples in (("drops", drops), ("repeats", repeats)):
        if samples:
            message = f"{library} {verb} up to {samples} of an epoch's samples, to give its ranks equal shares."
            warnings.warn(message, stacklevel=5)


def _trains_together(spec: Spec) -> bool:
    return spec.world_size > 1 and spec.phase == "train"


def _batches_of(share: LoaderSpec) -> int:
    return math.ceil(len(EpochSampler(share)) / share.batch_size)


def _samples_of(batch: Any) -> int:
    return len(batch["id"])
