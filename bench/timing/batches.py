"""Counting the samples of a batch and copying its ids. The first batch decides how, so later ones cost little."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from ctypes import c_char
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.errors import UsageError
from loaderbench.results.columns import CodedWarning
from loaderbench.timing.counting import Batching, Count, counter, has_rows, is_empty, shape_of

ReadBatch = Callable[[Any], tuple[int, Any]]
_OTHER_SHAPE = (TypeError, AttributeError, LookupError)
_MEMORY = (c_char * sys.maxsize).from_address(0)  # a slice of it is a copy of those addresses


class BatchReader:
    """`read(batch)` gives the number of samples, and a copy of the ids or None. A loader may reuse its buffers."""

    def __init__(
        self,
        batch_size: int | None = None,
        count: Count | None = None,
        watch: Callable[[Any], bool] | None = None,
        *,
        loader: object = None,
        ids: bool = True,
    ) -> None:
        """`batch_size` was asked of `loader`, which may know better. `watch` is shown batches while it returns True."""
        self._batching, self._count, self._watch, self._ids = Batching.of(loader, batch_size), count, watch, ids
        self._chosen: ReadBatch | None = None
        self.read: ReadBatch = self._read_first
        self.warning: CodedWarning | None = None

    def _read_first(self, batch: Any) -> tuple[int, Any]:
        is_watched = self._watch and self._watch(batch)
        if self._chosen is None:
            if is_empty(batch):
                return self._read_empty(batch)
            self._chosen = self._reader(batch, self._read_other)
        if not is_watched:
            self.read = self._chosen
        return self._chosen(batch)

    def _read_other(self, batch: Any) -> tuple[int, Any]:
        """For a batch that is not like the first."""
        return self._read_empty(batch) if is_empty(batch) else self._reader(batch, _raise_again)(batch)

    def _read_empty(self, batch: Any) -> tuple[int, Any]:
        """Counts as 0, unless the user's `count` can read it and says otherwise."""
        with suppress(*_OTHER_SHAPE):
            return int(self._count(batch)) if self._count else 0, None
        return 0, None

    def _reader(self, batch: Any, otherwise: ReadBatch) -> ReadBatch:
        count = self._counter(batch)
        ids: Any = batch.get("id") if self._ids and isinstance(batch, Mapping) else None
        copy, dtype = _copier(ids), getattr(ids, "dtype", None)

        # Three functions, since a further call for each batch would show, and `try` costs nothing.
        def without_ids(batch: Any) -> tuple[int, Any]:
            try:
                return count(batch), None
            except _OTHER_SHAPE:
                return otherwise(batch)

        def with_ids(batch: Any) -> tuple[int, Any]:
            try:
                return count(batch), copy(batch["id"])
            except _OTHER_SHAPE:
                return otherwise(batch)

        def with_raw_ids(batch: Any) -> tuple[int, Any]:
            """The usual case. Each of torch's own ways to copy a small tensor costs more than the rest of the loop."""
            try:
                ids = batch["id"]
                if ids.dtype is dtype and ids.is_cpu and ids.is_contiguous():
                    start = ids.data_ptr()
                    return count(batch), _MEMORY[start : start + ids.nbytes]
                return count(batch), ids.tolist()
            except _OTHER_SHAPE:
                return otherwise(batch)

        if ids is None:
            return without_ids
        return with_raw_ids if str(dtype) == "torch.int64" and not ids.is_cuda else with_ids

    def _counter(self, batch: Any) -> Count:
        if self._count is None:
            count, warning = counter(batch, self._batching)
            self.warning = self.warning or warning
            return count
        own: Callable[[Any], Any] = self._count
        samples = own(batch)
        if not hasattr(samples, "__float__") or shape_of(samples) or samples < 0 or samples % 1:
            raise UsageError(f"`count` must return a batch's number of samples as an int, not {samples!r}.")
        return own if type(samples) is int else lambda batch: int(own(batch))


def _raise_again(batch: Any) -> tuple[int, Any]:
    raise  # called only while the error is being handled


def _copier(ids: Any) -> Callable[[Any], Any]:
    if not has_rows(ids):  # of a single sample
        return lambda id: [id.item() if hasattr(id, "item") else id]
    if getattr(ids, "is_cuda", False):
        return methodcaller("clone")  # reading it would wait for the device
    if isinstance(ids, np.ndarray):
        return methodcaller("copy")
    return methodcaller("tolist") if hasattr(ids, "tolist") else list


def joined_ids(copies: Iterable[Any]) -> NDArray[Any]:
    """The ids of many batches, as one array."""
    arrays = [_as_array(copy) for copy in copies if copy is not None and len(copy)]
    return np.concatenate(arrays, axis=None) if arrays else np.zeros(0, np.int64)


def _as_array(copy: Any) -> NDArray[Any]:
    if isinstance(copy, bytes):
        return np.frombuffer(copy, np.int64)
    return np.asarray(copy.cpu() if getattr(copy, "is_cuda", False) else copy)
