"""From the recordings to a `Profile`."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from loaderbench.profile import cores, job, privacy
from loaderbench.profile.collector import MOST_LOADERS, Recording
from loaderbench.profile.fields import Advice, Attempt, LoaderProfile, Profile, RaceSummary, Worker
from loaderbench.profile.findings import findings
from loaderbench.profile.job import NOTABLE, Seen, spelled
from loaderbench.profile.leftovers import Files, files_of, relative
from loaderbench.profile.observer import Observer
from loaderbench.profile.race import Outcome, Setting
from loaderbench.profile.recorder.channel import Facts
from loaderbench.profile.resources import Monitor
from loaderbench.results.grouping import group

SCHEMA_VERSION = 1


def summarise(observer: Observer, command: Sequence[str] = (), status: int | None = None) -> Profile:
    """The profile of a job that has ended.

    Args:
        observer: What was gathered.
        command: The job's words, or none for a block of code.
        status: Its exit status.
    """
    collector, monitor = observer.collector, observer.monitor
    observer.update()
    for recording in collector.recordings.values():
        recording.finish()
    recorded = [(recording, recording.facts) for recording in collector.recordings.values() if recording.totals.batches]
    by_name = group(recorded, lambda each: _name(each[1]))
    loaders: list[list[Seen]] = []
    for ranks in sorted(by_name.values(), key=lambda ranks: _claim(ranks, observer), reverse=True):
        ranks.sort(key=lambda each: each[1].rank)
        loaders.append([Seen(_loader(*each, monitor, not loaders), each[1], each[0]) for each in ranks])
    everyone = [seen for ranks in loaders for seen in ranks]
    wait_share = job.wait_share(loaders)

    def masked(text: str) -> str:
        return privacy.without_arguments(relative(text), command)

    profile = Profile(
        SCHEMA_VERSION,
        privacy.title(command),
        status,
        job.bottleneck(wait_share, loaders),
        wait_share,
        job.slowest_rank(loaders[0]) if loaders else None,
        [seen.loader for seen in everyone],
        monitor.resources,
        problems=[_masked_within(each, command) for each in _problems(observer, everyone)],
        notes=_notes(everyone),
        was_stopped=observer.was_stopped,
        files=_files(observer, command) if observer.options.steps else None,
    )
    if observer.outcome:
        profile = _with_race(profile, observer.outcome, everyone[0].facts, masked)
    worst = profile.worst if profile.bottleneck == "loader" else None
    if worst and cores.is_only_held_up(worst, profile.resources):
        profile = replace(profile, bottleneck=None, advice=[])
    return replace(profile, findings=findings(profile, loaders, observer.outcome))


def _masked_within(problem: str, command: Sequence[str]) -> str:
    """The script's own error stands in brackets. Our words before it may name one of its files."""
    ours, bracket, theirs = problem.partition(" (")
    return _masked_path(relative(ours), command) + bracket + privacy.without_arguments(relative(theirs), command)


def _masked_path(text: str, command: Sequence[str]) -> str:
    """A run's folder may be named after all its arguments. Short ones are left, so that most paths can be used."""
    return privacy.without_arguments(text, command, shortest=12)


def _files(observer: Observer, command: Sequence[str]) -> Files:
    files = files_of(observer.folder, observer.options.backups, observer.held)
    masked = partial(_masked_path, command=command)
    held = files.stopped_before and masked(files.stopped_before)
    return replace(
        files, written=[*map(masked, files.written)], deleted=[*map(masked, files.deleted)], stopped_before=held
    )


def _name(facts: Facts) -> str:
    return facts.created_at + (f" #{facts.ordinal + 1}" if facts.ordinal else "")


def _claim(ranks: list[tuple[Recording, Facts]], observer: Observer) -> tuple[float, ...]:
    """To be the training loader. Two that are read in the same steps take as long: then the waits decide."""
    (recording, facts), *_ = ranks
    named, totals = observer.options.loader, recording.totals
    is_chosen = any(each.key in observer.stopped_at for each, _ in ranks) or bool(named and facts.is_named(named))
    seconds = totals.step_s + 2 * totals.wait_s
    return is_chosen, not facts.in_background, facts.builds_graph, facts.grad_enabled, seconds


def _loader(recording: Recording, facts: Facts, monitor: Monitor, is_training: bool) -> LoaderProfile:
    totals, stages = recording.totals, recording.stages().values()
    elapsed_s = totals.wait_s + totals.step_s + recording.pause_s if totals.timed_batches else 0
    cpu_share, queued_share = recording.load_shares()
    seconds: Counter[str] = Counter()
    for each in stages:
        seconds.update(each.seconds)
    loading_s = seconds.total()
    memory = monitor.memory.get(recording.key, {})
    p50, p99, longest = (recording.wait_quantile_s(share) for share in (0.5, 0.99, 1))

    def per_second(amount: float) -> float | None:
        return amount / elapsed_s if elapsed_s else None

    return LoaderProfile(
        created_at=facts.created_at,
        name=_name(facts),
        rank=facts.rank,
        kind=facts.kind,
        is_training=is_training,
        settings=facts.settings,
        device="cuda" if facts.on_gpu else "cpu",
        untimed_device=facts.untimed_device,
        epochs=totals.epochs,
        batches=totals.batches,
        samples=None if facts.uncounted else totals.samples,
        samples_per_s=None if facts.uncounted else per_second(totals.timed_samples),
        batches_per_s=per_second(totals.timed_batches),
        wait_share=per_second(totals.wait_s),
        start_share=per_second(totals.start_s),
        pause_share=per_second(recording.pause_s),
        step_ms=1000 * totals.step_s / totals.timed_batches if totals.timed_batches else None,
        epoch_start_s=totals.start_s / totals.starts if totals.starts else totals.first_start_s,
        epoch_starts_s=[totals.first_start_s, *recording.epoch_starts_s],
        wait_p50_ms=p50 and 1000 * p50,
        wait_p99_ms=p99 and 1000 * p99,
        wait_max_ms=longest and 1000 * recording.longest_wait_s,
        load_ms=1000 * loading_s / sum(each.batches for each in stages) if loading_s else None,
        load_cpu_share=cpu_share,
        load_queued_share=queued_share,
        stages={name: spent / loading_s for name, spent in seconds.most_common() if loading_s},
        workers=[
            Worker(int(number), memory[number].series.points, memory[number].growth_mb)
            for number in sorted(filter(str.isdigit, memory), key=int)
        ],
        timeline=recording.timeline.points,
    )


def _with_race(profile: Profile, outcome: Outcome, facts: Facts, masked: Callable[[str], str]) -> Profile:
    present = Setting(**facts.settings or {})
    advice = [
        Advice(spelled(changes, facts), facts.created_at, gain.value, gain.low, gain.high)
        for changes, gain in outcome.winners
    ]
    tried = []
    for setting, result in outcome.tried.items():
        change = spelled(setting.changes_from(present), facts)
        if isinstance(result, str):
            tried.append(Attempt(change, None, relative(result) if setting in outcome.wrong else masked(result)))
        elif setting != present:
            tried.append(Attempt(change, result, None))
    most_gain = max(1.0, outcome.most_gain.high or outcome.most_gain.value, *(each.gain for each in advice))
    loading_share = max(0.0, 1 - 1 / outcome.most_gain.value)
    race = RaceSummary(1000 * outcome.step_s, most_gain, loading_share, outcome.knows_epoch, tried, outcome.cut_short)
    # The race has also seen epochs start, and workers take cores from the step. The first steps have not.
    is_loader = advice or outcome.most_gain.verdict == "faster"
    bottleneck = "loader" if is_loader else "model" if outcome.most_gain.value < 1 + NOTABLE else profile.bottleneck
    return replace(profile, bottleneck=bottleneck, advice=advice, race=race)


def _problems(observer: Observer, everyone: Sequence[Seen]) -> list[str]:
    found, options, fault = [], observer.options, observer.control.fault()
    if any(f"[Errno {number}]" in fault for number in (errno.ENOSPC, errno.EDQUOT)):
        place = os.path.dirname(observer.folder)  # noqa: PTH120
        found.append(f"{place} is full, so the figures end there: free room, or set TMPDIR to another folder.")
    elif fault:
        found.append(f"The recorder gave up in a process, so its figures end there ({fault}).")
    if options.loader and not any(seen.facts.is_named(options.loader) for seen in everyone):
        places = ", ".join(dict.fromkeys(seen.facts.created_at for seen in everyone)) or "none"
        found.append(f"No loader was made at {options.loader}. Those that were seen: {places}.")
    if observer.collector.is_full:
        found.append(f"Only the first {MOST_LOADERS} loaders are shown.")
    found += observer.problems
    is_known = options.loader or any(seen.facts.builds_graph for seen in everyone)
    if everyone and everyone[0].facts.settings and observer.was_stopped and not is_known:
        other = "If another loader trains, name that with --loader FILE:LINE."
        found.append(f"No backward pass was seen, so {everyone[0].loader.name} may not be for training. {other}")
    return found


def _notes(everyone: Sequence[Seen]) -> list[str]:
    notes = []
    for loader, facts, _ in everyone:
        if facts.uncounted:
            notes.append(
                f"The samples in a batch of {facts.uncounted} from {loader.name} cannot be counted for certain, so its "
                "speed is in batches. To count them: loaderbench.watch(loader, count=function)."
            )
        if facts.untimed_device:
            notes.append(
                f"The step runs on {facts.untimed_device}, whose clock is not read, so the times are the host's: the "
                "device may still be working while the host waits for a batch."
            )
        if facts.in_background:
            notes.append(f"A background thread reads {loader.name}: its waits are that thread's, and not the step's.")
    return list(dict.fromkeys(notes))
