"""Mosaic's StreamingDataset, made to select samples, to fail aloud and to leave no shared memory behind."""

import itertools
import multiprocessing
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from boto3.s3.transfer import TransferConfig
from filelock import FileLock
from streaming import Stream, StreamingDataset
from streaming.base import dataset
from streaming.base.shared import prefix
from streaming.base.storage.download import S3Downloader

from loaderbench.datasets.location import S3Access, split_url
from loaderbench.datasets.schema import Ints, Sample
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.shared.epochs import end_workers
from loaderbench.loaders.shared.patches import patched, ranks_as_in
from loaderbench.loaders.shared.torch_loader import data_loader


class MosaicDataset(StreamingDataset):  # type: ignore[misc]
    def __init__(self, spec: LoaderSpec) -> None:
        self.work, self.ids = spec.work, np.sort(spec.ids())
        self.arrays = [field for field in spec.manifest.schema.fields if field.kind == "array"]
        self.failure: Exception | None = None
        # Ranks that Mosaic shards over share its cache and its state. A rank with its own subset needs its own.
        cache = str(spec.scratch / "mosaic") if spec.world_size > 1 else tempfile.mkdtemp(dir=spec.scratch)
        # It names its shared memory by the first free number from 0, for which unrelated runs would race.
        numbers = lambda: itertools.count(zlib.crc32(cache.encode(errors="replace")))  # noqa: E731
        # Its locks go to the temporary folder, which need not be the same for a host's ranks.
        locks = patched(dataset, "gettempdir", lambda: str(spec.scratch))
        with ranks_as_in(spec), patched(prefix, "_each_prefix_int", numbers), locks:
            super().__init__(
                streams=[_stream(spec, cache)],
                batch_size=spec.batch_size,
                predownload=spec.knobs["predownload"] * spec.batch_size,
                shuffle=spec.shuffle,
                shuffle_seed=spec.seed,
                shuffle_algo=spec.knobs["shuffle_algo"],
                shuffle_block_size=spec.knobs["shuffle_buffer"],
            )
        self.epoch_size = len(self.ids)
        self.length = -(-self.epoch_size // spec.world_size)
        # Every rank has the shared memory open, and forked workers inherit it. Unlinked, it cannot outlive a kill.
        if multiprocessing.get_start_method() == "fork":
            self.close()

    def close(self) -> None:
        """Unlink the shared memory that this rank made. Mosaic leaves that to `atexit`, which a fork skips."""
        arrays = (
            self._shared_barrier._arr,
            self._next_epoch.arr,
            self._cache_usage.arr,
            self._shard_states,
            self._shard_access_times,
        )
        for memory in (self._locals_shm, *(array.shm for array in arrays)):
            for segment in memory.created_shms:
                with suppress(FileNotFoundError):
                    segment.unlink()

    def end_threads(self) -> None:
        """Without workers, the threads of a broken-off epoch run in this process, and go on writing to the cache."""
        if hasattr(self, "_iterator"):
            self._event.set()
            self._iterator.non_blocking_exit()
            self._executor.shutdown()

    def resample_streams(self, epoch: int, stream_id: int | None = None) -> tuple[Ints, Ints]:
        """How many samples each shard gives to the epoch, and which. Mosaic then shards and shuffles just those."""
        shards = np.searchsorted(self.sample_offset_per_shard, self.ids, side="right")
        return np.unique(shards, return_counts=True)[1], self.ids

    def get_item(self, sample_id: int, retry: int = 7) -> Sample:
        row = super().get_item(sample_id, retry)
        bare = (field for field in self.arrays if isinstance(row[field.name], bytes))
        return self.work.process(row | {field.name: field.from_bytes(row[field.name]) for field in bare})

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        """After a failed download, Mosaic ends this worker's epoch without a word and leaves the others waiting."""
        try:
            super().prepare_shard(shard_id, blocking)
        except Exception as error:
            self.failure = error
            self._event.set()
            # Whoever waits for the shard now finds its file missing, and tries for itself.
            self._shard_states[shard_id] = dataset._ShardState.LOCAL
            if blocking:
                raise

    def __iter__(self) -> Iterator[Sample]:
        try:
            yield from super().__iter__()
        except RuntimeError:
            if self.failure is None:
                raise
        if self._event.is_set():
            raise RuntimeError(f"Mosaic could not fetch a shard: {self.failure!r}") from self.failure


class MosaicLoader:
    """Mosaic's state is the epoch and the samples that all ranks have had, so a checkpoint need hold no more."""

    def __init__(self, samples: MosaicDataset, spec: LoaderSpec) -> None:
        self.samples, self.spec, self.loader = samples, spec, data_loader(samples, spec)
        self.epoch = self.batches = 0

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        self.samples.next_epoch = self.epoch = epoch
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        done, self.batches = self.batches * self.spec.batch_size, 0
        if done >= self.samples.length:  # which Mosaic refuses
            return iter(())
        return self._rest(done * self.spec.world_size) if done else iter(self.loader)

    def close(self) -> None:
        end_workers(self.loader)
        self.samples.end_threads()
        self.samples.close()

    def _rest(self, done: int) -> Iterator[Any]:
        samples = self.samples
        with FileLock(self.spec.scratch / "resume.lock"):  # or a rank could read the shared state half written
            samples.load_state_dict(samples.state_dict(done, from_beginning=True) | {"epoch": self.epoch})
        try:
            batches = iter(self.loader)
            first = list(itertools.islice(batches, 1))
        finally:  # the host's workers have read the state by now, and Mosaic would apply it to earlier epochs too
            with suppress(FileNotFoundError):
                samples._resume_shm.shm.unlink()
        yield from itertools.chain(first, batches)


class _Downloader(S3Downloader):  # type: ignore[misc]
    """The same requests with our credentials. Mosaic's own client would also share its sockets with forked workers."""

    def __init__(self, s3: S3Access) -> None:
        super().__init__()
        self.s3 = s3

    def _download_file_impl(self, remote: str, local: str, timeout: float) -> None:
        bucket, key = split_url(remote)
        self.s3.client().download_file(bucket, key, local, Config=TransferConfig(use_threads=False))


def _stream(spec: LoaderSpec, cache: str) -> Any:
    if spec.location.s3 is None:
        return Stream(local=spec.location.root)
    stream = Stream(remote=spec.location.root, local=cache)
    stream._downloader = _Downloader(spec.location.s3)
    return stream
