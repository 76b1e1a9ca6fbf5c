"""Parts for libraries that read whole shards in sequence: who reads which, and which samples are kept.

Shard `n` holds the ids from `n * shard_size` on. A reader is a worker of a rank. In each epoch it does this:

    share = deal(wanted(shards, spec), spec, epoch, worker, workers)
    records = share.take(record for shard in share.shards for record in read(shard) if scan.keeps(...))

and only then shuffles and decodes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from loaderbench.loaders.spec import LoaderSpec, Spec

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
    return [shards[number] for number in np.unique(spec.subset // spec.knobs["shard_size"])]


def deal(shards: Sequence[Shard], spec: Spec, epoch: int, worker: int = 0, workers: int = 1) -> Share[Shard]:
    """Whole shards where there are enough to go round; else every reader reads them all, and they share the samples."""
    order = list(shards)
    if spec.shuffle:
        order = [order[number] for number in np.random.default_rng([spec.seed, epoch]).permutation(len(order))]
    # Ranks vary fastest, so that the remainder is spread over them rather than over one rank's workers.
    reader, readers = worker * spec.world_size + spec.rank, max(workers, 1) * spec.world_size
    if len(order) < readers:
        return Share(order, reader, readers)
    return Share(order[reader::readers])


class Scan:
    """Whether to keep a sample, judged by what the shard says of it. It can be pickled."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.detection = spec.manifest.task == "detection"
        self.classes = None if spec.classes is None else frozenset(spec.classes)
        self.subset = None if spec.subset is None else frozenset(spec.subset.tolist())

    @property
    def keeps_all(self) -> bool:
        return self.subset is None and self.classes is None

    def keeps(self, id: int, label: int, box_labels: Iterable[int]) -> bool:
        if self.subset is not None:
            return id in self.subset
        return self.classes is None or not self.classes.isdisjoint(box_labels if self.detection else (label,))
