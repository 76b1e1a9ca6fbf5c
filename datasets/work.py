"""The work that every loader does: a row to a sample, and samples to a batch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from loaderbench.datasets.schema import Row, Schema

Sample = dict[str, Any]
Batch = dict[str, Any]


class Work(ABC):
    """A modality's preprocessing. Call `process` on each row and `collate` on each batch. It can be pickled."""

    decoder: str
    finishes_on_device: bool = False  # its batches need `finish`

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
        """Decode and transform. The row's values may be read-only, and entries beyond the schema's are ignored."""

    @abstractmethod
    def collate(self, samples: Sequence[Sample]) -> Batch: ...

    def finish(self, batch: Batch) -> Batch:
        """The part of the work that was left to the step, done on the device where the batch is."""
        return batch
