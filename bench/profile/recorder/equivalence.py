"""Whether a loader delivers the right samples with several workers.

`SharedHandles` and `RepeatCheck` only watch the script's own loader. `Equivalence` runs it, before a race's candidate
is timed.
"""

import itertools
import math
import os
import random
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

from loaderbench.profile.recorder.file_ops import OpenFile, open_files
from loaderbench.profile.recorder.inspection import has_iterable_dataset, may_shard
from loaderbench.timing import counting

_MOST_HANDLES = 256
_REPEAT_ROUNDS = 3  # batches from each worker that `RepeatCheck` compares
_KEPT_FIELDS, _KEPT_VALUES = 16, 1024  # of a batch, and of each field
_BATCHES = 8  # that `Equivalence` compares
_STREAM_S, _MOST_SAMPLES = 2.0, 100_000  # an iterable dataset that ends within these is compared whole

_Fingerprint = list[tuple[Any, ...]]  # some values of each field of a batch or a sample
_Checksums = tuple[int, ...]  # one for each field of a sample


class SharedHandles:
    """The files that were open before a loader first ran. Forked workers share each one's position with the script.

    So if a position moves while batches are made, the dataset reads through that handle, and workers would race on it.
    """

    def __init__(self) -> None:
        self.files = [file for file in open_files() if file.access != os.O_WRONLY][:_MOST_HANDLES]
        self.mark()

    def mark(self) -> None:
        self._positions = [file.position() for file in self.files]

    def moved(self) -> OpenFile | None:
        """A file whose position has changed since the last mark."""
        for file, before in zip(self.files, self._positions, strict=True):
            if before is not None and file.position() not in (before, None):
                return file
        return None

    def restore(self) -> None:
        for file, before in zip(self.files, self._positions, strict=True):
            if before is not None and file.position() is not None:
                os.lseek(file.descriptor, before, os.SEEK_SET)


class RepeatCheck:
    """Whether all workers of an iterable dataset deliver the same data. Their batches arrive round-robin."""

    def __init__(self, workers: int, unsharded: bool) -> None:
        self._workers, self._unsharded = workers, unsharded
        self._seen: list[list[Any]] = []

    def add(self, batch: Any) -> bool | None:
        """The verdict, or None until there are enough batches. Values on a GPU are read only then, since that syncs."""
        self._seen.append(_excerpts(batch))
        if len(self._seen) < _REPEAT_ROUNDS * self._workers:
            return None
        fields = zip(*(map(_values, excerpts) for excerpts in self._seen), strict=False)
        varying = [field for field in fields if len(set(field)) > 1]
        alike = [all(value == field[n - n % self._workers] for n, value in enumerate(field)) for field in varying]
        # With augmentation, only the labels repeat. But sorted labels also repeat in true shards, so a match of only
        # some fields counts only if the dataset's code shows no sharding.
        return any(alike) and (all(alike) or self._unsharded)


class DifferentSamples(Exception):
    """The message is "how they differ: what to change"."""


class Equivalence:
    """Checks that another number of workers delivers the same samples as the script's own loader.

    Both run under the same seeds, so augmentation makes no difference. The script's loader runs twice, and a field that
    differs between those runs, such as one drawn from the dataset's own generator, is not compared.

    Args:
        loader: The script's.
        clone: Makes a loader like it, from an iterable of indices and the attributes that differ.
        fresh: The script's next indices.
        handles: The files that were open before the script's loader first ran.
    """

    def __init__(self, loader: Any, clone: Callable[..., Any], fresh: Iterator[Any], handles: SharedHandles) -> None:
        self._loader, self._clone, self._fresh, self._handles = loader, clone, fresh, handles
        self._checked: set[int] = set()

    def check(self, workers: int) -> None:
        """Raises `DifferentSamples` unless so many workers give the same samples."""
        if workers == self._loader.num_workers or workers in self._checked:
            return
        torch = sys.modules["torch"]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker: the number of threads changes how sums are rounded
        try:
            self._check_stream(workers) if has_iterable_dataset(self._loader) else self._check_batches(workers)
        finally:
            torch.set_num_threads(threads)
        self._checked.add(workers)

    def _read(self, workers: int, indices: Any, collate: Callable[[Any], Any]) -> Iterator[Any]:
        """Batches under fixed seeds. Raises at the end if the workers read through a shared file handle."""
        same = {"collate_fn": collate, "worker_init_fn": _SameSeeds(self._loader.worker_init_fn), "in_order": True}
        plain = {"pin_memory": False, "persistent_workers": False, "prefetch_factor": 2 if workers else None}
        self._handles.mark()
        try:
            batches = iter(self._clone(indices, num_workers=workers, drop_last=False, **same, **plain))
            _seed()
            yield from batches
        finally:
            batches = iter(())  # dropping the iterator ends its workers
            if workers and (file := self._handles.moved()):
                self._handles.restore()
                raise DifferentSamples(
                    f"workers share a position in {file.path}, and read each other's bytes: open it in each worker"
                )

    @cached_property
    def _own_batches(self) -> tuple[list[Any], list[_Fingerprint], list[int]]:
        """Some indices, the script's batches of them, and the fields that do not depend on the order of reading."""
        indices, collate = list(itertools.islice(self._fresh, _BATCHES)), _BatchFingerprint(self._loader.collate_fn)
        first, second = (list(self._read(self._loader.num_workers, each, collate)) for each in (indices, indices[::-1]))
        pairs = list(zip(first, reversed(second), strict=True))
        fields = range(min(map(len, first + second)))
        return indices, first, [field for field in fields if all(_is_close(a[field], b[field]) for a, b in pairs)]

    def _check_batches(self, workers: int) -> None:
        """For a map-style dataset, the same indices must give the same batches."""
        indices, own, fixed = self._own_batches
        rounds = math.ceil(2 * workers / _BATCHES) or 1  # so that each worker makes two batches at least
        theirs = list(self._read(workers, indices * rounds, _BatchFingerprint(self._loader.collate_fn)))
        for batch, expected in zip(theirs, own * rounds, strict=True):
            if not all(field < len(batch) and _is_close(batch[field], expected[field]) for field in fixed):
                raise DifferentSamples("the same indices give other samples: make them depend on the index alone")
        if len(set(map(tuple, theirs[:_BATCHES]))) < len(set(map(tuple, own))):
            raise DifferentSamples(
                "workers repeat one another, since each has a copy of the dataset's state or generator: "
                "set that by get_worker_info()"
            )

    def _stream(self, workers: int, goes_on: Callable[[int, int], bool]) -> tuple[list[_Checksums], bool]:
        """Reads samples while `goes_on(batches, samples)`. Also returns whether the dataset ended first."""
        samples: list[_Checksums] = []
        batches: Any = self._read(workers, self._fresh, _SampleChecksums(self._loader.batch_sampler is not None))
        for number, batch in enumerate(batches, start=1):
            samples += batch
            if not goes_on(number, len(samples)):
                batches.close()
                return samples, False
        return samples, True

    @cached_property
    def _own_stream(self) -> tuple[list[_Checksums], bool]:
        deadline = time.monotonic() + _STREAM_S
        return self._stream(
            self._loader.num_workers,
            lambda batches, samples: batches < _BATCHES or (samples < _MOST_SAMPLES and time.monotonic() < deadline),
        )

    def _check_stream(self, workers: int) -> None:
        """For an iterable dataset, an epoch must be as long as before, and hold no more repeats."""
        (own, is_whole), present = self._own_stream, self._loader.num_workers
        remedy = "give each worker its own part in `__iter__`, by the `id` and `num_workers` of get_worker_info()"
        if workers < present and present > 1 and not is_whole:
            raise DifferentSamples("the stream is too long to show that fewer workers read all of it")
        theirs, has_ended = self._stream(workers, lambda _, samples: samples < len(own) + is_whole)
        if (has_ended and len(theirs) < len(own)) or (is_whole and not has_ended):
            raise DifferentSamples(f"an epoch has {'fewer' if has_ended else 'more'} samples: {remedy}")
        if workers < 2:
            return
        # Under equal seeds, even correctly sharded workers draw the same random numbers, so purely random samples look
        # repeated. A whole epoch of the right length is therefore judged by its fields of unique values, such as ids.
        if is_whole:
            columns = zip(zip(*own, strict=False), zip(*theirs, strict=False), strict=False)
            unique = [Counter(a) == Counter(b) for a, b in columns if len(set(a)) == len(a)]
            repeats = bool(unique) and not any(unique) and not may_shard(self._loader)
        else:
            count = min(len(own), len(theirs))
            repeats = len(set(theirs[:count])) < 0.97 * len(set(own[:count]))
        if repeats:
            raise DifferentSamples(f"workers deliver the same data: {remedy}")
        if not is_whole and not may_shard(self._loader):
            raise DifferentSamples(f"the dataset does not split its data, so each worker would read all: {remedy}")


# These three are classes and not closures, so that spawned workers can unpickle them.


@dataclass
class _SameSeeds:
    """A `worker_init_fn` that seeds all workers alike, so that augmentation cannot hide that they repeat data."""

    own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        object.__setattr__(sys.modules["torch"].utils.data.get_worker_info(), "seed", 0)
        _seed()
        if self.own:
            self.own(worker)
        _seed()


@dataclass
class _BatchFingerprint:
    """A `collate_fn` that seeds again after each batch, so that a batch depends on its indices alone."""

    own: Callable[[Any], Any]

    def __call__(self, samples: Any) -> _Fingerprint:
        fields = _fingerprint(self.own(samples))
        _seed()
        return fields


@dataclass
class _SampleChecksums:
    """A `collate_fn` for iterable datasets, where other workers group the same samples into other batches."""

    is_batched: bool

    def __call__(self, samples: Any) -> list[_Checksums]:
        each = map(_fingerprint, samples if self.is_batched else [samples])
        return [tuple(zlib.crc32(repr(values).encode()) for values in fields) for fields in each]


def _seed() -> None:
    random.seed(0)
    sys.modules["torch"].default_generator.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


def _fingerprint(value: Any) -> _Fingerprint:
    return list(map(_values, _excerpts(value)))


def _excerpts(value: Any) -> list[Any]:
    return list(map(_excerpt, itertools.islice(counting.leaves(value), _KEPT_FIELDS)))


def _excerpt(field: Any) -> Any:
    """A copy of evenly spaced values, on the field's own device."""
    if hasattr(field, "reshape") and hasattr(field, "tolist"):
        with suppress(RuntimeError):  # a sparse or nested tensor
            flat = field.reshape(-1)
            some = flat[:: len(flat) // _KEPT_VALUES | 1]
            return some.detach().clone() if hasattr(some, "clone") else some.tolist()
    if hasattr(type(field), "getbands"):  # a Pillow image
        field = field.tobytes()
    if isinstance(field, Number):
        return [field]
    return [zlib.crc32(repr(field).encode(errors="replace"))] if isinstance(field, list | tuple | str | bytes) else []


def _values(excerpt: Any) -> tuple[Any, ...]:
    values = excerpt if isinstance(excerpt, list) else excerpt.tolist()
    # `repr` stands in for NaN, which is not equal to itself, and for whatever an array of objects holds.
    return tuple(each if isinstance(each, int | float) and each == each else repr(each) for each in values)


def _is_close(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(
        x == y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=1e-5, abs_tol=1e-6))
        for x, y in zip(a, b, strict=True)
    )
