"""LitData's writer, dataset and loader, made to do the shared work on the samples and ranks of a spec."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from botocore.config import Config
from filelock import FileLock
from litdata import Image, StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache, downloader, item_loader
from litdata.streaming.client import S3Client
from litdata.utilities.env import _DistributedEnv

from loaderbench.datasets.location import S3Access
from loaderbench.datasets.manifest import Manifest
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints, Sample
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.shared.credentials import as_in_boto3
from loaderbench.loaders.shared.epochs import end_workers
from loaderbench.loaders.shared.formats import SHUFFLED, positions

_LONG_RUN = 16  # consecutive rows
_ID_BYTES = 8  # LitData's blocks of tokens have no id, so each begins with its own
_HOST_COUNTS = ("GROUP_WORLD_SIZE", "NNODES", "SLURM_STEP_NUM_NODES")  # as torchrun, LitData and srun name it


def write_chunks(data: Prepared, shards: list[Ints], folder: Path, typed_images: bool) -> None:
    """With the writer behind `optimize()`, which used directly spawns nothing and keeps the order."""
    tokens, payload = _tokens_loader(data.manifest), data.manifest.schema.payload
    size = len(shards[0]) * (tokens.state_dict()["block_size"] if tokens else 1)  # it counts tokens, not blocks
    chunks = Cache(str(folder), chunk_size=size, item_loader=tokens)
    for position, row in enumerate(map(data.row, np.concatenate(shards).tolist())):
        value = row[payload.name]
        if tokens:
            chunks[position] = np.concatenate([np.array([row["id"]], np.int64).view(value.dtype), value])
        else:
            chunks[position] = {**row, payload.name: Image(bytes=value) if typed_images else value}
    chunks.done()
    chunks.merge()


def _tokens_loader(manifest: Manifest) -> Any:
    """LitData's reader of packed tokens, if the rows are nothing but flat arrays of one length."""
    schema, nbytes = manifest.schema, manifest.nbytes
    if schema.annotations or schema.payload.shape != (None,) or nbytes.min() != nbytes.max():
        return None
    return TokensLoader((_ID_BYTES + int(nbytes[0])) // np.dtype(schema.payload.dtype).itemsize)


class PyTreeLoader(item_loader.PyTreeLoader):  # type: ignore[misc]
    """For rows with typed images: reads only the row asked for. LitData checks this name against the index.

    To see whether a downloaded chunk that workers share is compressed, the base reads all of it again for each row.
    """

    def _load_batched_item(self, *_: object) -> object:
        return item_loader._BATCH_SKIP


class LitDataDataset(StreamingDataset):  # type: ignore[misc]
    def __init__(self, spec: LoaderSpec, **options: Any) -> None:
        super().__init__(spec.location.root, shuffle=spec.shuffle, seed=spec.seed, **options)
        self.work = spec.work
        fields = () if spec.work.decoder == "native" else spec.manifest.schema.fields  # its images come decoded
        self.byte_fields = [field.name for field in fields if field.kind == "bytes"]
        s3 = spec.location.s3
        self.plain_http = bool(s3 and s3.endpoint and s3.endpoint.startswith("http://"))
        self.renews_keys = bool(s3 and s3.renews)
        self.loader_epoch = torch.tensor(1)

    def transform(self, row: Any) -> Sample:
        if isinstance(row, np.ndarray):  # a block of tokens
            start = _ID_BYTES // row.itemsize
            return self.work.process({"id": row[:start].view(np.int64)[0], self.work.schema.payload.name: row[start:]})
        return self.work.process(row | {name: bytes(row[name]) for name in self.byte_fields})  # from views of a chunk

    def set_epoch(self, epoch: int) -> None:
        # Persistent workers count only the epochs that they finish: after a broken-off one their shares would overlap.
        self.loader_epoch.share_memory_().fill_(epoch)

    def __iter__(self) -> Iterator[Sample]:
        super().set_epoch(int(self.loader_epoch))
        if self.plain_http:
            downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # no public option reaches its downloader
        if self.renews_keys:  # its downloader would keep temporary keys for 45 minutes, however soon they expire
            # boto3 hands out keys that last at least 10 minutes more.
            S3Client.next_refresh_time = lambda _: datetime.now(UTC) + timedelta(minutes=9)
        samples: Iterator[Sample] = super().__iter__()
        return samples


class LitDataLoader(StreamingDataLoader):  # type: ignore[misc]
    _is_restored = _is_used_up = False

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        if state or self._is_restored:  # persistent workers keep the state that they started with
            end_workers(self)
            self.dataset.reset_state_dict()
        self.restore, self.current_epoch, self._is_restored = False, epoch, bool(state)  # it counts epochs from 1
        if state:
            # The same data may lie elsewhere by now, and the cache always does.
            stream = self.dataset
            places = {"input_dir_path": stream.input_dir.path, "input_dir_url": stream.input_dir.url}
            self.load_state_dict(
                state | {"dataset": state["dataset"] | places | {"cache_dir_path": stream.cache_dir.path}}
            )
        self._is_used_up = bool(state) and not self.restore  # saved at an epoch's end: it would start the next

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()
        # With workers, this process's copy of the dataset never iterates, so it may hold an epoch that is long over.
        return state | {"dataset": state["dataset"] | {"current_epoch": self.current_epoch}}

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self._is_used_up else super().__iter__()

    def close(self) -> None:
        # The loader and its iterator hold each other, so persistent workers would live until a garbage collection.
        end_workers(self)


def open_dataset(spec: LoaderSpec) -> LitDataDataset:
    s3, kept = spec.location.s3, positions(spec)
    options = {"max_pre_download": spec.knobs["max_pre_download"], **_reading_options(spec, kept)}
    if s3:
        options |= {"cache_dir": str(spec.scratch / "chunks"), "storage_options": _client_options(s3)}
    if s3 and s3.renews:
        options["session_options"] = {"profile_name": s3.profile}
    if s3 and len(kept) < len(spec.manifest):
        # It counts a chunk once for each run of kept rows in it, and would evict chunks that it still needs.
        options["max_cache_size"] = sys.maxsize
    with FileLock(spec.scratch / "open.lock"):  # a rank that finds the cache folder half made deletes it
        dataset = LitDataDataset(spec, **options)

    # LitData keeps each host to its own chunks, so that later epochs come from the host's cache. But told of several
    # hosts, it gives both of two neighbours the chunk on their border. So each host is given its part as a subset.
    hosts = _host_count(spec.world_size) if s3 and SHUFFLED in spec.files else 1
    host, local_rank = divmod(spec.rank, spec.world_size // hosts)
    kept = np.array_split(kept, hosts)[host]
    dataset.distributed_env = _DistributedEnv(spec.world_size // hosts, local_rank, num_nodes=1)
    dataset.set_drop_last(spec.world_size > 1)
    if spec.world_size > 1 and dataset.posix_fast:
        # On NFS and the like it would assign whole chunks, and cut every share down to the smallest.
        dataset.posix_fast = replace(dataset.posix_fast, kind="posix")
    return dataset if len(kept) == len(spec.manifest) else dataset.subset(kept.tolist())


def _reading_options(spec: LoaderSpec, kept: Ints) -> dict[str, Any]:
    window = spec.knobs["item_shuffle_window"]
    if spec.work.decoder == "native":  # images are read one by one, so shuffling a chunk whole costs nothing
        return {"item_loader": PyTreeLoader(), "item_shuffle_window": window or 0}
    batch_decode: int | str = 1
    if spec.location.s3:
        # A downloaded chunk that workers share cannot be read row by row. With short runs of kept rows, though, most
        # of a long window would be decoded in vain.
        runs = 1 + np.count_nonzero(np.diff(kept) != 1)
        batch_decode = "auto" if len(kept) >= _LONG_RUN * runs else 2
    return {"item_loader": _tokens_loader(spec.manifest), "item_shuffle_window": window, "batch_decode": batch_decode}


def _host_count(ranks: int) -> int:
    """From a variable that is the same on every rank. 1 unless the hosts can have equal numbers of ranks."""
    hosts = next((int(os.environ[name]) for name in _HOST_COUNTS if os.environ.get(name, "").isdecimal()), 1)
    return hosts if hosts and ranks % hosts == 0 else 1


def _client_options(s3: S3Access) -> dict[str, Any]:
    # Its own 1,000 attempts would wait hours for a server that is gone.
    config = Config(retries={"mode": "standard", "max_attempts": 5}, connect_timeout=10, read_timeout=30)
    return {**as_in_boto3(s3), "verify": s3.ca_bundle, "config": config}
