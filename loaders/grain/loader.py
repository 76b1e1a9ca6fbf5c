"""One Grain dataset of all epochs' batches, so that its workers, which take seconds to start, start once."""

import random
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import grain
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from loaderbench.datasets.schema import Batch, Sample, Work
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.shared.formats import from_record
from loaderbench.loaders.shared.torch_loader import pinned


class GrainLoader:
    def __init__(self, spec: LoaderSpec) -> None:
        self.spec = spec
        self.iterator: Any = None
        share = len(range(spec.rank, len(spec.ids()), spec.world_size))
        self.length = -(-share // spec.batch_size)
        self.batches: Any = _batches(spec, share) if share else None
        # Counted over all epochs: the next batch to deliver, and the iterator's first and next.
        self.wanted = self.first = self.index = 0
        self.epoch = 0

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        """Grain's own state is not used: it has an index for each worker, which ties it to their number."""
        self.epoch, self.wanted = epoch, epoch * self.length + batches

    def __iter__(self) -> Iterator[Batch]:
        start, end = self.wanted, (self.epoch + 1) * self.length
        self.seek(self.epoch + 1)
        return self._deliver(start, end)

    def close(self) -> None:
        if self.iterator is not None:
            self.iterator.close()
            self.iterator = None

    def _deliver(self, start: int, end: int) -> Iterator[Batch]:
        for index in range(start, end):
            if self.iterator is None or index < self.first:
                self.close()
                self.iterator, self.first = iter(_as_tensors(self.batches[index:], self.spec)), index
            elif index != self.index:  # setting the state keeps the workers, which take seconds to start
                self.iterator.set_state(_state_at(index - self.first, self.iterator.get_state()))
            batch, self.index = next(self.iterator), index + 1
            yield batch


class _RankSlice(grain.MapDataset):  # type: ignore[misc]
    """Every `ranks`th sample of each epoch. A plain slice strides across epochs, so their lengths would vary."""

    def __init__(self, parent: Any, spec: LoaderSpec, length: int) -> None:
        super().__init__(parent)
        self.rank, self.ranks, self.length = spec.rank, spec.world_size, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        epoch, turn = divmod(index, self.length)
        return self._parent[epoch * len(self._parent) + turn * self.ranks + self.rank]


class _SelectedRecords:
    """A source of the records that a filter keeps."""

    def __init__(self, spec: LoaderSpec) -> None:
        self.records = grain.sources.ArrayRecordDataSource(list(map(spec.location.url, _files(spec))))
        self.ids = np.array(spec.ids())
        if len(self.records) != len(spec.manifest):
            raise OSError(
                f"Expected {len(spec.manifest):,} records in {spec.location.root}, found {len(self.records):,}"
            )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Any:
        return self.records[self.ids[index]]


def _files(spec: LoaderSpec) -> list[str]:
    return [key for key in spec.files if key.endswith(".array_record")]


def _batches(spec: LoaderSpec, share: int) -> Any:
    records = grain.MapDataset.source(_SelectedRecords(spec))
    if spec.shuffle:  # it adds the epoch to the seed, so that seed 1 would be seed 0 an epoch later
        records = records.shuffle(int(np.random.SeedSequence(spec.seed).generate_state(1)[0]))
    samples = _RankSlice(records, spec, share).map(partial(_process, spec.work))
    batches = samples.batch(spec.batch_size, batch_fn=partial(_collate, spec.work))
    return batches.repeat(sys.maxsize // (2 * len(spec.ids())))


def _as_tensors(batches: Any, spec: LoaderSpec) -> Any:
    """With a GPU they are also pinned: on a thread of their own, as DataLoader does when it has workers."""
    # A tensor keeps its array, and so the array's shared memory.
    tensors = _prefetched(batches, spec).map(partial(tree_map_only, np.ndarray, torch.from_numpy))
    if not spec.pin_memory:
        return tensors
    tensors = tensors.map(partial(pinned, spec.device))
    return grain.experimental.ThreadPrefetchIterDataset(tensors, prefetch_buffer_size=1) if spec.workers else tensors


def _prefetched(batches: Any, spec: LoaderSpec) -> Any:
    workers, prefetch = spec.workers, spec.knobs["prefetch"]
    if not spec.knobs["spawn_workers"]:
        return batches.to_iter_dataset(grain.ReadOptions(workers, workers * (prefetch + 1)))
    # Its default of 16 threads in each worker would make `workers` mean something else than for the other libraries.
    batches = batches.to_iter_dataset(grain.ReadOptions(0, 0))
    seed = int(torch.randint(2**31, ()))
    return batches.mp_prefetch(grain.MultiprocessingOptions(workers, prefetch), partial(_start_worker, seed))


def _state_at(index: int, state: dict[str, Any]) -> dict[str, Any]:
    """Grain's state before batch `index`. Workers take turns, and each has an index into its own batches."""
    if "next_index" in state:
        return {"next_index": index}
    workers = len(state["iterators_in_use_states"])
    own = [{"next_index": len(range(worker, index, workers))} for worker in range(workers)]
    return state | {"iterators_in_use_states": own, "next_index_in_cycle": index % workers}


def _start_worker(seed: int, worker: int, workers: int) -> None:
    torch.set_num_threads(1)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed + worker)


def _process(work: Work, record: bytes) -> Sample:
    return work.process(from_record(work.schema, record))


def _collate(work: Work, samples: Sequence[Sample]) -> Any:
    """As numpy arrays, which Grain sends through shared memory."""
    return tree_map_only(torch.Tensor, torch.Tensor.numpy, work.collate(samples))
