"""The data contract. Adapters see rows of three kinds of field, so they carry any modality."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Row = Mapping[str, Any]  # a value for each field of the schema: bytes, an int or a numpy array, as its kind says


@dataclass(frozen=True)
class Field:
    """One column of a dataset.

    Args:
        name: Its key in a row.
        kind: `bytes`, `int` (64 bits) or `array`.
        dtype: An array's numpy type.
        shape: An array's shape. Only the first length can be None: it then differs between rows, and may be 0.
        media: What encoded bytes hold, for libraries with typed columns or their own decoders.
    """

    name: str
    kind: Literal["bytes", "int", "array"]
    dtype: str | None = None
    shape: tuple[int | None, ...] = ()
    media: Literal["image", "audio", "video"] | None = None

    def as_array(self, values: Any) -> NDArray[Any]:
        """The array that a library has stored as a list, flat, or in a wider type."""
        return np.asarray(values, self.dtype).reshape([length or -1 for length in self.shape])

    def to_bytes(self, value: Any) -> bytes:
        """For libraries that store only bytes: an int in decimal, an array as its bare values."""
        if self.kind == "array":
            return np.asarray(value, self.dtype).tobytes()
        return b"%d" % value if self.kind == "int" else bytes(value)

    def from_bytes(self, stored: bytes) -> Any:
        """The reverse of `to_bytes`. An array is read-only."""
        if self.kind == "array":
            return self.as_array(np.frombuffer(stored, self.dtype))
        return int(stored) if self.kind == "int" else stored


ID = Field("id", "int")


@dataclass(frozen=True)
class Schema:
    """The fields of a dataset's rows.

    Args:
        payload: The sample itself, as bytes or an array. It is read from storage; the manifest has all the rest.
        labels: What a filter by class looks at: an int for one class a sample, an array for any number, or None.
        others: Any further fields.
        modality: A name in `MODALITIES`.
        task: What the data is for, as a user's model and transform are told.
        suffixes: Those of the payloads' files, of which a source's row names one by its index, as `suffix`. With
            none, the payloads are packed into one file.
    """

    payload: Field
    labels: Field | None = None
    others: tuple[Field, ...] = ()
    _: KW_ONLY
    modality: str
    task: str
    suffixes: tuple[str, ...] = ()

    @cached_property
    def annotations(self) -> tuple[Field, ...]:
        """The fields that the manifest holds."""
        return *filter(None, [self.labels]), *self.others

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """All of them, `id` first."""
        return ID, self.payload, *self.annotations


Sample = dict[str, Any]
Batch = dict[str, Any]


class Work(ABC):
    """A modality's preprocessing. Call `process` on each row and `collate` on each batch. It can be pickled.

    Attributes:
        schema: The fields of the rows that it takes.
        decoder: The name of what decodes the payloads.
        finishes_on_device: Whether its batches need `finish`.
    """

    decoder: str
    finishes_on_device: bool = False

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def decode(self, payload: Any) -> Any:
        """The first stage of `process`."""

    def decode_row(self, row: Row) -> Any:
        """That stage as `diagnose` times it. Override it where decoding needs more than the payload."""
        return self.decode(row[self.schema.payload.name])

    @abstractmethod
    def process(self, row: Row) -> Sample:
        """Decode and transform one sample.

        Args:
            row: A value for each field of the schema. They may be read-only, and further entries are ignored.
        """

    @abstractmethod
    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Make one batch.

        Args:
            samples: What `process` returned for each of its rows.
        """

    def finish(self, batch: Batch) -> Batch:
        """The part of the work that was left to the step, done on the device where the batch is."""
        return batch

    def for_ids(self) -> "Work":
        """The cheapest form of this work that gives the same ids and makes the same random draws."""
        return self
