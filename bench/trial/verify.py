"""The task that audits whole epochs: first with randomness off against the source, then with it on."""

from dataclasses import replace
from statistics import fmean

from loaderbench.audit import order
from loaderbench.audit.order import IdAudit
from loaderbench.datasets.audit import ContentAudit
from loaderbench.datasets.in_place import reference
from loaderbench.datasets.prepared import Prepared
from loaderbench.datasets.schema import Work
from loaderbench.errors import Unsupported
from loaderbench.timing.loop import Epoch, Loop, Step
from loaderbench.timing.protocols import Method
from loaderbench.trial.job import Outcome, TrialJob
from loaderbench.trial.opening import CustomUnderTest, LibraryUnderTest, LoaderUnderTest
from loaderbench.trial.rank import RankContext

EpochsByRank = list[list[Epoch]]


def run(job: TrialJob, context: RankContext) -> Outcome:
    tested: LoaderUnderTest
    if job.data is None:
        tested = CustomUnderTest(job, context)
        if not tested.is_audited:
            raise Unsupported("With loader.audit=false there is nothing to verify.")
        ranks = _read_epochs(tested, None, 2, job.method)
        audit = tested.audit(ranks)
        if audit.duplicates is None:
            raise Unsupported("The batches have no `id` entry, so there is nothing to verify.")
    else:
        tested = LibraryUnderTest(job, job.data, context)
        ranks, audit = _audit_library(
            tested, reference(job.data.samples.folder, tested.spec.manifest, job.data.location)
        )
    if job.config.phase == "train":
        if not all(len(epoch) for epochs in ranks for epoch in epochs) and len(ranks) > 1:
            raise Unsupported(f"One of the {len(ranks)} ranks got no samples, so none could step: use fewer ranks.")
        audit.dropped += _beyond_equal_steps(ranks)
    problems = dict.fromkeys(audit.problems)
    outcome = Outcome("invalid" if problems else "ok", " ".join(problems), tested.metrics | audit.metrics())
    if not problems:
        outcome.metrics["shuffle_quality"] = tested.shuffle_quality(ranks)
        fewest = min(len(epochs[0]) + len(epochs[0].skipped_ids) for epochs in ranks)
        # The resume audit follows if it is given an epoch's batches. It needs two, to stop between them.
        outcome.returned = fewest if fewest > 1 and "resume" not in outcome.metrics else None
    return outcome


def _audit_library(tested: LibraryUnderTest, data: Prepared) -> tuple[EpochsByRank, IdAudit]:
    work, config, comm = tested.spec.work, tested.config, tested.context.comm
    found: list[str | None] = []
    first_pass = IdAudit()
    *earlier, last = tested.modality.audit().passes(work)
    for plain in earlier:
        ranks, content = _read_content(tested, data, plain, 1)
        first_pass = tested.audit(ranks)
        found += content.found()
    ranks, content = _read_content(tested, data, last, 2)
    audit = tested.audit(ranks)
    found += content.found()
    found.append(
        content.augmentation_problem([batch for own in comm.all_gather(content.augmentations) for batch in own])
    )
    if config.shuffle:
        found.append(order.shuffle_problem(ranks))
    elif tested.adapter.supports.ordered and tested.share.world_size == 1 and not config.bucketing:
        found.append(order.order_problem(ranks[comm.rank][-1], tested.share.ids(), config.batch_size))
    by_rank = [[problem for problem in own if problem] for own in comm.all_gather(found)]
    audit.problems = (audit.problems or first_pass.problems) + next(filter(None, by_rank), [])
    return ranks, audit


def _read_content(
    tested: LibraryUnderTest, data: Prepared, work: Work, epochs: int
) -> tuple[EpochsByRank, ContentAudit]:
    scratch = tested.context.scratch / f"cache-{epochs}"
    scratch.mkdir(exist_ok=True)
    tested.spec = replace(tested.spec, work=work, scratch=scratch)
    tolerance = tested.adapter.pixel_tolerance(tested.spec)
    content = tested.modality.audit()(data, work, tested.config.batch_size, tolerance)
    ranks = _read_epochs(tested, content, epochs)
    by_rank = zip(tested.context.comm.all_gather(content.difference_from_stock()), ranks, strict=True)
    if known := [
        (difference, own[0].table()["samples"].sum()) for difference, own in by_rank if difference is not None
    ]:
        tested.metrics["pixel_difference"] = fmean(*zip(*known, strict=True))
    return ranks, content


def _read_epochs(tested: LoaderUnderTest, step: Step | None, epochs: int, method: Method | None = None) -> EpochsByRank:
    """Each rank reads to its own end, so that every sample is seen."""
    context = tested.context
    context.cleanup.close()  # closes the previous pass's loader
    loader = tested.open()
    if not tested.can_resume(loader):
        tested.metrics["resume"] = "unsupported"
    loop = Loop(loader, step, tested.reader(loader), context.comm, lockstep=False, heartbeat=context.heartbeat)
    if method:
        method.for_own(loop)  # sets the time after which a user's loader is taken to be endless
    for _ in range(epochs):
        loop.start_epoch()
        loop.finish_epoch()
        loop.epochs[-1].bring_ids_to_host()
    return context.comm.all_gather(loop.epochs)


def _beyond_equal_steps(ranks: EpochsByRank) -> int:
    """The samples that training would drop, since it stops when the first rank runs dry."""
    passes = [(min(map(len, epochs)), epochs) for epochs in zip(*ranks, strict=True)]
    return sum(int(epoch.table()["samples"][steps:].sum()) for steps, epochs in passes for epoch in epochs)
