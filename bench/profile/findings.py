"""The usual faults of a training job's loading, each with its figure and its remedy."""

import math
from collections.abc import Callable, Iterator, Sequence

from loaderbench.profile import cores, wrong_data
from loaderbench.profile.fields import Finding, Found, Profile
from loaderbench.profile.job import NOTABLE, Seen, lockstep_share, share_of_run, spelled, worst
from loaderbench.profile.race import Outcome
from loaderbench.report.numbers import amount, listed
from loaderbench.results.naming import counted

NEW_RANDOM_STREAM = (
    "persistent_workers changes the random stream: workers are seeded once and not in each epoch, "
    "so a seeded run gives other numbers than before."
)
_FULL = 0.8  # of a limit
_LONG_LIST, _GROWTH_WITH_LIST_MB, _GROWTH_MB = 100_000, 16, 256


def findings(profile: Profile, loaders: Sequence[Sequence[Seen]], race: Outcome | None = None) -> list[Finding]:
    """Wrong data comes first, then what may end the job, then lost time. `loaders` has each loader's ranks."""

    def of(checks: Sequence[Callable[[Sequence[Seen], Profile], Found]]) -> Iterator[Finding]:
        for check in checks:
            for ranks in loaders:
                yield from (Finding(code, ranks[0].loader.name, *texts) for code, *texts in check(ranks, profile))

    limits = [Finding(code, None, *texts) for code, *texts in _limits(profile)]
    hazards = [*of([wrong_data.repeats, wrong_data.unsharded, wrong_data.shared_file])]
    if race:
        hazards = wrong_data.after_race(hazards, race, loaders[0][0])
    hazards += of([_memory_cache])
    unfit = {finding.loader for finding in hazards}
    wrong = [*hazards, *of([wrong_data.unequal_ranks, wrong_data.same_order, _memory])]
    slow = [*of([_busy_host, _workers, _late_ranks, _restarts, _short_epochs, _first_start]), *_other_loaders(loaders)]
    slow = [finding for finding in slow if not (finding.code == "too_few_workers" and finding.loader in unfit)]
    return [*wrong, *limits, *slow, *of([wrong_data.shared_generator, _threads, _blocking_copy, _pinning])]


def _memory_cache(ranks: Sequence[Seen], _: Profile) -> Found:
    loader, facts, _recording = worst(ranks)
    if facts.memory_cache and loader.is_training and (loader.wait_share or 0) >= NOTABLE:
        figure = f"The dataset keeps its samples in {facts.memory_cache}, so later epochs wait less than the first."
        yield "memory_cache", figure, "Each worker would fill a copy of its own: fill it before adding any."


def _busy_host(ranks: Sequence[Seen], profile: Profile) -> Found:
    loader, used = worst(ranks).loader, profile.resources
    if loader.is_training and cores.is_held_up(loader, used):
        queued = f"loading spent {loader.load_queued_share:.0%} of its time waiting for one"
        figure = f"Other programs took {used.others_share:.0%} of the cores, and {queued}."
        yield "busy_host", figure, "Give the job cores of its own, and profile it again."


def _memory(ranks: Sequence[Seen], _: Profile) -> Found:
    growth = max((worker.growth_mb for seen in ranks for worker in seen.loader.workers), default=0)
    name, length = ranks[0].facts.longest_list or ("", 0)
    figure = f"A worker's private memory grew by {growth:,.0f} MB"
    if length >= _LONG_LIST and growth >= _GROWTH_WITH_LIST_MB:
        cause = f"{name} holds {length:,} Python objects, and a worker copies each page of them that it touches"
        yield "memory_growth", f"{figure}. {cause}.", "Keep them in a NumPy array, a tensor or an Arrow table."
    elif growth >= _GROWTH_MB:
        yield "memory_growth", f"{figure}.", "Look in the dataset for a cache or a leak: each worker has its own."


def _limits(profile: Profile) -> Found:
    used = profile.resources
    if used.shared_memory_limit_mb and (used.shared_memory_mb or 0) >= _FULL * used.shared_memory_limit_mb:
        figure = f"/dev/shm held {used.shared_memory_mb:,.0f} of its {used.shared_memory_limit_mb:,.0f} MB."
        yield "shared_memory", figure, "Enlarge it (Docker's --shm-size), or lower num_workers or prefetch_factor."
    if used.open_files_limit and used.open_files >= _FULL * used.open_files_limit:
        figure = f"A process had {used.open_files:,} files open, of the {used.open_files_limit:,} that it may."
        yield "open_files", figure, "Raise `ulimit -n`, and keep no batches from the workers without `.clone()`."


def _workers(ranks: Sequence[Seen], profile: Profile) -> Found:
    seen, used = worst(ranks), profile.resources
    loader, workers = seen.loader, seen.workers
    if not (loader.is_training and loader.settings and loader.load_ms and loader.step_ms) or seen.facts.in_background:
        return
    if cores.is_only_held_up(loader, used):
        return
    waiting = (loader.wait_share or 0) - (loader.start_share or 0)
    needed, cores_are_full = math.ceil(loader.load_ms / loader.step_ms), (used.cores_busy or 0) >= 0.85 * used.cores
    times = f"A batch takes {amount(loader.load_ms)} ms to load and its step {amount(loader.step_ms)} ms"
    if workers * len(ranks) > 2 * used.cores and cores_are_full:
        figure = f"{workers * len(ranks)} workers share {counted(used.cores, 'core')}, which are all busy."
        fewer = spelled({"num_workers": max(1, used.cores // len(ranks))}, seen.facts)
        yield "too_many_workers", figure, f"Try {fewer}: more only add memory and start-up."
    elif waiting >= NOTABLE and cores_are_full and workers:
        figure = f"{times}, and {used.cores_busy:.1f} of {counted(used.cores, 'core')} are busy."
        yield "too_few_cores", figure, f"More workers will not help: make {next(iter(loader.stages))} cheaper."
    elif waiting >= NOTABLE and needed > workers:
        room = cores.useful_workers(used.cores / len(ranks), loader.load_cpu_share, loader.load_queued_share)
        if (wanted := min(needed, max(room, workers + 1) if not cores.is_host_busy(used) else room)) > workers:
            # Its code speaks of workers, but only comparing its samples shows that it splits them.
            condition = ", if each worker reads its own part of the stream (--try checks that)" * seen.facts.is_iterable
            more = spelled({"num_workers": wanted}, seen.facts)
            yield "too_few_workers", f"{times}, with {counted(workers, 'worker')}.", f"Try {more}{condition}."
    elif waiting >= NOTABLE and loader.wait_p99_ms and loader.wait_p99_ms > loader.step_ms > (loader.wait_p50_ms or 0):
        deeper = spelled({"prefetch_factor": 4 * (loader.settings["prefetch_factor"] or 2)}, seen.facts)
        figure = f"The workers keep up on average, but one wait in 100 lasts {amount(loader.wait_p99_ms)} ms."
        yield "uneven_batches", figure, f"Try {deeper}."
    elif waiting < NOTABLE and workers > 2 * needed + 1 and not seen.facts.is_iterable:
        fewer = spelled({"num_workers": needed + 1}, seen.facts)
        yield "too_many_workers", f"{times}, so most of {workers} workers are idle.", f"Try {fewer}, to save memory."


def _late_ranks(ranks: Sequence[Seen], _: Profile) -> Found:
    seen, together = worst(ranks), lockstep_share(ranks)
    if seen.loader.is_training and together >= (alone := seen.loader.wait_share or 0) + NOTABLE / 2:
        figure = f"No rank waits over {alone:.0%} of the time, but each step waits for the latest: {together:.0%}."
        yield "late_ranks", figure, "Raise prefetch_factor, so that a slow batch is ready in time."


def _other_loaders(loaders: Sequence[Sequence[Seen]]) -> Iterator[Finding]:
    for ranks in loaders[1:]:
        if (share := share_of_run(ranks, loaders)) >= NOTABLE / 2:
            loader = worst(ranks).loader
            figure = f"Waiting for this loader takes {share:.0%} of the whole run."
            remedy = f"To race its settings: --try --loader {loader.created_at}." if loader.settings else "Speed it up."
            yield Finding("other_loader", loader.name, figure, remedy)


def _restarts(ranks: Sequence[Seen], profile: Profile) -> Found:
    loader, facts, recording = seen = worst(ranks)
    totals = recording.totals
    if not (seen.workers and totals.starts and loader.settings) or loader.settings["persistent_workers"]:
        return
    # Against the training loader's time too: a short validation may be all start, and still not matter.
    job_s = sum(stretch.wait_s + stretch.step_s for stretch in profile.training[0].timeline)
    elapsed_s = totals.wait_s + totals.step_s + recording.pause_s + (0 if loader.is_training else job_s)
    if (share := (totals.start_s - totals.starts * (loader.load_ms or 0) / 1000) / elapsed_s) >= NOTABLE / 2:
        figure = f"Workers start anew for each epoch, which then takes {amount(loader.epoch_start_s)} s to begin"
        remedy = f"Set {spelled({'persistent_workers': True}, facts)}, and make the loader only once."
        remedy += f" {NEW_RANDOM_STREAM}"
        if facts.keeps_epoch:
            remedy = "Persistent workers would miss the dataset's `set_epoch`: first keep the epoch in shared memory."
        yield "workers_restarted", f"{figure}: they cost {share:.0%} of the time.", remedy


def _short_epochs(ranks: Sequence[Seen], _: Profile) -> Found:
    """However many workers there are, an epoch's first batch takes its whole loading time."""
    loader, _facts, recording = seen = worst(ranks)
    totals = recording.totals
    if not (loader.is_training and seen.workers and totals.start_s and loader.start_share and loader.load_ms):
        return
    if (share := loader.start_share * min(1.0, totals.starts * loader.load_ms / 1000 / totals.start_s)) >= NOTABLE:
        figure = (
            f"Workers do not prefetch across epochs, so the wait for the first batch at each epoch's start takes "
            f"{share:.0%} of the time: an epoch has only {totals.first_epoch_batches:,} batches."
        )
        yield "short_epochs", figure, "Make epochs longer, with a sampler that goes over the data several times."


def _first_start(ranks: Sequence[Seen], _: Profile) -> Found:
    """The shares leave it out, as paid once. Until a second epoch has begun, that is not known."""
    loader, facts, recording = seen = worst(ranks)
    length = recording.totals.first_epoch_batches if recording.totals.first_epoch_ended else facts.epoch_batches
    if not (loader.is_training and seen.workers and loader.epochs == 1 and length and loader.batches_per_s):
        return
    if (share := loader.epoch_start_s / (loader.epoch_start_s + length / loader.batches_per_s)) >= NOTABLE / 2:
        figure = f"The first epoch took {amount(loader.epoch_start_s)} s to begin: {share:.0%} of its time."
        yield "slow_start", figure, "Profile two epochs or use --try, to see whether later ones do."


def _threads(ranks: Sequence[Seen], profile: Profile) -> Found:
    used, threads = profile.resources, [seen.facts.torch_threads for seen in ranks if not seen.facts.on_gpu]
    workers = sum(seen.workers for seen in ranks)
    is_crowded = sum(threads) + workers > 1.5 * used.cores and (used.cores_busy or 0) >= 0.85 * used.cores
    if ranks[0].loader.is_training and is_crowded and max(threads, default=1) > 1 and ranks[0].facts.builds_graph:
        users = listed([f"{sum(threads)} of torch's threads", *[counted(workers, "worker")] * bool(workers)])
        remedy = f"Try OMP_NUM_THREADS={max(1, (used.cores - workers) // len(ranks))}."
        yield "too_many_threads", f"{users} compete for {counted(used.cores, 'core')}.", remedy


def _blocking_copy(ranks: Sequence[Seen], _: Profile) -> Found:
    loader, facts, recording = worst(ranks)
    share = recording.totals.copy_s / (recording.totals.step_s or math.inf)
    if loader.is_training and facts.blocking_copy and max(share, loader.wait_share or 0) >= NOTABLE:
        figure = "Accelerate waits for the GPU as it copies each batch, so the host cannot run ahead."
        figure += f" The copies are {share:.0%} of the step."
        where = "DataLoaderConfiguration(non_blocking=True)"
        if facts.made_by == "transformers":
            where = "accelerator_config={'non_blocking': True}"
        yield "blocking_copy", figure, f"Set {where}, with pinned memory."


def _pinning(ranks: Sequence[Seen], _: Profile) -> Found:
    loader, facts, _recording = ranks[0]
    if loader.is_training and facts.on_gpu and loader.settings and not loader.settings["pin_memory"]:
        figure = f"None of {loader.batches:,} batches was in pinned memory, so no copy to the GPU overlapped a step."
        yield "no_pinning", figure, f"Set {spelled({'pin_memory': True}, facts)}, and copy with `non_blocking=True`."
