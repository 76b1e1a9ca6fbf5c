"""A LitData StreamingDataset that does the shared work, on the samples and ranks of a spec."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from botocore.config import Config
from filelock import FileLock
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import downloader
from litdata.utilities.env import _DistributedEnv

from loaderbench.datasets.location import S3Access
from loaderbench.datasets.schema import Sample
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.litdata import blocks
from loaderbench.loaders.shared.credentials import as_in_boto3
from loaderbench.loaders.shared.epochs import end_workers

LONG_RUN = 16  # consecutive samples


class Stream(StreamingDataset):  # type: ignore[misc]
    def __init__(self, spec: LoaderSpec, **options: Any) -> None:
        super().__init__(spec.location.root, shuffle=spec.shuffle, seed=spec.seed, **options)
        self.work = spec.work
        fields = () if spec.work.decoder == "native" else spec.manifest.schema.fields  # its images come decoded
        self.byte_fields = [field.name for field in fields if field.kind == "bytes"]
        s3 = spec.location.s3
        self.plain_http = bool(s3 and s3.endpoint and s3.endpoint.startswith("http://"))
        self.loader_epoch = torch.tensor(1)

    def transform(self, row: Any) -> Sample:
        if isinstance(row, np.ndarray):
            return self.work.process(blocks.to_row(self.work.schema.payload, row))
        return self.work.process(row | {name: bytes(row[name]) for name in self.byte_fields})  # from views of a chunk

    def set_epoch(self, epoch: int) -> None:
        # Persistent workers count only the epochs that they finish: after a broken-off one their shares would overlap.
        self.loader_epoch.share_memory_().fill_(epoch)

    def __iter__(self) -> Iterator[Sample]:
        super().set_epoch(int(self.loader_epoch))
        if self.plain_http:
            downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # no public option reaches its downloader
        samples: Iterator[Sample] = super().__iter__()
        return samples


class Loader(StreamingDataLoader):  # type: ignore[misc]
    _is_restored = _is_used_up = False

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        if state or self._is_restored:  # workers keep the state that they were born with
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
        self._is_used_up = bool(state) and not self.restore  # it would go on to the next epoch

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = super().state_dict()
        # With workers, this process's copy of the dataset never iterates, so it may hold an epoch that is long over.
        return state | {"dataset": state["dataset"] | {"current_epoch": self.current_epoch}}

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self._is_used_up else super().__iter__()

    def close(self) -> None:
        # The loader and its iterator hold each other, so persistent workers would live until a garbage collection.
        end_workers(self)


def open_stream(spec: LoaderSpec) -> Stream:
    ids, s3 = spec.ids(), spec.location.s3
    whole = len(ids) == len(spec.manifest)
    options = {name: spec.knobs[name] for name in ("max_pre_download", "item_shuffle_window")}
    options["item_loader"] = blocks.item_loader(spec.manifest)
    # Row by row, as it reads its own image types. But a downloaded chunk that workers share is then read whole for
    # each row, which only a scattered subset can afford: there each short run counts as a chunk of its own.
    runs = 1 + np.count_nonzero(np.diff(ids) != 1)
    options["batch_decode"] = "auto" if s3 and len(ids) >= LONG_RUN * runs else 1
    if s3:
        options |= {"cache_dir": str(spec.scratch / "chunks"), "storage_options": _client_options(s3)}
    if s3 and s3.renews:
        options["session_options"] = {"profile_name": s3.profile}
    if s3 and not whole:
        options["max_cache_size"] = sys.maxsize  # it would count a chunk once per run, and evict what it still needs
    with FileLock(spec.scratch / "open.lock"):  # a rank that finds the cache folder half made deletes it
        stream = Stream(spec, **options)

    # Left alone it would ask the process group, and split a rank's own subset once more.
    stream.distributed_env = _DistributedEnv(spec.world_size, spec.rank, num_nodes=1)
    stream.set_drop_last(spec.world_size > 1)
    if spec.world_size > 1 and stream.posix_fast:
        # On NFS and the like it would assign whole chunks, and cut every share down to the smallest.
        stream.posix_fast = replace(stream.posix_fast, kind="posix")
    return stream if whole else stream.subset(ids.tolist())


def _client_options(s3: S3Access) -> dict[str, Any]:
    # Its own 1,000 attempts would wait hours for a server that is gone.
    config = Config(retries={"mode": "standard", "max_attempts": 5}, connect_timeout=10, read_timeout=30)
    return {**as_in_boto3(s3, can_renew=True), "verify": s3.ca_bundle, "config": config}
