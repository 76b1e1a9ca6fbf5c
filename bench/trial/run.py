"""The task that measures."""

import os
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from typing import cast

import psutil
import torch

from loaderbench import processes
from loaderbench.audit.order import IdAudit, empty_batches
from loaderbench.cores import CoreTimes, contention, usable_cores
from loaderbench.datasets.audit import LayoutWatch
from loaderbench.models.steps import build_consumer
from loaderbench.models.transfer import on_device
from loaderbench.processes import ResourceUsage, cpu_seconds, resource_usage
from loaderbench.ranks.barrier import Barrier, StalenessBarrier
from loaderbench.ranks.communicator import Communicator
from loaderbench.ranks.process_group import GroupCommunicator
from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.timing.aggregator import Aggregator, UnitCounter, units_as_counted, units_by_id
from loaderbench.timing.batches import joined_ids
from loaderbench.timing.cpu_costs import cpu_costs
from loaderbench.timing.cpu_meter import CpuMeter
from loaderbench.timing.device import DeviceTimer
from loaderbench.timing.loop import Epoch, Loop
from loaderbench.timing.window import Floats
from loaderbench.trial.job import THREADS_PER_WORKER, Outcome, TrialJob
from loaderbench.trial.memory_growth import MemoryWatch, growth_figures
from loaderbench.trial.opening import LibraryUnderTest, LoaderUnderTest, loader_under_test
from loaderbench.trial.rank import RankContext, trial_clock

_THREAD_VALUES = 2**16  # torch gives a thread no smaller part of a tensor than half of this


@dataclass(frozen=True)
class _RankReport:
    epochs: list[Epoch]
    init_s: float
    cpu_s: float
    usage: ResourceUsage
    layout: LayoutWatch | None
    counter_reads: int
    units: Floats | None


def run(job: TrialJob, context: RankContext) -> Outcome:
    return measure_loader(loader_under_test(job, context), job, context)


def measure_loader(tested: LoaderUnderTest, job: TrialJob, context: RankContext) -> Outcome:
    config, comm = job.config, context.comm
    meter, spec = CpuMeter(context.threads), tested.model_spec()
    with meter.leaving_out_new_threads():
        consumer = build_consumer(config.model, spec, max(1, usable_cores() // context.local_ranks))
        _start_model_threads()
    step = on_device(consumer.step, context.device, config, tested.finish)
    is_real_model = "model_threads" in consumer.metrics
    step = meter.watching(step) if step and is_real_model else step
    device = consumer.device or (torch.cuda if context.device.type == "cuda" else None)
    timer = DeviceTimer(step, device) if step and device else None
    counter = UnitCounter(tested.units, timer or step) if tested.units else None
    layout = None
    if isinstance(tested, LibraryUnderTest):
        layout = tested.modality.audit().layout(tested.spec.work, config.batch_size)
    staleness, clock = _staleness_barrier(job, comm), trial_clock(context.heartbeat)

    def on_warm() -> None:
        meter.list_anew()  # or a worker's start-up might first be seen within the window
        context.report_warm()

    comm.barrier()
    cpu_before, cores_before, opened = cpu_seconds(processes.tree()), CoreTimes.now(), clock()
    loader = tested.open()
    init_s = clock() - opened
    loop = Loop(
        loader,
        counter or timer or step,
        tested.reader(loader, layout),
        comm,
        lockstep=config.phase == "train",
        staleness=staleness,
        settle=timer.wait if timer else lambda: None,
        wrap_up=lambda: consumer.wrap_up(comm),
        on_warm=on_warm,
        heartbeat=context.heartbeat,
        meter=meter,
        clock=clock,
    )
    method = job.method if job.data else job.method.for_own(loop)
    with ExitStack() as stack:
        with meter.leaving_out_new_threads():
            memory = stack.enter_context(MemoryWatch(loop, method.queue, is_on=method.long_s > 0))
        timing = method.run(loop)
    if timer:
        timer.correct(loop.epochs)
    consumer.check()
    tree = processes.tree()
    cpu_s = cpu_seconds(tree) - cpu_before
    if job.method.long_s:  # only a long run is sure to be alone: trials that take turns would count each other
        tested.metrics["cpu_contention"] = contention(cores_before, CoreTimes.now(), cpu_s * context.local_ranks)
    usage = _usage(tree, context)
    if consumer.step and timing.timed_as == "steady" and not method.once:  # remote reads would count as amplification
        loop.empty_queue(2 * (method.queue.depth + method.queue.burst))

    for epoch in loop.epochs:
        epoch.bring_ids_to_host()
    reads, units = staleness.reads if staleness else 0, counter.counts() if counter else None
    reports = comm.all_gather(_RankReport(loop.epochs, init_s, cpu_s, usage, layout, reads, units))
    growth, grows = growth_figures(comm.all_gather(memory.growth(timing.length)), is_custom=job.data is None)
    if comm.rank:
        return Outcome()
    ranks = [report.epochs for report in reports]
    audit = tested.audit(ranks)
    audit.problems += [report.layout.problem for report in reports if report.layout and report.layout.problem][:1]
    if audit.problems:
        return Outcome("invalid", " ".join(audit.problems), tested.metrics | audit.metrics())
    aggregator = Aggregator(ranks, timing, in_step=staleness is None)
    outcome = _outcome(aggregator, reports, audit)
    outcome.metrics |= aggregator.long_run_figures(job.method.window_span) | tested.metrics | consumer.metrics
    if context.threads or not is_real_model:  # outside Linux, a model's threads cannot be told from the loader's
        outcome.metrics |= cpu_costs(aggregator, method)
    if job.method.once:
        outcome.metrics |= aggregator.first_and_later_epochs()
    outcome.warnings += [*filter(None, [loop.reader.warning]), *empty_batches(ranks), *grows]
    outcome.metrics |= growth | {"shuffle_quality": tested.shuffle_quality(ranks)}
    if comm.size > 1 and config.phase == "train" and device is not torch.cuda:  # a GPU waits for peers within its step
        outcome.metrics |= aggregator.barrier_figures()
    if staleness:
        steps = sum(len(epoch) for epochs in ranks for epoch in epochs)
        outcome.metrics["counter_reads_per_step"] = sum(report.counter_reads for report in reports) / steps
    if counter:
        outcome.metrics |= units_as_counted(aggregator, [each.units for each in reports if each.units is not None])
    outcome.predictions = consumer.predictions
    if isinstance(tested, LibraryUnderTest):
        _add_data_figures(outcome, aggregator, tested, reports)
    return outcome


def _start_model_threads() -> None:
    """Start torch's thread pool before the loader's first operation can, which would make it seem the loader's."""
    if (threads := torch.get_num_threads()) > 1:
        torch.ones(threads * _THREAD_VALUES)
        # A forked worker lacks those threads, and would wait for them for ever.
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, THREADS_PER_WORKER))


def _staleness_barrier(job: TrialJob, comm: Communicator) -> StalenessBarrier | None:
    barrier = job.config.barrier
    if barrier.name == "bsp" or not isinstance(comm, GroupCommunicator):
        return None
    return StalenessBarrier(Barrier.named(barrier.name, **barrier.knobs), comm.store, comm.rank, comm.size, job.seed)


def _usage(tree: list[psutil.Process], context: RankContext) -> ResourceUsage:
    """This rank's tree, and its part of the pages that it shares with the fork server."""
    own, server = resource_usage(tree), resource_usage([psutil.Process(tree[0].ppid())])
    return ResourceUsage(own.memory_mb + server.memory_mb / context.forks, own.processes, own.threads)


def _outcome(aggregator: Aggregator, reports: list[_RankReport], audit: IdAudit) -> Outcome:
    window, warnings = asdict(aggregator.measurement()), aggregator.warnings()
    del window["warnings"]
    metrics = cast(Metrics, window) | aggregator.totals() | audit.metrics()
    metrics["init_s"] = max(report.init_s for report in reports)
    metrics["total_s"] += metrics["init_s"]
    metrics["cpu_s"] = sum(report.cpu_s for report in reports)
    metrics["peak_memory_mb"] = sum(report.usage.memory_mb for report in reports)
    metrics["processes"] = sum(report.usage.processes for report in reports)
    metrics["threads"] = sum(report.usage.threads for report in reports)
    if audit.duplicates is None:
        remedy = "give the batches an `id` entry to have them audited, and leave loader.audit on"
        warnings.append(CodedWarning("not_audited", f"Lost or repeated samples would go unnoticed: {remedy}."))
    breakdown = {"rank": aggregator.by_rank()}
    return Outcome(
        metrics=metrics, warnings=warnings, breakdown=breakdown, trace=aggregator.trace(), spans=aggregator.spans
    )


def _add_data_figures(
    outcome: Outcome, aggregator: Aggregator, tested: LibraryUnderTest, reports: list[_RankReport]
) -> None:
    manifest = tested.spec.manifest
    delivered = joined_ids(
        ids for epochs in aggregator.ranks for epoch in epochs for ids in epoch.ids + epoch.skipped_ids
    )
    outcome.metrics["needed_mb"] = int(manifest.nbytes[delivered].sum()) / 1e6
    outcome.window_bytes = int(manifest.nbytes[aggregator.counted_ids()].sum())
    if (labels := manifest.schema.labels) and labels.kind == "int":
        outcome.breakdown["class"] = aggregator.by_class(manifest.columns[labels.name], manifest.classes)
    outcome.metrics |= units_by_id(aggregator, *tested.modality.lengths(tested.config, manifest))
    if tested.config.rect:
        watches = [report.layout for report in reports if report.layout]
        share = 1 - sum(watch.own_values for watch in watches) / sum(watch.values for watch in watches)
        outcome.metrics |= {"padding_share": share, "padded_pixel_share": share}
