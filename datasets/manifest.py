"""Everything about a dataset except its payloads, so that filtering and auditing open none."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.location import Location, Origin
from loaderbench.datasets.schema import Ints, Row, Schema
from loaderbench.errors import UsageError, unknown

FILES_PER_FOLDER = 1000
PACK = "payloads.bin"


def file_key(schema: Schema, id: int, suffix: int) -> str:
    """Where a payload with a file of its own lies beneath the prepared folder."""
    return f"{schema.payload.name}s/{id // FILES_PER_FOLDER:04d}/{id:07d}.{schema.suffixes[suffix]}"


@dataclass(frozen=True, eq=False)
class Manifest:
    """Everything about a dataset except its payloads. `len` gives the number of samples, whose ids count from 0.

    Attributes:
        schema: The fields of its rows.
        classes: The name of each label.
        fingerprint: A hash of all that a loader can see of the data.
        columns: Each int of the rows, indexed by id, and the payloads' `nbytes`. The values of any other field lie end
            to end under its name, and `NAME.starts` has where each row's begin.
        metadata: Facts about the whole set, such as its tokenizer.
    """

    schema: Schema
    classes: Sequence[str]
    fingerprint: str
    columns: Mapping[str, NDArray[Any]]
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.nbytes)

    @property
    def nbytes(self) -> Ints:
        return self.columns["nbytes"]

    @property
    def is_packed(self) -> bool:
        """Whether the payloads share one file, so that `key` does not name a sample's own."""
        return not self.schema.suffixes

    @cached_property
    def offsets(self) -> Ints:
        """Where each payload begins in that file."""
        return np.cumsum(self.nbytes) - self.nbytes

    def suffix(self, id: int) -> str:
        """That of the payload's file, such as `jpg`."""
        return self.key(id).rpartition(".")[2]

    @cached_property
    def origin(self) -> Origin | None:
        """None unless the data is read in place."""
        return Origin(**self.metadata["origin"]) if "origin" in self.metadata else None

    def key(self, id: int) -> str:
        """The path of the file that holds a sample's payload, relative to the data's `Location`.

        Args:
            id: The sample's.
        """
        if self.origin:
            starts = self.columns["name.starts"]
            return os.fsdecode(self.columns["name"][starts[id] : starts[id + 1]].tobytes())
        return PACK if self.is_packed else file_key(self.schema, id, self.columns["suffix"][id])

    def read(self, location: Location, id: int) -> bytes:
        """A sample's stored payload.

        Args:
            location: The prepared folder, or a copy of it.
            id: The sample's.
        """
        if self.is_packed:
            return location.read_range(PACK, int(self.offsets[id]), int(self.nbytes[id]))
        return location.read(self.key(id))

    def row(self, id: int, payload: bytes) -> Row:
        """A sample's whole row.

        Args:
            id: The sample's.
            payload: What `read` returned for it.
        """
        row = {"id": id, self.schema.payload.name: self.schema.payload.from_bytes(payload)}
        for field in self.schema.annotations:
            if field.kind == "int":
                row[field.name] = int(self.columns[field.name][id])
            else:
                starts = self.columns[f"{field.name}.starts"]
                values = self.columns[field.name][starts[id] : starts[id + 1]]
                row[field.name] = field.as_array(values) if field.kind == "array" else values.tobytes()
        return row

    def by_shape(self, ids: Ints) -> Ints:
        """In an order whose batches need little padding."""
        return ids[np.argsort(self.nbytes[ids], kind="stable")]

    def labels_named(self, names: Sequence[str]) -> tuple[int, ...]:
        # macOS stores names decomposed (NFD), and keyboards type them composed.
        classes, wanted = ([normalize("NFC", name) for name in group] for group in (self.classes, names))
        if not classes:
            raise UsageError("This data has no classes to filter by: leave out `filter`.")
        for name in wanted:
            if name not in classes:
                raise unknown("class", name, classes)
        return tuple(label for label, name in enumerate(classes) if name in wanted)

    def select(self, labels: Collection[int] | None) -> Ints:
        """The ids of the samples that have one of these classes, ascending. None selects all."""
        ids, field = np.arange(len(self), dtype=np.int64), self.schema.labels
        if labels is None or field is None:
            return ids if labels is None else ids[:0]
        is_wanted = np.isin(self.columns[field.name], list(labels))
        if field.kind == "int":
            return ids[is_wanted]
        return np.unique(np.repeat(ids, np.diff(self.columns[f"{field.name}.starts"]))[is_wanted])
