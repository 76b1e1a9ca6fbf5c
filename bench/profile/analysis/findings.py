"""The sentences that a `Profile` stores: its findings, each with a figure and a remedy, its problems and its notes."""

import errno
import math
import sys
from collections.abc import Callable, Iterator, Sequence

from loaderbench.formatting import amount, counted, listed
from loaderbench.profile.analysis import job, line_text
from loaderbench.profile.analysis.answer import NEW_RANDOM_STREAM
from loaderbench.profile.analysis.job import AllRanks, LoaderOnRank, worst
from loaderbench.profile.analysis.source import relative
from loaderbench.profile.fields import NOTABLE, Profile, ProfileFinding, useful_workers
from loaderbench.profile.recorder.function_loader import is_function_name
from loaderbench.profile.session.collector import MOST_LOADERS, Session
from loaderbench.profile.session.race import LoaderSettings, RaceResult
from loaderbench.profile.spelling import can_set, spelled

_Texts = Iterator[tuple[str, str, str]]  # what a check yields: a finding's code, figure and remedy
_Check = Callable[[AllRanks, Profile], _Texts]

_SLOW_STEP = 0.2  # of the loop's time, from which a function's work outside the model is a finding
_NEARLY_FULL = 0.8  # of a limit
_LONG_LIST, _GROWTH_WITH_LIST_MB, _GROWTH_MB = 100_000, 16, 256
_SHARD = "Shard the data in `__iter__`, by the `id` and `num_workers` of `torch.utils.data.get_worker_info()`."


def findings(profile: Profile, loaders: Sequence[AllRanks], race: RaceResult | None = None) -> list[ProfileFinding]:
    """The most serious first: wrong data, then what may crash the job, then lost time."""

    def of(*checks: _Check) -> list[ProfileFinding]:
        return [
            ProfileFinding(code, ranks[0].loader.name, figure, remedy)
            for check in checks
            for ranks in loaders
            for code, figure, remedy in check(ranks, profile)
        ]

    against_workers = of(_repeated_data, _unsharded_stream, _shared_file)
    if race:
        against_workers = _settled_by_race(against_workers, race, loaders[0][0])
    against_workers += of(_memory_cache)
    unfit = {finding.loader for finding in against_workers}
    slow = [*of(_workers, _busy_host, _late_ranks, _restarts, _short_epochs, _slow_start), *_other_loaders(loaders)]
    step = list(_slow_step(profile))
    slow = slow + step if profile.bottleneck == "loader" else step + slow
    return [
        *against_workers,
        *of(_unequal_batches, _same_order, _memory_growth),
        *(ProfileFinding(code, None, figure, remedy) for code, figure, remedy in _limits(profile)),
        *(finding for finding in slow if not (finding.code == "too_few_workers" and finding.loader in unfit)),
        *of(_shared_generator, _threads, _blocking_copy, _pinning),
    ]


# Wrong data, now or with more workers


def _repeated_data(ranks: AllRanks, _: Profile) -> _Texts:
    if workers := next((each.loader.num_workers for each in ranks if each.facts.repeats), None):
        figure = f"All {workers} workers deliver the same data, so an epoch has each sample {workers} times."
        yield "repeated_data", figure, _SHARD


def _workers_matter(ranks: AllRanks) -> bool:
    """Whether the loader has several workers, or is slow enough that the user would add some."""
    return ranks[0].loader.num_workers > 1 or (worst(ranks).loader.wait_share or 0) >= NOTABLE


def _unsharded_stream(ranks: AllRanks, _: Profile) -> _Texts:
    loader, facts, _recording = ranks[0]
    if facts.unsharded and _workers_matter(ranks) and not any(each.facts.repeats for each in ranks):
        effect = "each one reads all of it" if loader.num_workers > 1 else "each further one would repeat all of it"
        figure = f"The dataset's code does not split its data among workers, so {effect}."
        yield "unsharded_stream", figure, f"{_SHARD} Only an endless stream of random draws needs no split."


def _shared_file(ranks: AllRanks, _: Profile) -> _Texts:
    path = next((each.facts.shared_file for each in ranks if each.facts.shared_file), None)
    if path and _workers_matter(ranks):
        share = "share" if ranks[0].loader.num_workers > 1 else "would share"
        figure = f"The dataset reads {relative(path)} through one open file. "
        figure += f"Workers {share} its position, and read each other's samples."
        yield "shared_file", figure, "Open it in each worker, on first use in `__getitem__`, or read with `os.pread`."


def _shared_generator(ranks: AllRanks, _: Profile) -> _Texts:
    if (name := ranks[0].facts.shared_generator) and ranks[0].loader.is_training and _workers_matter(ranks):
        figure = f"Each worker gets a copy of the generator {name}, so all draw the same numbers."
        yield "shared_generator", figure, "Seed it in a `worker_init_fn`, from `get_worker_info().seed`."


def _settled_by_race(suspected: list[ProfileFinding], race: RaceResult, raced: LoaderOnRank) -> list[ProfileFinding]:
    """The race has compared the samples, so it can clear its loader of a suspicion, or add one that watching missed."""
    loader, facts, _recording = raced
    others = [finding for finding in suspected if finding.loader != loader.name]
    for settings, difference in race.wrong.items():
        if settings.num_workers > loader.num_workers and suspected == others:
            effect, _, remedy = difference.rpartition(": ")
            figure = f"With {spelled({'num_workers': settings.num_workers}, facts).change}, {relative(effect)}."
            remedy = f"{remedy[0].upper()}{remedy[1:]}."
            return [ProfileFinding("different_samples", loader.name, figure, remedy), *suspected]
    right = (settings.num_workers for settings, gain in race.tried.items() if not isinstance(gain, str))
    return others if max(right, default=0) > max(loader.num_workers, 1) else suspected


def _memory_cache(ranks: AllRanks, _: Profile) -> _Texts:
    loader, facts, _recording = worst(ranks)
    if facts.memory_cache and loader.is_training and (loader.wait_share or 0) >= NOTABLE:
        figure = f"The dataset keeps its samples in {facts.memory_cache}, so later epochs wait less than the first."
        yield "memory_cache", figure, "Each worker would fill a copy of its own: fill it before adding any."


def _unequal_batches(ranks: AllRanks, _: Profile) -> _Texts:
    # A rank that goes beyond another's last batch hangs in that step, so only a lower bound of its length may be known.
    lengths = {each.facts.rank: each.epoch_batches for each in ranks if each.epoch_batches}
    reached = {each.facts.rank: each.recording.totals.first_epoch_batches for each in ranks} | lengths
    if lengths and ranks[0].loader.is_training:
        shortest, longest = min(lengths, key=lengths.__getitem__), max(reached, key=reached.__getitem__)
        if reached[longest] > lengths[shortest]:
            most = f"{'' if longest in lengths else 'at least '}{reached[longest]:,}"
            figure = f"An epoch has {lengths[shortest]:,} batches on rank {shortest} and {most} on rank {longest}."
            remedy = "DDP hangs on that: give all ranks as many, or train within `model.join()`."
            yield "unequal_batches", figure, remedy


def _same_order(ranks: AllRanks, _: Profile) -> _Texts:
    if ranks[0].loader.is_training and any(each.facts.same_order for each in ranks):
        figure = f"All {ranks[0].loader.epochs:,} epochs had the same order, since the sampler's epoch never changed."
        yield "set_epoch", figure, "Call `sampler.set_epoch(epoch)` before each epoch."


# What may crash the job


def _memory_growth(ranks: AllRanks, _: Profile) -> _Texts:
    growth = max((worker.growth_mb for each in ranks for worker in each.loader.workers), default=0)
    name, length = ranks[0].facts.longest_list or ("", 0)
    figure = f"A worker's private memory grew by {growth:,.0f} MB"
    if length >= _LONG_LIST and growth >= _GROWTH_WITH_LIST_MB:
        cause = f"{name} holds {length:,} Python objects, and a worker copies each page of them that it touches"
        yield "memory_growth", f"{figure}. {cause}.", "Keep them in a NumPy array, a tensor or an Arrow table."
    elif growth >= _GROWTH_MB:
        yield "memory_growth", f"{figure}.", "Look in the dataset for a cache or a leak: each worker has its own."


def _limits(profile: Profile) -> _Texts:
    used = profile.resources
    if used.shared_memory_limit_mb and (used.shared_memory_mb or 0) >= _NEARLY_FULL * used.shared_memory_limit_mb:
        figure = f"/dev/shm held {used.shared_memory_mb:,.0f} of its {used.shared_memory_limit_mb:,.0f} MB."
        yield "shared_memory", figure, "Enlarge it (Docker's --shm-size), or lower num_workers or prefetch_factor."
    if used.open_files_limit and used.open_files >= _NEARLY_FULL * used.open_files_limit:
        figure = f"A process had {used.open_files:,} files open, and its limit is {used.open_files_limit:,}."
        yield "open_files", figure, "Raise `ulimit -n`, and `.clone()` any batch that you keep."


# Lost time


def _busy_host(ranks: AllRanks, profile: Profile) -> _Texts:
    loader, used = worst(ranks).loader, profile.resources
    if loader.is_training and profile.bottleneck != "model" and job.is_slowed_by_others(loader, used):
        queued = f"loading spent {loader.load_queued_share:.0%} of its time waiting for one"
        figure = f"Other programs took {used.others_share:.0%} of the cores, and {queued}."
        yield "busy_host", figure, "Give the job cores of its own, and profile it again."


def _workers(ranks: AllRanks, profile: Profile) -> _Texts:
    """Whether the number of workers suits a batch's loading time and the cores."""
    (loader, facts, _), used = worst(ranks), profile.resources
    if not (loader.is_training and loader.settings and loader.load_ms and loader.step_ms):
        return
    if job.is_unknown(worst(ranks)) or job.is_only_slowed_by_others(loader, used) or not can_set("num_workers", facts):
        return
    waits = (loader.wait_share or 0) - (loader.start_share or 0) >= NOTABLE  # within epochs
    settings = LoaderSettings(**loader.settings)
    workers, needed = loader.num_workers, math.ceil(loader.load_ms / loader.step_ms)
    # Only one epoch's batches load at once. But a stream's number may grow with its workers, and a loader's own
    # `__iter__` may read across epochs.
    most = sys.maxsize if facts.is_iterable or facts.has_own_iter else worst(ranks).epoch_batches or sys.maxsize
    is_uneven = (loader.wait_p99_ms or 0) > loader.step_ms > (loader.wait_p50_ms or 0)
    times = f"A batch takes {amount(loader.load_ms)} ms to load and its step {amount(loader.step_ms)} ms"
    if workers * len(ranks) > 2 * used.cores and used.are_cores_full:
        figure = f"{workers * len(ranks)} workers share {counted(used.cores, 'core')}, which are all busy."
        fewer = spelled({"num_workers": max(1, used.cores // len(ranks))}, facts).change
        yield "too_many_workers", figure, f"Try {fewer}: more only add memory and start-up."
    elif waits and used.are_cores_full and workers:
        figure = f"{times}, and {used.cores_busy:.1f} of {counted(used.cores, 'core')} are busy."
        slowest = line_text.place(loader.lines[0]) if loader.lines else next(iter(loader.stages))
        yield "too_few_cores", figure, f"More workers will not help: make {slowest} cheaper."
    elif waits and min(needed, most) > workers:
        room = useful_workers(used.cores / len(ranks), loader.load_cpu_share, loader.load_queued_share)
        if (wanted := min(needed, most, room if used.is_host_busy else max(room, workers + 1))) > workers:
            # An iterable dataset's code may mention workers and still shard wrongly: only the race compares samples.
            condition = ", if each worker reads its own part of the stream (--try checks that)" * facts.is_iterable
            more = spelled({"num_workers": wanted}, facts).change
            yield "too_few_workers", f"{times}, with {counted(workers, 'worker')}.", f"Try {more}{condition}."
    elif waits and is_uneven and most > settings.prefetched and can_set("prefetch_factor", facts):
        deeper = spelled({"prefetch_factor": settings.deeper_prefetch}, facts).change
        figure = f"The workers keep up on average, but one wait in 100 lasts {amount(loader.wait_p99_ms)} ms."
        yield "uneven_batches", figure, f"Try {deeper}."
    elif not waits and workers > 2 * needed + 1 and not facts.is_iterable:
        fewer = spelled({"num_workers": needed + 1}, facts).change
        yield "too_many_workers", f"{times}, so most of {workers} workers are idle.", f"Try {fewer}, to save memory."


def _late_ranks(ranks: AllRanks, _: Profile) -> _Texts:
    loader, together = worst(ranks).loader, job.lockstep_share(ranks)
    if loader.is_training and together >= (alone := loader.wait_share or 0) + NOTABLE / 2:
        figure = f"No rank waits over {alone:.0%} of the time, but each step waits for the latest: {together:.0%}."
        yield "late_ranks", figure, "Raise prefetch_factor, so that a slow batch is ready in time."


def _restarts(ranks: AllRanks, profile: Profile) -> _Texts:
    loader, facts, recording = worst(ranks)
    totals = recording.totals
    if not (loader.num_workers and totals.starts and loader.settings) or loader.settings["persistent_workers"]:
        return
    if not can_set("persistent_workers", facts) or (loader.is_sampled and (loader.wait_share or 0) < NOTABLE):
        return
    # The training loader's time counts too: a short validation may be nearly all start-up, and still not matter.
    training_s = sum(span.wait_s + span.step_s for span in profile.training[0].timeline)
    elapsed_s = totals.wait_s + totals.step_s + recording.pause_s + (0 if loader.is_training else training_s)
    if (share := (totals.start_s - totals.starts * (loader.load_ms or 0) / 1000) / elapsed_s) >= NOTABLE / 2:
        figure = f"Workers start anew for each epoch, which then takes {amount(loader.epoch_start_s)} s to begin"
        remedy = f"Set {spelled({'persistent_workers': True}, facts).change}, and make the loader only once."
        remedy += f" {NEW_RANDOM_STREAM}"
        if facts.has_set_epoch:
            remedy = "Persistent workers would miss the dataset's `set_epoch`: first keep the epoch in shared memory."
        yield "workers_restarted", f"{figure}: they cost {share:.0%} of the time.", remedy


def _short_epochs(ranks: AllRanks, _: Profile) -> _Texts:
    """However many workers there are, the script waits for the whole loading time of an epoch's first batch."""
    loader, _facts, recording = worst(ranks)
    totals = recording.totals
    if not (loader.is_training and loader.num_workers and totals.start_s and loader.start_share and loader.load_ms):
        return
    if (share := loader.start_share * min(1.0, totals.starts * loader.load_ms / 1000 / totals.start_s)) >= NOTABLE:
        figure = (
            f"Workers do not prefetch across epochs, so the wait for the first batch at each epoch's start takes "
            f"{share:.0%} of the time: an epoch has only {counted(totals.first_epoch_batches, 'batch')}."
        )
        yield "short_epochs", figure, "Make epochs longer, with a sampler that goes over the data several times."


def _slow_start(ranks: AllRanks, _: Profile) -> _Texts:
    """The shares treat the first epoch's start as paid once. With only one epoch seen, later ones may pay it too."""
    loader, length = worst(ranks).loader, worst(ranks).epoch_batches
    if not (loader.is_training and loader.num_workers and loader.epochs == 1 and length and loader.batches_per_s):
        return
    if (share := loader.epoch_start_s / (loader.epoch_start_s + length / loader.batches_per_s)) >= NOTABLE / 2:
        figure = f"The first epoch took {amount(loader.epoch_start_s)} s to begin: {share:.0%} of its time."
        yield "slow_start", figure, "Profile two epochs or use --try, to see whether later ones do."


def _other_loaders(loaders: Sequence[AllRanks]) -> Iterator[ProfileFinding]:
    for ranks in loaders[1:]:
        if (share := job.share_of_run(ranks, loaders)) >= NOTABLE / 2:
            loader = worst(ranks).loader
            figure = f"Waiting for this loader takes {share:.0%} of the whole run."
            remedy = f"To race its settings: --try --loader {loader.created_at}." if loader.settings else "Speed it up."
            yield ProfileFinding("other_loader", loader.name, figure, remedy)


def _slow_step(profile: Profile) -> Iterator[ProfileFinding]:
    """The function of the slowest line in the step. Its other lines count too."""
    if not (profile.step_lines and profile.loaders):
        return
    first = profile.step_lines[0]
    share = sum(each.share for each in profile.step_lines if (each.file, each.function) == (first.file, first.function))
    if share >= _SLOW_STEP:
        where = f"{first.file}:{first.line}" + f", in {first.function}" * (first.function != "<module>")
        figure = f"The loop spends {share:.0%} of its time outside forward, backward and the optimiser, at {where}."
        remedy = "If that prepares the batch, move it into the dataset or `collate_fn`, where workers can do it. "
        yield ProfileFinding("slow_step", None, figure, f"{remedy}Otherwise do it less often, or in another thread.")


def _threads(ranks: AllRanks, profile: Profile) -> _Texts:
    used, threads = profile.resources, [each.facts.torch_threads for each in ranks if not each.facts.on_gpu]
    workers = sum(each.loader.num_workers for each in ranks)
    is_crowded = sum(threads) + workers > 1.5 * used.cores and used.are_cores_full
    if ranks[0].loader.is_training and is_crowded and max(threads, default=1) > 1 and ranks[0].facts.trains:
        users = listed([f"{sum(threads)} of torch's threads", *[counted(workers, "worker")] * bool(workers)])
        remedy = f"Try OMP_NUM_THREADS={max(1, (used.cores - workers) // len(ranks))}."
        yield "too_many_threads", f"{users} compete for {counted(used.cores, 'core')}.", remedy


def _blocking_copy(ranks: AllRanks, _: Profile) -> _Texts:
    loader, facts, recording = worst(ranks)
    share = recording.totals.copy_s / (recording.totals.step_s or math.inf)
    if loader.is_training and facts.blocking_copy and max(share, loader.wait_share or 0) >= NOTABLE:
        figure = "Accelerate waits for the GPU as it copies each batch, so the host cannot run ahead."
        figure += f" The copies are {share:.0%} of the step."
        where = "DataLoaderConfiguration(non_blocking=True)"
        if facts.made_by == "transformers":
            where = "accelerator_config={'non_blocking': True}"
        yield "blocking_copy", figure, f"Set {where}, with pinned memory."


def _pinning(ranks: AllRanks, _: Profile) -> _Texts:
    loader, facts, _recording = ranks[0]
    is_pageable = facts.on_gpu and loader.settings and not loader.settings["pin_memory"]
    if loader.is_training and is_pageable and can_set("pin_memory", facts):
        figure = f"None of {loader.batches:,} batches was in pinned memory, so no copy to the GPU overlapped a step."
        change = spelled({"pin_memory": True}, facts).change
        yield "no_pinning", figure, f"Set {change}, and copy with `non_blocking=True`."


# What the profiler could not do or see


def problems(session: Session, everyone: Sequence[LoaderOnRank]) -> Iterator[str]:
    """What was asked for and not done. `everyone` is every loader on every rank, the training loader first."""
    options, error = session.options, session.control.error()
    if any(f"[Errno {number}]" in error for number in (errno.ENOSPC, errno.EDQUOT)):
        yield f"{session.folder.parent} is full, so the figures end there: free room, or set TMPDIR to another folder."
    elif error:
        yield f"The recorder gave up in a process, so its figures end there ({error})."
    if options.loader and not any(each.facts.is_named(options.loader) for each in everyone):
        places = ", ".join(dict.fromkeys(each.facts.created_at for each in everyone)) or "none"
        missing = "No training batch came from" if is_function_name(options.loader) else "No loader was made at"
        yield f"{missing} {options.loader}. Those that were seen: {places}."
    if session.has_dropped_loaders:
        yield f"Only the first {MOST_LOADERS} loaders are shown."
    if session.read_error is not None:
        yield f"Not all could be read, so the figures may be of a part of the run ({session.read_error})."
    yield from _problems_of_stop(session, everyone)


def _problems_of_stop(session: Session, everyone: Sequence[LoaderOnRank]) -> Iterator[str]:
    options = session.options
    if session.race_error is not None:
        yield f"Nothing was raced: {session.race_error}."
    if session.silent_s:
        yield (
            f"The script was ended after {session.silent_s} s without a batch or a backward pass. If it takes longer "
            "to start, name its loader with --loader FILE:LINE."
        )
    if session.ranks_arrived:
        yield "Only {} of {} ranks came to the last step.".format(*session.ranks_arrived)
    for path in session.unfinished_files:
        yield f"{path} was still being written when the script was ended."
    if session.ended_early:
        yield (
            f"{'Nothing was raced: the' if options.race else 'The'} script ended before a training loader had done "
            f"{options.steps} steps. If one did, name it with --loader FILE:LINE."
        )
    is_known = options.loader or any(each.facts.trains for each in everyone)
    if everyone and everyone[0].facts.settings and session.was_stopped and not is_known:
        yield (
            f"No backward pass was seen, so {everyone[0].loader.name} may not be for training. "
            "If another loader trains, name that with --loader FILE:LINE."
        )


def notes(everyone: Sequence[LoaderOnRank]) -> list[str]:
    """Limits on what the figures mean."""
    said = []
    for loader, facts, _ in everyone:
        if facts.uncounted:
            said.append(
                f"The samples in a batch of {facts.uncounted} from {loader.name} cannot be counted for certain, so its "
                "speed is in batches. To count them: loaderbench.watch(loader, count=function)."
            )
        if facts.untimed_device:
            said.append(
                f"The step runs on {facts.untimed_device}, whose clock is not read, so the times are the host's: the "
                "device may still be working while the host waits for a batch."
            )
        if loader.is_sampled:
            said.append(f"The loop's waits for {loader.name} are estimated from samples of its stack.")
        elif facts.in_background:
            said.append(f"A background thread reads {loader.name}: its waits are that thread's, and not the step's.")
    return list(dict.fromkeys(said))
