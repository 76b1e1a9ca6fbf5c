"""Counting the samples of a batch and copying its ids. The first batch decides how, so later ones cost little."""

from collections.abc import Callable, Iterable, Mapping
from ctypes import c_char
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.errors import UsageError

Count = Callable[[Any], int]
Read = Callable[[Any], tuple[int, Any]]
_MOST_FIELDS = 4  # a longer list of like arrays is taken for samples


class BatchReader:
    """`read(batch)` gives the number of samples, and a copy of the ids or None. A loader may reuse its buffers."""

    def __init__(
        self, batch_size: int | None = None, count: Count | None = None, watch: Callable[[Any], bool] | None = None
    ) -> None:
        """`watch` is shown the batches for as long as it returns True."""
        self._batch_size, self._count, self._watch = batch_size, count, watch
        self.read: Read = self._read_first

    def _read_first(self, batch: Any) -> tuple[int, Any]:
        read = _reader(batch, self._count or _counter(batch, self._batch_size))
        if not (self._watch and self._watch(batch)):
            self.read = read
        return read(batch)


def _reader(batch: Any, count: Count) -> Read:
    ids = batch.get("id") if isinstance(batch, Mapping) else None
    if ids is None:
        return lambda batch: (count(batch), None)
    if getattr(ids, "is_cuda", False):
        return lambda batch: (count(batch), batch["id"].clone())  # reading it would wait for the device
    if isinstance(ids, np.ndarray):
        return lambda batch: (count(batch), batch["id"].copy())
    if str(getattr(ids, "dtype", "")) == "torch.int64":
        return partial(_read_with_raw_ids, count, ids.dtype)
    if hasattr(ids, "tolist"):
        return lambda batch: (count(batch), batch["id"].tolist())
    return lambda batch: (count(batch), list(batch["id"]))


def _read_with_raw_ids(count: Count, int64: Any, batch: Any) -> tuple[int, Any]:
    """The usual case. Each of torch's own ways to copy a small tensor costs more than all the rest of the loop."""
    ids = batch["id"]
    if ids.dtype is int64 and ids.is_cpu and ids.is_contiguous():
        return count(batch), (c_char * ids.nbytes).from_address(ids.data_ptr()).raw
    return count(batch), ids.tolist()


def joined_ids(copies: Iterable[Any]) -> NDArray[Any]:
    """The ids of many batches, as one array."""
    arrays = [_as_array(copy) for copy in copies if copy is not None and len(copy)]
    return np.concatenate(arrays, axis=None) if arrays else np.zeros(0, np.int64)


def _as_array(copy: Any) -> NDArray[Any]:
    if isinstance(copy, bytes):
        return np.frombuffer(copy, np.int64)
    return np.asarray(copy.cpu() if getattr(copy, "is_cuda", False) else copy)


def _counter(batch: Any, batch_size: int | None) -> Count:
    if _is_array(batch):
        return lambda batch: batch.shape[0]
    if isinstance(batch, Mapping):
        key = _counted_field(batch, ["image", "id", *batch])
    elif isinstance(batch, tuple | list):
        if not _holds_fields(batch, batch_size):
            return len
        key = _counted_field(dict(enumerate(batch)), range(len(batch)))
    else:
        raise _uncountable(batch)
    if _is_array(batch[key]):
        return lambda batch: batch[key].shape[0]
    if isinstance(batch[key], Mapping):
        inner = _counter(batch[key], batch_size)
        return lambda batch: inner(batch[key])
    return lambda batch: len(batch[key])


def _counted_field(fields: Mapping[Any, Any], keys: Iterable[Any]) -> Any:
    for key in keys:
        if _is_array(fields.get(key)) or isinstance(fields.get(key), Mapping | tuple | list):
            return key
    raise _uncountable(fields)


def _holds_fields(batch: tuple[Any, ...] | list[Any], batch_size: int | None) -> bool:
    """Whether this is `[images, labels]`, as PyTorch collates pairs, rather than a list of samples."""
    lengths = [_length(part) for part in batch]
    if not any(lengths):
        return False
    if len({(type(part), getattr(part, "dtype", None), getattr(part, "ndim", None)) for part in batch}) > 1:
        return True
    if len(set(lengths)) > 1:
        return False
    if batch_size is not None and (lengths[0] == batch_size) != (len(batch) == batch_size):
        return lengths[0] == batch_size
    if isinstance(batch[0], tuple | list) and len({type(item) for item in batch[0]}) > 1:
        return False  # (image, label), (image, label), …
    dimensions = getattr(batch[0], "ndim", None)
    if isinstance(batch, tuple) or dimensions == 4:
        return True
    if isinstance(batch[0], Mapping) or dimensions == 3 or len(batch) > _MOST_FIELDS or lengths[0] == len(batch):
        return False
    raise UsageError(
        f"A batch could be {len(batch)} samples, or {len(batch)} fields of {lengths[0]} samples each: "
        "yield a tuple or a dict of fields, or give measure() a `count` function."
    )


def _length(part: Any) -> int | None:
    return len(part) if _is_array(part) or isinstance(part, Mapping | tuple | list) else None


def _is_array(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _uncountable(batch: Any) -> UsageError:
    return UsageError(
        f"Cannot count the samples in a batch of type {type(batch).__name__}: expected a tensor, an array, "
        "a list of samples, or a tuple or dict of those."
    )
