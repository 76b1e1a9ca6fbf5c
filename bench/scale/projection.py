"""The replays that `loaderbench scale` runs: every loader at every size, and a closer look at one of them."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from loaderbench.console import progress
from loaderbench.datasets.parallel import parallel_map
from loaderbench.errors import UsageError
from loaderbench.formatting import counted
from loaderbench.loaders.adapter import Adapter
from loaderbench.loaders.registry import adapter_names, find_adapter
from loaderbench.ranks.barrier import Barrier
from loaderbench.results.columns import FIRST_EPOCH, CodedWarning, TrialRow
from loaderbench.results.grouping import LOADER, Configuration, configurations
from loaderbench.results.load import Results
from loaderbench.results.naming import ConfigNames
from loaderbench.scale.replay import BatchTime, Cluster, Feed, Replay, Trace, worker_times
from loaderbench.scale.sgd import LinearModel, SgdRun, train

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

BATCHES_PER_RANK = 10  # a trace with fewer for each projected rank misses the slowest batches
REPLACED = ("ranks", "model", "barrier")  # keys of the trial that a projection sets anew
_NAMING = (*LOADER, "workers", "batch_size")
SAMPLES = (0, 1, 2, 4, 8, 16, 32, 64)  # the values of β that are tried
_ALONE_STEPS = 20_000


@dataclass(frozen=True, eq=False)
class TracedLoader:
    """A measured configuration, with the batch times that are replayed."""

    configuration: Configuration
    name: str  # the loader and its settings
    workload: str
    feed: Feed
    cautions: tuple[CodedWarning, ...]

    def misses_the_tail(self, ranks: int) -> bool:
        return len(self.feed.trace) < BATCHES_PER_RANK * ranks


class _Queue(NamedTuple):
    depth: int
    in_turns: bool  # each worker makes whole batches, in turn, and has its own share of the queue


def measured_loaders(results: Results, prefetch: int | None, sample_kb: float | None) -> list[TracedLoader]:
    runs = [each for each in configurations(results.rows) if each.speed]
    # A step would hide the loader's times, and other ranks would add theirs.
    fit = [each for each in runs if each.keys.get("model") == "none" and each.keys.get("ranks") == 1]
    if not fit:
        raise UsageError(
            f"{results.sources[0]} has no ok trial of a loader alone on one rank: run some with model=none ranks=1."
        )
    if others := len(runs) - len(fit):
        log.info("Left out %s with a model or several ranks.", counted(others, "configuration"))
    names, found = ConfigNames(fit), []
    for each in fit:
        name = f"{names.loader(each.keys)}, {counted(each.keys['workers'], 'worker')}, batch {each.keys['batch_size']}"
        windows = [window for row in each.ok for window in _windows(results, row)]
        if not windows:
            log.warning("Left out %s: its trials have no batch times in traces/ beyond an epoch's start.", name)
            continue
        trace, workers, declared = Trace(windows), each.keys["workers"], _declared_queue(each)
        cautions = list(_timing_cautions(each, trace))
        queue = declared or _Queue(2 * workers if prefetch is None else prefetch, in_turns=True)
        if not declared and prefetch is None:
            text = f"Its queue is unknown and taken as {queue.depth} batches, two a worker: set --prefetch."
            cautions.append(CodedWarning(f"queue_guessed/{queue.depth}", text))
        depth = queue.depth if prefetch is None else prefetch
        if queue.in_turns and 1 < workers <= depth and min(map(len, windows)) >= 2 * workers:
            trace = Trace(_by_worker(window, workers, queue.depth) for window in windows)
        else:
            workers = 1
        sample_bytes = 1e3 * sample_kb if sample_kb else 1e6 * (each.per("needed_mb", "total_samples") or 0)
        workload = names.describe(each.keys, (*REPLACED, *_NAMING))
        found.append(TracedLoader(each, name, workload, Feed(trace, depth, sample_bytes, workers), tuple(cautions)))
    if not found:
        raise UsageError(f"{results.sources[0]} has no batch times to replay: give the whole folder that a run wrote.")
    return found


def _windows(results: Results, row: TrialRow) -> Iterator[list[BatchTime]]:
    if (trace := results.trace(row)) is None:
        return
    seconds, samples = trace["done"] - trace["asked"], trace["samples"]
    epochs, timed = trace["epoch"], trace["in_window"]
    for epoch in np.unique(epochs[timed])[: 1 if FIRST_EPOCH in row else None]:  # later ones may be cached
        steps = np.flatnonzero(epochs == epoch)
        # Real ranks start an epoch together. Replayed at random places, its first burst would pass for a stall.
        steps = steps[max(row["workers"], 1) :]
        steps = steps[timed[steps]]
        if seconds[steps].sum() > 0:
            yield list(zip(seconds[steps].tolist(), samples[steps].tolist(), strict=True))


def _by_worker(window: list[BatchTime], workers: int, depth: int) -> list[BatchTime]:
    """Without each worker's first batch, which was begun before the window."""
    waits, samples = zip(*window, strict=True)
    return list(zip(worker_times(waits, workers, depth), samples, strict=True))[workers:]


def _declared_queue(configuration: Configuration) -> _Queue | None:
    keys = configuration.keys
    # A result folder may come from anywhere, so an adapter that it names by its file is not loaded.
    if configuration.loader not in adapter_names() or "loader.adapter" in keys:
        return None if keys["workers"] else _Queue(0, in_turns=False)
    adapter = find_adapter(configuration.loader)
    knobs = {key.removeprefix("loader."): value for key, value in keys.items() if key.startswith("loader.")}
    try:
        depth = adapter.queue_depth(keys["workers"], keys["batch_size"], knobs)
    except KeyError:  # a knob that the row does not have
        return None
    return _Queue(depth, in_turns=type(adapter).queue_depth is Adapter.queue_depth)  # which is a DataLoader's


def _timing_cautions(configuration: Configuration, trace: Trace) -> Iterator[CodedWarning]:
    speed = configuration.sample(FIRST_EPOCH) or configuration.sample("samples_per_s")
    assert speed
    if configuration.keys.get("timed_as") == "cutoff":
        text = "It was timed by a cutoff, which flatters a loader that works ahead: measure with protocol=steady."
        yield CodedWarning("cutoff_flatters", text)
    elif configuration.keys.get("timed_as") == "epochs":
        yield CodedWarning(
            "start_up_left_out",
            f"It was timed over whole epochs, whose start-up is not replayed: {trace.samples_per_s:,.0f} samples/s "
            f"without it, {speed.interval.value:,.0f} with it. Measure a steady window on more samples.",
        )


@dataclass(frozen=True, kw_only=True)
class Question:
    """What is to be projected: the options of `scale`."""

    cluster: Cluster  # the largest
    ranks: Sequence[int]
    barriers: Sequence[str]
    staleness: int
    sample: int
    steps: int | None = None
    learning_rate: float = 0.5

    def barrier(self, name: str) -> Barrier:
        return Barrier.named(name, self.staleness, self.sample)

    def steps_for(self, feed: Feed, ranks: int) -> int:
        """By default enough for the warm-up to outlast the queue and the staleness, and more where they are cheap."""
        return self.steps or max(200, 20_000 // ranks, 10 * feed.depth, 10 * self.staleness)


@dataclass(frozen=True)
class Projection:
    samples_per_s: float
    efficiency: float  # against as many undisturbed ranks that never wait for each other
    step_spread: float  # the steps between the first rank and the last, on average
    widest_spread: int
    steps: int  # replayed, a rank


Table = Mapping[tuple[TracedLoader, str, int], Projection]  # by loader, barrier and ranks


@dataclass(frozen=True)
class CloseUp:
    """One loader on the largest cluster."""

    measured: TracedLoader
    by_sample: Mapping[str, Mapping[int, Projection]]  # by barrier and β
    sgd_runs: Mapping[str, SgdRun]  # by barrier, each for the same time
    seconds: float


def speed_alone(feed: Feed, cluster: Cluster) -> float:
    laps = -(-_ALONE_STEPS // len(feed.trace))  # whole laps of the trace, after the fifth that is warm-up
    return Replay(feed, cluster.alone(), Barrier.named("asp")).pace(laps * len(feed.trace) * 5 // 4).samples_per_s


def project(feed: Feed, cluster: Cluster, barrier: Barrier, steps: int, alone: float) -> Projection:
    replay = Replay(feed, cluster, barrier)
    speed, spread = replay.pace(steps)
    return Projection(speed, speed / (cluster.ranks * alone), spread, replay.progress.widest, steps)


def project_all(loaders: Sequence[TracedLoader], question: Question) -> Table:
    alone = {measured: speed_alone(measured.feed, question.cluster) for measured in loaders}
    cells = [(measured, name, ranks) for measured in loaders for ranks in question.ranks for name in question.barriers]

    def replay(number: int) -> Projection:
        measured, name, ranks = cells[number]
        cluster, steps = replace(question.cluster, ranks=ranks), question.steps_for(measured.feed, ranks)
        return project(measured.feed, cluster, question.barrier(name), steps, alone[measured])

    return dict(zip(cells, _on_all_cores("Replaying", replay, range(len(cells))), strict=True))


def close_up(measured: TracedLoader, question: Question) -> CloseUp:
    feed, cluster = measured.feed, question.cluster
    steps, alone = max(question.steps_for(feed, cluster.ranks) // 2, 5), speed_alone(feed, cluster)
    sampled = [name for name in question.barriers if name in ("pbsp", "pssp")][:1]  # a large β is slow to replay
    samples = sorted({min(sample, cluster.ranks - 1) for sample in SAMPLES})
    by_sample = {}
    for name in sampled:
        barriers = [Barrier.named(name, question.staleness, sample) for sample in samples]
        found = _on_all_cores("Varying β", partial(project, feed, cluster, steps=steps, alone=alone), barriers)
        by_sample[name] = dict(zip(samples, found, strict=True))
    unhindered = Replay(feed, cluster, Barrier.named("asp"))
    unhindered.run(steps * cluster.ranks)
    model, seconds = LinearModel(cluster.seed), unhindered.now
    trained = partial(train, model, feed, cluster, seconds=seconds, rate=question.learning_rate)
    sgd_runs = _on_all_cores("Training", trained, list(map(question.barrier, question.barriers)))
    return CloseUp(measured, by_sample, dict(zip(question.barriers, sgd_runs, strict=True)), seconds)


def _on_all_cores(description: str, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    results = []
    with progress(description, len(items)) as advance:
        for result in parallel_map(function, items):
            results.append(result)
            advance(1)
    return results
