"""The tasks that measure a part of the job. Each goes through the same timed loop as a whole trial."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, get_worker_info

from loaderbench.audit.order import IdAudit
from loaderbench.datasets.in_place import reference
from loaderbench.datasets.prepared import Prepared
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.shared.torch_loader import EpochSampler
from loaderbench.timing.counting import is_empty
from loaderbench.timing.loop import Epoch
from loaderbench.timing.protocols import Method
from loaderbench.timing.window import Queue
from loaderbench.trial import opening
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.opening import LibraryUnderTest, LoaderUnderTest, loader_under_test
from loaderbench.trial.rank import RankContext
from loaderbench.trial.run import measure_loader

_HELD_SAMPLES = 128
_REPLAYED_BATCHES = 40
_VARIED_BATCHES = 48  # a multiple of the batches that bucketing sorts together


class _Stages:
    """A dataset that stops after the stage `last`. It returns only the id, so collating and copying cost nothing."""

    def __init__(self, spec: LoaderSpec, data: Prepared, last: str, bytes_per_sample: int) -> None:
        self.spec, self.last, self.bytes_per_sample = spec, last, bytes_per_sample
        ids = np.intersect1d(spec.ids(), data.at_hand()) if spec.manifest.origin else spec.ids()
        ids = ids if len(ids) else data.at_hand()
        self.held = [data.row(id) for id in ids[:: -(-len(ids) // _HELD_SAMPLES)].tolist()] if spec.files else []
        self.streams: Iterator[IO[bytes]] | None = None
        self.stream: IO[bytes] | None = None

    def __getitem__(self, id: int) -> int:
        manifest, work = self.spec.manifest, self.spec.work
        if self.held:
            # Only the library can parse its format, so its bytes are read in bulk and a similar sample is decoded.
            self._read_in_bulk()
            row = self.held[id % len(self.held)]
        else:
            row = manifest.row(id, manifest.read(self.spec.location, id))
        if self.last == "decode":
            work.decode_row(row)
        elif self.last == "transform":
            sample = work.process(row)
            if self.spec.device == "cpu":  # normalising then takes the same cores, and is no overhead of the loader
                work.finish(sample)
        return id

    def _read_in_bulk(self) -> None:
        if self.streams is None:
            worker, files = get_worker_info(), self.spec.files
            readers = self.spec.world_size * (worker.num_workers if worker else 1)
            first = len(files) * (self.spec.rank + self.spec.world_size * (worker.id if worker else 0)) // readers
            self.streams = map(self.spec.location.open, itertools.cycle(files[first:] + files[:first]))
        wanted = self.bytes_per_sample
        while wanted:
            self.stream = self.stream or next(self.streams)
            chunk = self.stream.read(wanted)
            wanted -= len(chunk)
            if not chunk:
                self.stream.close()
                self.stream = None


class _BriefWarmUp(EpochSampler):
    """Its first epoch has only a batch for each worker, which is enough to start them."""

    def __iter__(self) -> Iterator[int]:
        count = max(self.spec.workers, 1) * self.spec.batch_size if self.epoch == 0 else None
        yield from itertools.islice(super().__iter__(), count)


class _Part(LoaderUnderTest):
    """The job's samples up to a stage, in a bare DataLoader with the job's workers."""

    def __init__(self, job: TrialJob, context: RankContext, last: str) -> None:
        super().__init__(job, context)
        assert job.data is not None
        library = LibraryUnderTest(job, job.data, context)
        self.spec = opening.sharded(library.spec, job.config)
        # A filter by scan reads the whole of the data for the samples that it keeps.
        per_epoch = len(library.spec.ids() if library.adapter.supports.filter == "scan" else self.spec.manifest)
        data = reference(job.data.samples.folder, self.spec.manifest, job.data.location)
        self.stages = _Stages(self.spec, data, last, max(1, job.data.nbytes // per_epoch))
        method = job.method
        self._first_epoch_is_warm_up = (
            method.protocol == "steady" and method.whole and not (method.once or method.long_s)
        )

    def _open(self) -> Iterable[Any]:
        spec, stages = self.spec, self.stages
        options = {"num_workers": spec.workers, "persistent_workers": spec.workers > 0, "collate_fn": _ids_only}
        sampler = _BriefWarmUp(spec) if self._first_epoch_is_warm_up else EpochSampler(spec)
        return DataLoader(stages, spec.batch_size, sampler=sampler, **options)  # type: ignore[arg-type]

    def audit(self, ranks: Sequence[Sequence[Epoch]]) -> IdAudit:
        return IdAudit()  # no library is at work, and a brief warm-up would read as lost samples


class _Replay(LoaderUnderTest):
    """The real loader's first batch, over and over; or many of them, where their lengths differ."""

    def __init__(self, job: TrialJob, context: RankContext) -> None:
        super().__init__(job, context)
        self.real = loader_under_test(job, context)
        self.model_spec, self.reader = self.real.model_spec, self.real.reader  # type: ignore[method-assign]
        self.finish = self.real.finish

    def _open(self) -> Iterable[Any]:
        lengths_differ = self.real.modality.can_bucket if isinstance(self.real, LibraryUnderTest) else self.real.units
        count = _VARIED_BATCHES if lengths_differ else 1
        first = list(itertools.islice(itertools.filterfalse(is_empty, self.real.open()), count))
        batches = tree_map_only(torch.Tensor, lambda x: x.clone().pin_memory() if x.is_pinned() else x.clone(), first)
        self.context.cleanup.close()  # or the real loader's workers would go on filling their queue
        without_ids = [{k: v for k, v in b.items() if k != "id"} if isinstance(b, Mapping) else b for b in batches]
        return without_ids * -(-_REPLAYED_BATCHES // max(len(first), 1))

    def audit(self, ranks: Sequence[Sequence[Epoch]]) -> IdAudit:
        return IdAudit()


def _ids_only(ids: list[int]) -> dict[str, list[int]]:
    return {"id": ids}


def _up_to(last: str, job: TrialJob, context: RankContext) -> Outcome:
    outcome = measure_loader(part := _Part(job, context, last), job, context)
    outcome.metrics["needed_mb"] = part.stages.bytes_per_sample * outcome.metrics.get("total_samples", 0) / 1e6
    return outcome


read, decode, transform = (partial(_up_to, last) for last in ("read", "decode", "transform"))


def step(job: TrialJob, context: RankContext) -> Outcome:
    method = Method(protocol="steady", seconds=job.method.seconds, queue=Queue(0, 1), whole=job.config.phase == "eval")
    return measure_loader(_Replay(job, context), replace(job, method=method), context)
