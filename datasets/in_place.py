"""Data that was indexed where it lies, and not copied."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from loaderbench.datasets.location import Location, Origin
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.datasets.sources import parquet, tars
from loaderbench.datasets.sources.bucket import Bucket
from loaderbench.datasets.sources.source import shuffled
from loaderbench.datasets.sources.tree import Disk, Tree

CHECKED = 256
_CHECKED_SHARDS = 8


def seeded_sample(count: int, shards: Ints | None) -> Ints:
    """The ids to check, ascending. Shards are read from the start, so these are the first ids in a few shards."""
    if shards is None or count <= CHECKED:
        return np.sort(shuffled(count)[:CHECKED])
    _, starts, sizes = np.unique(shards, return_index=True, return_counts=True)
    chosen = shuffled(len(starts))[:_CHECKED_SHARDS]
    return np.sort(np.concatenate([starts[n] + np.arange(min(sizes[n], CHECKED // len(chosen))) for n in chosen]))


def read_shards(tree: Tree, origin: Origin, places: Iterable[tuple[int, int]], most: int) -> Iterator[bytes | None]:
    """The payload at each shard and position, of `most` bytes at most. Within a shard the positions ascend."""
    for shard, group in groupby(places, lambda place: place[0]):
        path, positions = f"{origin.root}/{origin.shards[shard]}", [position for _, position in group]
        if origin.layout == "parquet":
            yield from parquet.payloads(tree, path, origin.column, positions)
            continue
        with closing(tars.members(path, tree)) as members:
            numbered = enumerate(members)
            for position in positions:
                yield next((member.read(most) for number, member in numbered if number == position), None)


@dataclass(frozen=True, eq=False)
class InPlace(Prepared):
    """The user's own samples, for audits. Shards have no random access, so only the seeded sample is read of them."""

    location: Location

    def at_hand(self) -> Ints:
        return super().at_hand() if self._held is None else np.array(list(self._held), np.int64)

    def payload(self, id: int) -> bytes:
        return self.manifest.read(self.location, id) if self._held is None else self._held[id]

    @cached_property
    def _held(self) -> dict[int, bytes] | None:
        origin, columns = self.manifest.origin, self.manifest.columns
        if origin is None or origin.layout == "files":
            return None
        ids = seeded_sample(len(self), columns["shard"])
        tree = Bucket(self.location.s3) if self.location.s3 else Disk()
        places = zip(columns["shard"][ids].tolist(), columns["position"][ids].tolist(), strict=True)
        payloads = read_shards(tree, origin, places, int(self.manifest.nbytes.max()))
        return {id: payload or b"" for id, payload in zip(ids.tolist(), payloads, strict=True)}


def reference(folder: Path, manifest: Manifest, location: Location) -> Prepared:
    """The samples as their source has them. `location` is where the loader reads."""
    return InPlace(folder, manifest, location) if manifest.origin else Prepared(folder, manifest)
