"""Whether a loader with another number of workers delivers the same samples as the script's own.

Both run under the same seeds, so augmentation is no difference. The script's own loader runs twice, and a field that
differs between those runs, such as one drawn from the dataset's own generator, is not compared.
"""

import itertools
import math
import random
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loaderbench.profile.recorder.hazards import SharedHandles, fingerprint, may_shard

_BATCHES = 8
_STREAM_S, _MOST_SAMPLES = 2.0, 100_000  # a stream that ends within these is compared whole
Fields = list[tuple[Any, ...]]


class DifferentSamples(Exception):
    """The message says how they differ, and what to change."""


def _seed() -> None:
    random.seed(0)
    sys.modules["torch"].default_generator.manual_seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)


@dataclass
class _SameSeeds:
    """A `worker_init_fn`. Workers that read the same data then also augment it alike, so that it shows."""

    own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        object.__setattr__(sys.modules["torch"].utils.data.get_worker_info(), "seed", 0)
        _seed()
        if self.own:
            self.own(worker)
        _seed()


@dataclass
class _OfBatch:
    """A `collate_fn`. Each batch starts from the same seeds, so it depends on its indices alone."""

    own: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Fields:
        fields = fingerprint(self.own(samples))
        _seed()
        return fields


@dataclass
class _OfSamples:
    """A `collate_fn` for a stream, whose batches hold other samples with other workers."""

    is_batched: bool

    def __call__(self, samples: Any) -> list[tuple[int, ...]]:
        each = map(fingerprint, samples if self.is_batched else [samples])
        return [tuple(zlib.crc32(repr(values).encode()) for values in fields) for fields in each]


class Equivalence:
    """Of one loader.

    Args:
        loader: The script's.
        clone: Makes a loader like it from an iterable of indices and the attributes that differ.
        fresh: The script's next indices.
        handles: The files that were open before the script's loader first ran.
    """

    def __init__(
        self, loader: Any, clone: Callable[..., Any], fresh: Iterator[Any], handles: SharedHandles | None
    ) -> None:
        self._loader, self._clone, self._fresh, self._handles = loader, clone, fresh, handles
        self._checked = {loader.num_workers}

    def check(self, workers: int) -> None:
        """Raises `DifferentSamples` unless so many workers are right."""
        if workers in self._checked:
            return
        torch = sys.modules["torch"]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker, since other threads round otherwise
        try:
            is_stream = isinstance(self._loader.dataset, torch.utils.data.IterableDataset)
            self._check_stream(workers) if is_stream else self._check_batches(workers)
        finally:
            torch.set_num_threads(threads)
        self._checked.add(workers)

    def _read(self, workers: int, indices: Any, collate: Callable[[Any], Any]) -> Iterator[Any]:
        same = {"collate_fn": collate, "worker_init_fn": _SameSeeds(self._loader.worker_init_fn), "in_order": True}
        plain = {"pin_memory": False, "persistent_workers": False, "prefetch_factor": 2 if workers else None}
        handles = self._handles if workers else None
        if handles:
            handles.mark()
        try:
            batches = iter(self._clone(indices, num_workers=workers, drop_last=False, **same, **plain))
            _seed()
            yield from batches
        finally:
            batches = iter(())  # which ends the workers
            if handles and (file := handles.moved()):
                handles.restore()
                raise DifferentSamples(
                    f"workers share a position in {file.path}, and read each other's bytes: open it in each worker"
                )

    @cached_property
    def _own_batches(self) -> tuple[list[Any], list[Fields], list[int]]:
        """Some indices, the script's batches of them, and the fields that do not depend on the order of reading."""
        indices, collate = list(itertools.islice(self._fresh, _BATCHES)), _OfBatch(self._loader.collate_fn)
        first, second = (list(self._read(self._loader.num_workers, each, collate)) for each in (indices, indices[::-1]))
        pairs = list(zip(first, reversed(second), strict=True))
        fields = range(min(map(len, first + second)))
        return indices, first, [field for field in fields if all(_is_close(a[field], b[field]) for a, b in pairs)]

    def _check_batches(self, workers: int) -> None:
        indices, own, fixed = self._own_batches
        rounds = math.ceil(2 * workers / _BATCHES) or 1
        theirs = list(self._read(workers, indices * rounds, _OfBatch(self._loader.collate_fn)))
        for batch, expected in zip(theirs, own * rounds, strict=True):
            if not all(field < len(batch) and _is_close(batch[field], expected[field]) for field in fixed):
                raise DifferentSamples("the same indices give other samples: make them depend on the index alone")
        if len(set(map(tuple, theirs[:_BATCHES]))) < len(set(map(tuple, own))):
            raise DifferentSamples(
                "workers repeat one another, since each has a copy of the dataset's state or generator: "
                "set that by get_worker_info()"
            )

    def _stream(self, workers: int, goes_on: Callable[[int, int], bool]) -> tuple[list[tuple[int, ...]], bool]:
        """Its samples for as long as it `goes_on` after so many batches and samples, and whether that was all."""
        samples: list[tuple[int, ...]] = []
        batches: Any = self._read(workers, self._fresh, _OfSamples(self._loader.batch_sampler is not None))
        for number, batch in enumerate(batches, start=1):
            samples += batch
            if not goes_on(number, len(samples)):
                batches.close()
                return samples, False
        return samples, True

    @cached_property
    def _own_stream(self) -> tuple[list[tuple[int, ...]], bool]:
        deadline = time.monotonic() + _STREAM_S
        return self._stream(
            self._loader.num_workers,
            lambda batches, samples: batches < _BATCHES or (samples < _MOST_SAMPLES and time.monotonic() < deadline),
        )

    def _check_stream(self, workers: int) -> None:
        (own, is_whole), present = self._own_stream, self._loader.num_workers
        remedy = "give each worker its own part in `__iter__`, by the `id` and `num_workers` of get_worker_info()"
        if workers < present and present > 1 and not is_whole:
            raise DifferentSamples("the stream is too long to show that fewer workers read all of it")
        theirs, has_ended = self._stream(workers, lambda _, samples: samples < len(own) + is_whole)
        if (has_ended and len(theirs) < len(own)) or (is_whole and not has_ended):
            raise DifferentSamples(f"an epoch has {'fewer' if has_ended else 'more'} samples: {remedy}")
        if workers < 2:
            return
        count = min(len(own), len(theirs))
        # Under equal seeds, the workers of a true split also draw the same numbers. Samples that are nothing but those
        # look repeated, so a whole epoch of the right length is judged by its fields that hold each value once.
        if is_whole:
            columns = zip(zip(*own, strict=False), zip(*theirs, strict=False), strict=False)
            unique = [Counter(a) == Counter(b) for a, b in columns if len(set(a)) == len(a)]
            repeats = bool(unique) and not any(unique) and not may_shard(self._loader)
        else:
            repeats = len(set(theirs[:count])) < 0.97 * len(set(own[:count]))
        if repeats:
            raise DifferentSamples(f"workers deliver the same data: {remedy}")
        if not is_whole and not may_shard(self._loader):
            raise DifferentSamples(f"the dataset does not split its data, so each worker would read all: {remedy}")


def _is_close(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    return len(a) == len(b) and all(
        x == y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=1e-5, abs_tol=1e-6))
        for x, y in zip(a, b, strict=True)
    )
