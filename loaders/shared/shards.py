"""For libraries that stream whole shards: which reader gets which, and which of their rows are kept.

A reader is one worker of one rank. In each epoch it reads the shards of its `ShardAssignment`, keeps the rows that the
`RowFilter` keeps, applies `ShardAssignment.take`, and only then shuffles and decodes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from loaderbench.datasets.schema import Row
from loaderbench.loaders.adapter import LoaderSpec, Spec
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.formats import cut, stored_ids
from loaderbench.loaders.shared.torch_loader import data_loader


@dataclass(frozen=True)
class ShardAssignment:
    """What one reader gets: these shards in this order, and of their rows every `step`th from `start`."""

    shards: list[str]
    start: int = 0
    step: int = 1

    def take(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Apply it before any shuffling of rows: readers that have shards in common must see them in one order."""
        return islice(rows, self.start, None, self.step)


def assign_shards(shards: Sequence[str], spec: Spec, epoch: int, worker: int = 0) -> ShardAssignment:
    """Whole shards where there are enough to go round. Otherwise every reader reads them all, and keeps its rows."""
    rng = np.random.default_rng([spec.seed, epoch])

    def shuffled(some: Sequence[str]) -> list[str]:
        return [some[number] for number in rng.permutation(len(some))] if spec.shuffle else list(some)

    # Ranks vary fastest, so that spare shards go to different ranks rather than to one rank's workers.
    reader, readers = worker * spec.world_size + spec.rank, max(spec.workers, 1) * spec.world_size
    if len(shards) < readers:
        return ShardAssignment(shuffled(shards), reader, readers)
    # The last shard may be short. Dealt last, it is never the only shard of a reader beside others that have two.
    return ShardAssignment(shuffled([*shuffled(shards[:-1]), shards[-1]][reader::readers]))


def needed_shards(shards: Sequence[str], spec: LoaderSpec) -> list[str]:
    """Those that hold some of `spec.subset`. A filter by class skips none, since a scan must read them to know."""
    if spec.subset is None:
        return list(shards)
    if spec.manifest.origin:
        return [shards[number] for number in np.unique(spec.manifest.columns["shard"][spec.subset])]
    is_wanted, contents = _mask(spec), cut(stored_ids(spec), spec.knobs["shard_size"], len(shards))
    return [shard for shard, ids in zip(shards, contents, strict=True) if is_wanted[ids].any()]


class RowFilter:
    """Whether to keep a row, judged by the id or the labels that the shard gives. It can be pickled."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.labels = spec.manifest.schema.labels
        self.classes = None if spec.classes is None else frozenset(spec.classes)
        self.is_in_subset = None if spec.subset is None else _mask(spec)

    @property
    def keeps_all(self) -> bool:
        return self.is_in_subset is None and self.classes is None

    def keeps(self, row: Row) -> bool:
        if self.is_in_subset is not None:
            return bool(self.is_in_subset[row["id"]])
        if self.classes is None or self.labels is None:
            return True
        labels = row[self.labels.name]
        return labels in self.classes if self.labels.kind == "int" else not self.classes.isdisjoint(labels)


def _mask(spec: LoaderSpec) -> Any:
    return np.isin(np.arange(len(spec.manifest)), spec.ids())


ShardReader = Callable[[LoaderSpec, ShardAssignment, RowFilter, str], Iterable[Any]]


class ShardStream(IterableDataset[Any]):
    """Calls `read(spec, assignment, row_filter, seed)` in each worker and epoch.

    Shards are assigned here, since the libraries' own splitters leave ranks idle when there are few.
    """

    def __init__(self, spec: LoaderSpec, shards: Sequence[str], read: ShardReader) -> None:
        self.spec, self.shards, self.read, self.row_filter = spec, needed_shards(shards, spec), read, RowFilter(spec)
        self.epoch = 0

    def __iter__(self) -> Iterator[Any]:
        # A new worker is given the epoch with its copy of this object; a persistent one counts on from there.
        spec, epoch = self.spec, self.epoch
        self.epoch += 1
        worker = info.id if (info := get_worker_info()) else 0
        assignment = assign_shards(self.shards, spec, epoch, worker)
        return iter(self.read(spec, assignment, self.row_filter, f"{spec.seed} {epoch} {spec.rank} {worker}"))

    def loader(self, **options: Any) -> Epochs:
        return Epochs.set_on(self, data_loader(self, self.spec, **options))
