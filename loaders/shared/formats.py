"""What the libraries' formats have in common: how rows are cut into shards, and a row as one record of bytes."""

import math
import struct
from abc import abstractmethod
from itertools import accumulate, pairwise
from pathlib import Path
from typing import ClassVar

import numpy as np

from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints, Row, Schema
from loaderbench.errors import UsageError
from loaderbench.loaders.adapter import Adapter, Keys, Knobs, LoaderSpec

SHUFFLED = "shuffled.txt"  # the file that marks a copy whose rows are stored in a shuffled order


class ShardedAdapter(Adapter):
    """The adapter of a library that reads its data a shard at a time.

    By default the shards are equal, of at most `loader.shard_mb`, and a multiple of the readers in number. For training
    the rows are stored shuffled, since such a library mixes only samples that lie close together, and a folder of
    classes is sorted. `loader.shard_size=N` stores runs of N rows in the dataset's own order instead.
    """

    format_knobs: ClassVar[tuple[str, ...]] = ("shard_size",)
    shard_mb: ClassVar[float] = 64

    @abstractmethod
    def write_shards(self, data: Prepared, shards: list[Ints], folder: Path, knobs: Knobs) -> None:
        """Store the rows whose ids `shards` lists, in that order."""

    def check(self, knobs: Knobs) -> None:
        if knobs["shard_size"] and knobs["shard_mb"]:
            raise UsageError("loader.shard_size and loader.shard_mb both set the size of a shard: give one of them.")

    def layout(self, keys: Keys, nbytes: int) -> Knobs:
        if keys["loader.shard_size"]:
            return {}
        fewest = math.ceil(nbytes / (1e6 * (keys["loader.shard_mb"] or self.shard_mb)))
        return {"shards": _shard_count(fewest, max(keys["workers"], 1) * keys["ranks"]), "shuffled": keys["shuffle"]}

    def write(self, data: Prepared, folder: Path, knobs: Knobs) -> None:
        ids = _order(len(data), knobs.get("shuffled", False))
        self.write_shards(data, cut(ids, knobs["shard_size"], knobs.get("shards", 1)), folder, knobs)
        if knobs.get("shuffled"):
            (folder / SHUFFLED).write_text("The rows are stored in a shuffled order.\n")

    def stored_order(self, spec: LoaderSpec) -> Ints:
        return stored_ids(spec)[positions(spec)]


def _shard_count(fewest: int, readers: int) -> int:
    """A multiple of `readers`. Large data first gets a multiple of 3 × 2ⁿ, so that usual worker counts share a copy."""
    step = 3 * 2 ** int(math.log2(fewest / 3)) if fewest >= 3 else 1
    return math.ceil(math.ceil(max(fewest, 1) / step) * step / readers) * readers


def cut(rows: Ints, shard_size: int | None, shards: int = 1) -> list[Ints]:
    """Runs of `shard_size` rows, or else that many `shards` of equal length."""
    if shard_size:
        return np.split(rows, range(shard_size, len(rows), shard_size))
    return np.array_split(rows, min(shards, len(rows)))


def stored_ids(spec: LoaderSpec) -> Ints:
    """The id at each position of the library's copy."""
    return _order(len(spec.manifest), SHUFFLED in spec.files)


def positions(spec: LoaderSpec) -> Ints:
    """Where the samples of `spec.ids()` lie in the library's copy, ascending."""
    return np.flatnonzero(np.isin(stored_ids(spec), spec.ids()))


def _order(count: int, is_shuffled: bool) -> Ints:
    # Readers compute it again, and RandomState is the generator whose numbers no release of numpy changes.
    return np.random.RandomState(0).permutation(count) if is_shuffled else np.arange(count)


def chunks_of(data: Prepared, most_bytes: int, least_row_bytes: int) -> list[Ints]:
    """The ids in runs of about `most_bytes`, for a writer that holds in memory what it is given at once."""
    numbers = np.cumsum(np.maximum(data.manifest.nbytes, least_row_bytes)) // most_bytes
    return np.split(np.arange(len(data)), np.flatnonzero(np.diff(numbers)) + 1)


def to_record(schema: Schema, row: Row) -> bytes:
    """The lengths of the row's fields, and then the fields."""
    values = [field.to_bytes(row[field.name]) for field in schema.fields]
    return b"".join([struct.pack(f"<{len(values)}Q", *map(len, values)), *values])


def from_record(schema: Schema, record: bytes) -> Row:
    count = len(schema.fields)
    spans = pairwise(accumulate(struct.unpack_from(f"<{count}Q", record), initial=8 * count))
    return {field.name: field.from_bytes(record[a:b]) for field, (a, b) in zip(schema.fields, spans, strict=True)}
