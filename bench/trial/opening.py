"""From a configuration to an open loader, a library's or the user's own, as one rank sees it."""

import gc
import importlib
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from loaderbench import user_code
from loaderbench.audit.order import IdAudit, audit_ids, quality_of, with_way_out
from loaderbench.datasets.modality import DECODER_MODULES, find_modality
from loaderbench.datasets.padding import Buckets, Pooled
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Ints
from loaderbench.loaders.adapter import Adapter, LoaderSpec, Spec
from loaderbench.loaders.registry import Custom, find_adapter
from loaderbench.models.steps import ModelSpec
from loaderbench.results.columns import Metrics
from loaderbench.settings import Config
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.loop import Epoch
from loaderbench.trial.job import THREADS_PER_WORKER, ConversionJob, Data, Outcome, TrialJob

if TYPE_CHECKING:
    from loaderbench.trial.rank import RankContext


def loader_under_test(job: TrialJob, context: "RankContext") -> "LoaderUnderTest":
    return CustomUnderTest(job, context) if job.data is None else LibraryUnderTest(job, job.data, context)


class LoaderUnderTest(ABC):
    """The loader that a trial measures. The constructor does the imports, and `open` all that counts as `init_s`."""

    units: Callable[[Any], Any] | None = None  # the user's function that counts a batch's tokens or other units
    finish: Callable[[Any], Any] | None = None  # the transforms that run on the step's device

    def __init__(self, job: TrialJob, context: "RankContext") -> None:
        self.config, self.context = job.config, context
        self.basic = basic_spec(job.config, context.comm.rank, context.comm.size, job.seed, str(context.device))
        self.metrics = Metrics(threads_per_worker=THREADS_PER_WORKER)

    def open(self) -> Iterable[Any]:
        seed_rank(self.basic.seed, self.basic.rank)
        loader = self._open()
        self.context.cleanup.callback(getattr(loader, "close", lambda: None))
        self.context.report_progress()
        return loader

    def reader(self, loader: Iterable[Any], watch: Callable[[Any], bool] | None = None) -> BatchReader:
        return BatchReader(self.config.batch_size, watch=watch)

    def model_spec(self) -> ModelSpec:
        return ModelSpec(**vars(self.basic))

    def audit(self, ranks: Sequence[Sequence[Epoch]]) -> IdAudit:
        return audit_ids(ranks)

    def shuffle_quality(self, ranks: Sequence[Sequence[Epoch]]) -> float | None:
        return quality_of(ranks, None)

    def can_resume(self, loader: Iterable[Any]) -> bool:
        return has_state(loader)

    @abstractmethod
    def _open(self) -> Iterable[Any]: ...


class CustomUnderTest(LoaderUnderTest):
    """The user's own loader (`loader=custom`), which brings its own data."""

    def __init__(self, job: TrialJob, context: "RankContext") -> None:
        super().__init__(job, context)
        self.adapter, knobs = Custom(), job.config.loader.knobs
        self.is_audited = knobs.get("audit") is not False
        self._count = user_code.load(knobs["count"]) if knobs.get("count") else None
        self.units = user_code.load(knobs["units"]) if knobs.get("units") else None
        user_code.load(knobs["factory"])  # so that its imports do not count as init_s

    def _open(self) -> Iterable[Any]:
        return self.adapter.open(self.basic)

    def reader(self, loader: Iterable[Any], watch: Callable[[Any], bool] | None = None) -> BatchReader:
        return BatchReader(self.config.batch_size, self._count, watch, loader=loader, ids=self.is_audited)

    def model_spec(self) -> ModelSpec:
        return ModelSpec(**vars(self.adapter.users_spec(self.basic)))

    def audit(self, ranks: Sequence[Sequence[Epoch]]) -> IdAudit:
        audit = audit_ids(ranks)
        audit.problems = with_way_out(audit.problems, "loader.audit=false")
        return audit


class LibraryUnderTest(LoaderUnderTest):
    """A library's loader over prepared data. `spec` describes all ranks' samples, and `share` this rank's."""

    def __init__(self, job: TrialJob, data: Data, context: "RankContext") -> None:
        super().__init__(job, context)
        config = job.config
        self.adapter = find_adapter(config.loader.name, config.loader.knobs.get("adapter"))
        self.metrics["loader_version"] = import_library(self.adapter, config.decoder)
        if data.location.s3:
            import boto3  # noqa: F401  # so that it does not count as init_s
        self.spec = loader_spec(config, data, self.basic, context.scratch / "cache")
        self.modality = find_modality(self.spec.manifest.schema.modality)
        self.share: LoaderSpec = self.spec
        self.finish = self.spec.work.finish if self.spec.work.finishes_on_device else None
        self.metrics["decoded_by"] = self.adapter.decoder(self.spec)
        self.metrics["filtered_by"] = None if data.samples.classes is None else self.adapter.supports.filter

    def _open(self) -> Iterable[Any]:
        self.share = sharded(self.spec, self.config)
        return open_share(self.adapter, self.share, self.config)

    def can_resume(self, loader: Iterable[Any]) -> bool:
        return self.adapter.resume(self.share) != "unsupported"

    def shuffle_quality(self, ranks: Sequence[Sequence[Epoch]]) -> float | None:
        return quality_of(ranks, self.spec.ids())

    def model_spec(self) -> ModelSpec:
        classes = self.modality.num_classes(self.spec.manifest)
        return ModelSpec(**vars(self.basic), num_classes=classes, work=self.spec.work)

    def audit(self, ranks: Sequence[Sequence[Epoch]]) -> IdAudit:
        asked = pooled(self.share, self.config)
        evening_out = self.adapter.evening_out(asked) if asked.world_size > 1 else (0, 0)
        return audit_ids(ranks, self.spec.ids(), evening_out)


def basic_spec(config: Config, rank: int, size: int, seed: int, device: str) -> Spec:
    return Spec(
        batch_size=config.batch_size,
        workers=config.workers,
        rank=rank,
        world_size=size,
        seed=seed,
        shuffle=config.shuffle,
        phase=config.phase,
        device=device,
        knobs=config.loader.knobs,
    )


def loader_spec(config: Config, data: Data, basic: Spec, scratch: Path) -> LoaderSpec:
    manifest = Prepared.open(data.samples.folder).manifest
    scratch.mkdir(exist_ok=True)
    return LoaderSpec(
        **vars(basic),
        location=data.location,
        files=data.files,
        manifest=manifest,
        work=find_modality(manifest.schema.modality).work(config, manifest),
        scratch=scratch,
        classes=data.samples.classes,
    )


def sharded(spec: LoaderSpec, config: Config) -> LoaderSpec:
    """The spec of this rank's share, where loaderbench shards the samples and not the library."""
    sharding = config.sharding_among(spec.world_size)
    if sharding is None:
        return spec
    ids = spec.manifest.by_shape(spec.ids()) if config.rect else spec.ids()
    scratch = spec.scratch / f"rank-{spec.rank}"  # the library sees one rank, so ranks must not share its cache
    scratch.mkdir(exist_ok=True)
    subset = share(ids, sharding, spec.rank, spec.world_size, spec.batch_size)
    return replace(spec, subset=subset, rank=0, world_size=1, scratch=scratch)


def share(ids: Ints, sharding: str, rank: int, ranks: int, batch_size: int) -> Ints:
    """The ids that a rank gets under `sharding=strided`, `rank0` or `contiguous`."""
    if sharding == "strided":
        return ids[rank::ranks]
    if sharding == "rank0":
        return ids if rank == 0 else ids[:0]
    # One block of whole batches, the same batches as on a single rank. The first ranks take the remainder.
    each, remainder = divmod(-(-len(ids) // batch_size), ranks)
    first = rank * each + min(rank, remainder)
    return ids[first * batch_size : (first + each + (rank < remainder)) * batch_size]


def pooled(spec: LoaderSpec, config: Config) -> LoaderSpec:
    """What the library is asked for: with bucketing, several batches at a time."""
    if not config.bucketing:
        return spec
    return replace(spec, batch_size=config.pool * spec.batch_size, work=Pooled(spec.work, spec.batch_size))


def open_share(adapter: Adapter, spec: LoaderSpec, config: Config) -> Iterable[Any]:
    """The loader of a spec from `sharded`. A rank without samples gets an empty one."""
    if spec.subset is not None and not len(spec.subset):
        return ()
    _keep_garbage_from_workers()
    loader = adapter.open(pooled(spec, config))
    return Buckets(loader, spec.seed if spec.shuffle else None) if config.bucketing else loader


@cache
def _keep_garbage_from_workers() -> None:
    """A forked worker aborts if it collects a pinned or CUDA tensor that an earlier epoch left in a cycle."""
    os.register_at_fork(after_in_child=gc.freeze)


def import_library(adapter: Adapter, decoder: str = "pil") -> str:
    """Import before the clock starts, and return the version that this process really has."""
    for module in (*adapter.package.modules, *filter(None, [DECODER_MODULES.get(decoder)])):
        importlib.import_module(module)
    return metadata.version(adapter.package.distribution)


def code_of(config: Config) -> dict[str, str]:
    """The hash of each file of the user's own that this process has imported or may import, by its path."""
    choices = (config.loader, config.model, config.transform)
    references = [choice.knobs.get(knob) for choice in choices for knob in ("factory", "adapter")]
    adapter = find_adapter(config.loader.name, config.loader.knobs.get("adapter"))
    own, named = adapter.code(config.loader.knobs) if isinstance(adapter, Custom) else ([], None)
    references += own
    if not any(references):
        return {}
    files = [*user_code.source_files(*filter(None, references), further=named), *user_code.imported()]
    return {str(file): user_code.file_hash(file) for file in files if file.is_file()}


def seed_rank(seed: int, rank: int) -> None:
    """Seed the global generators differently on each rank, so that ranks augment differently."""
    own = int(np.random.SeedSequence([seed, rank]).generate_state(1)[0])
    random.seed(own)
    np.random.seed(own)
    torch.manual_seed(own)


def has_state(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def convert(job: ConversionJob, context: "RankContext") -> Outcome:
    """The task that writes a library's format."""
    loader = job.config.loader
    adapter = find_adapter(loader.name, loader.knobs.get("adapter"))
    import_library(adapter)
    data = Prepared.open(job.prepared)
    layout = adapter.layout(job.config.keys(), int(data.manifest.nbytes.sum()))
    adapter.write(data, job.folder, {**loader.knobs, **layout})
    return Outcome()
