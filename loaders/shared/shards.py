"""For libraries that read whole shards in sequence: who reads which, and which samples are kept.

Shard `n` holds the ids from `n * shard_size` on. A reader is a worker of a rank. In each epoch it reads the shards of
its `Share`, keeps what the `Scan` keeps, applies `Share.take`, and only then shuffles and decodes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from loaderbench.datasets.schema import Row
from loaderbench.loaders.adapter import LoaderSpec, Spec
from loaderbench.loaders.shared.epochs import Epochs
from loaderbench.loaders.shared.torch_loader import data_loader

Shard = TypeVar("Shard")
Item = TypeVar("Item")


@dataclass(frozen=True)
class Share(Generic[Shard]):
    """What one reader gets: these shards in this order, and of their samples every `step`th from `start`."""

    shards: list[Shard]
    start: int = 0
    step: int = 1

    def take(self, samples: Iterable[Item]) -> Iterator[Item]:
        """Apply it before any shuffling of samples: readers that have shards in common must see one order."""
        return islice(samples, self.start, None, self.step)


def wanted(shards: Sequence[Shard], spec: LoaderSpec) -> list[Shard]:
    """The shards that hold some of `spec.subset`. A filter by class skips none: finding out is the scan's cost."""
    if spec.subset is None:
        return list(shards)
    if spec.manifest.origin:
        return [shards[number] for number in np.unique(spec.manifest.columns["shard"][spec.subset])]
    return [shards[number] for number in np.unique(spec.subset // spec.knobs["shard_size"])]


def assign_shards(shards: Sequence[Shard], spec: Spec, epoch: int, worker: int = 0, workers: int = 1) -> Share[Shard]:
    """Whole shards where there are enough to go round; else every reader reads them all, and they share the samples."""
    rng = np.random.default_rng([spec.seed, epoch])

    def shuffled(some: Sequence[Shard]) -> list[Shard]:
        return [some[number] for number in rng.permutation(len(some))] if spec.shuffle else list(some)

    # Ranks vary fastest, so that the remainder is spread over them rather than over one rank's workers.
    reader, readers = worker * spec.world_size + spec.rank, max(workers, 1) * spec.world_size
    if len(shards) < readers:
        return Share(shuffled(shards), reader, readers)
    # The last shard is the short one. Handed out last, it goes to a reader that has no more than the others.
    return Share(shuffled([*shuffled(shards[:-1]), shards[-1]][reader::readers]))


class Scan:
    """Whether to keep a sample, judged by what the shard says of it. It can be pickled."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.labels = spec.manifest.schema.labels
        self.classes = None if spec.classes is None else frozenset(spec.classes)
        self.subset = None if spec.subset is None else frozenset(spec.subset.tolist())

    @property
    def keeps_all(self) -> bool:
        return self.subset is None and self.classes is None

    def keeps(self, row: Row) -> bool:
        if self.subset is not None:
            return row["id"] in self.subset
        if self.classes is None or self.labels is None:
            return True
        labels = row[self.labels.name]
        return labels in self.classes if self.labels.kind == "int" else not self.classes.isdisjoint(labels)


Read = Callable[[LoaderSpec, Share[str], Scan, str], Iterable[Any]]


class ShardStream(IterableDataset[Any]):
    """Calls `read(spec, share, scan, seed)` in each worker and epoch.

    Shards are assigned here, since the libraries' own splitters leave ranks idle when there are few.
    """

    def __init__(self, spec: LoaderSpec, shards: Sequence[str], read: Read) -> None:
        self.spec, self.shards, self.read, self.scan = spec, wanted(shards, spec), read, Scan(spec)
        self.epoch = 0

    def __iter__(self) -> Iterator[Any]:
        # A new worker is given the epoch with its copy of this object; a persistent one counts on from there.
        spec, epoch = self.spec, self.epoch
        self.epoch += 1
        worker = info.id if (info := get_worker_info()) else 0
        share = assign_shards(self.shards, spec, epoch, worker, spec.workers)
        return iter(self.read(spec, share, self.scan, f"{spec.seed} {epoch} {spec.rank} {worker}"))

    def loader(self, **options: Any) -> Epochs:
        return Epochs.set_on(self, data_loader(self, self.spec, **options))
