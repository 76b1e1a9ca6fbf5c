"""The loader under test, a library's or the user's own, as one rank sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from loaderbench import user_code
from loaderbench.audit.order import IdAudit, audit_ids, quality_of, with_way_out
from loaderbench.datasets.modality import find_modality
from loaderbench.loaders.adapter import LoaderSpec
from loaderbench.loaders.registry import Custom, find_adapter
from loaderbench.models.steps import ModelSpec
from loaderbench.results.columns import Metrics
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.loop import Epoch
from loaderbench.trial import opening
from loaderbench.trial.job import THREADS_PER_WORKER, Data, TrialJob
from loaderbench.trial.resumable import has_state
from loaderbench.trial.supervisor import RankContext


class LoaderUnderTest(ABC):
    """Making one does the imports; `open` does all that counts as `init_s`."""

    units: Callable[[Any], Any] | None = None  # the user's function that counts a batch's
    finish: Callable[[Any], Any] | None = None  # the part of the work that is left to the step's device

    def __init__(self, job: TrialJob, context: RankContext) -> None:
        self.config, self.context = job.config, context
        self.basic = opening.basic_spec(job.config, context.comm.rank, context.comm.size, job.seed, str(context.device))
        self.metrics = Metrics(threads_per_worker=THREADS_PER_WORKER)

    def open(self) -> Iterable[Any]:
        opening.seed_rank(self.basic.seed, self.basic.rank)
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


class OwnLoader(LoaderUnderTest):
    def __init__(self, job: TrialJob, context: RankContext) -> None:
        super().__init__(job, context)
        self.adapter, knobs = Custom(), job.config.loader.knobs
        self.is_audited = knobs.get("audit") is not False
        self._count = user_code.load(knobs["count"]) if knobs.get("count") else None
        self.units = user_code.load(knobs["units"]) if knobs.get("units") else None
        user_code.load(knobs["factory"])  # for its imports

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


class Library(LoaderUnderTest):
    def __init__(self, job: TrialJob, data: Data, context: RankContext) -> None:
        super().__init__(job, context)
        config = job.config
        self.adapter = find_adapter(config.loader.name, config.loader.knobs.get("adapter"))
        self.metrics["loader_version"] = opening.import_library(self.adapter, config.decoder)
        if data.location.s3:
            import boto3  # noqa: F401  # as much an import as the library's
        self.spec = opening.loader_spec(config, data, self.basic, context.scratch / "cache")
        self.modality = find_modality(self.spec.manifest.schema.modality)
        self.share: LoaderSpec = self.spec
        self.finish = self.spec.work.finish if self.spec.work.finishes_on_device else None
        self.metrics["decoded_by"] = self.adapter.decoder(self.spec)
        self.metrics["filtered_by"] = None if data.samples.classes is None else self.adapter.supports.filter

    def _open(self) -> Iterable[Any]:
        self.share = opening.sharded(self.spec, self.config)
        return opening.open_share(self.adapter, self.share, self.config)

    def can_resume(self, loader: Iterable[Any]) -> bool:
        return self.adapter.resume(self.share) != "unsupported"

    def shuffle_quality(self, ranks: Sequence[Sequence[Epoch]]) -> float | None:
        return quality_of(ranks, self.spec.ids())

    def model_spec(self) -> ModelSpec:
        classes = self.modality.num_classes(self.spec.manifest)
        return ModelSpec(**vars(self.basic), num_classes=classes, work=self.spec.work)

    def audit(self, ranks: Sequence[Sequence[Epoch]]) -> IdAudit:
        asked = opening.pooled(self.share, self.config)
        evening_out = self.adapter.evening_out(asked) if asked.world_size > 1 else (0, 0)
        return audit_ids(ranks, self.spec.ids(), evening_out)


def loader_under_test(job: TrialJob, context: RankContext) -> LoaderUnderTest:
    return OwnLoader(job, context) if job.data is None else Library(job, job.data, context)
