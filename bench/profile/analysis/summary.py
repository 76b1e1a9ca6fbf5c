"""From a finished `Session` to its `Profile`. The command's arguments may hold secrets, so none of them gets in."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from loaderbench.profile.analysis import advice, findings, job, lines, loop_waits
from loaderbench.profile.analysis.facts import loading_facts, probes_of
from loaderbench.profile.analysis.job import LoaderOnRank
from loaderbench.profile.analysis.source import relative
from loaderbench.profile.fields import (
    SCHEMA_VERSION,
    JobFiles,
    LoaderProfile,
    Profile,
    WorkerProfile,
)
from loaderbench.profile.recorder.channel import Journal, LoaderFacts
from loaderbench.profile.session.applying import refusal
from loaderbench.profile.session.collector import LoaderRecording, Session, WorkerMemory
from loaderbench.profile.session.command import title
from loaderbench.results.grouping import group
from loaderbench.storage.secrets import MASK, scrub
from loaderbench.trial.memory_growth import fit_growth

_MOST_FILES = 1000
# Shorter arguments are not masked: they would match ordinary words, and make most paths useless.
_SHORTEST_IN_ERRORS, _SHORTEST_IN_PATHS = 6, 12


def summarise(session: Session, command: Sequence[str] = (), status: int | None = None) -> Profile:
    """The profile of a job that has ended.

    Args:
        session: What was gathered.
        command: The job's program and arguments, or nothing for a block of code.
        status: Its exit status.
    """
    session.finish()
    loop_waits.add_unmetered_loaders(session)
    loaders = _loaders(session)
    everyone = [each for ranks in loaders for each in ranks]
    wait_share = job.wait_share(loaders)
    profile = Profile(
        SCHEMA_VERSION,
        title(command),
        status,
        job.bottleneck(wait_share, loaders),
        wait_share,
        job.slowest_rank(loaders[0]) if loaders else None,
        [each.loader for each in everyone],
        session.monitor.resources,
        problems=[_masked_problem(problem, command) for problem in findings.problems(session, everyone)],
        notes=findings.notes(everyone),
        was_stopped=session.was_stopped,
        files=_files(session, command) if session.options.steps else None,
        named_loader=session.options.loader,
    )
    profile = _with_loop(profile, session, loaders[0] if loaders else [])
    if session.race:
        masked = partial(_masked, command=command, shortest=_SHORTEST_IN_ERRORS)
        profile = advice.with_race(profile, session.race, loaders[0], session.options.memory_mb, masked)
    if session.chosen and (reason := refusal(session.folder)):
        profile = replace(profile, problems=[f"The advice was not applied: {reason}.", *profile.problems])
    elif session.chosen and loaders:
        profile = advice.with_applied(profile, session, loaders[0])
    worst = profile.worst if profile.bottleneck == "loader" else None
    if worst and job.is_only_slowed_by_others(worst, profile.resources):
        profile = replace(profile, bottleneck=None, advice=[], set_apart=[])
    return replace(profile, findings=findings.findings(profile, loaders, session.race))


def _with_loop(profile: Profile, session: Session, training: Sequence[LoaderOnRank]) -> Profile:
    """Adds the step's lines, of the rank that has most time in them. The others wait for that one."""
    pids = {each.facts.pid for each in training}
    loops = [loop for pid, loop in session.samples.loops.items() if pid in pids or loop.has_loop or not pids]
    step_lines = [lines.step_lines(loop) for loop in loops if loop_waits.is_host_bound(loop)]
    has_loader = any(each.facts.trains for each in training) or (training and not any(it.has_loop for it in loops))
    functions = [] if has_loader else [lines.loop_functions(loop) for loop in loops]
    return replace(
        profile,
        backward_passes=max((loop.loop.passes for loop in loops), default=0) or None,
        step_lines=max(step_lines, key=lambda found: sum(each.share for each in found), default=[]),
        loop_functions=max(functions, key=lambda found: sum(each.share for each in found), default=[]),
    )


def _loaders(session: Session) -> list[list[LoaderOnRank]]:
    """Each loader's ranks in order, the training loader's first."""
    recorded = [(recording, recording.facts) for recording in session.recordings.values() if recording.totals.batches]
    by_name = group(recorded, lambda each: _name(each[1]))
    loaders: list[list[LoaderOnRank]] = []
    for ranks in sorted(by_name.values(), key=lambda ranks: _training_score(ranks, session), reverse=True):
        ranks.sort(key=lambda each: each[1].rank)
        loaders.append([_on_rank(recording, facts, session, is_training=not loaders) for recording, facts in ranks])
    return loaders


def _name(facts: LoaderFacts) -> str:
    return facts.created_at + (f" #{facts.ordinal + 1}" if facts.ordinal else "")


def _training_score(ranks: list[tuple[LoaderRecording, LoaderFacts]], session: Session) -> tuple[float, ...]:
    """The loader with the highest is the training loader."""
    (recording, facts), *_ = ranks
    named, totals = session.options.loader, recording.totals
    is_chosen = any(each.key in session.stopped_at for each, _ in ranks) or bool(named and facts.is_named(named))
    # Two loaders that are read in the same steps span the same time. Waits count double, so the slower one wins.
    seconds = totals.step_s + 2 * totals.wait_s
    is_read = not facts.in_background or loop_waits.loop_of(facts, session) is not None
    return is_chosen, is_read, facts.trains, facts.grad_enabled, not facts.in_background, seconds


def _on_rank(recording: LoaderRecording, facts: LoaderFacts, session: Session, is_training: bool) -> LoaderOnRank:
    totals, workers = recording.totals, recording.load_times().values()
    elapsed_s = totals.wait_s + totals.step_s + recording.pause_s if totals.timed_batches else 0
    cpu_share, queued_share = recording.load_shares()
    loop = loop_waits.loop_of(facts, session) if is_training else None
    loading_s, seconds = sum(each.wall_s for each in workers), lines.loading_seconds(recording, session, loop)
    dataset = next((probe.dataset for probe in probes_of(workers)), None)
    declared = (name for times in recording.load_times().values() for name in times.transforms)
    transforms = sorted({*session.samples.of_loader(recording.key).transforms, *declared})
    memory = session.monitor.memory[recording.key]
    p50, p99, longest = (recording.wait_quantile_s(share) for share in (0.5, 0.99, 1))

    def per_second(amount: float) -> float | None:
        return amount / elapsed_s if elapsed_s else None

    loader = LoaderProfile(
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
        load_ms=1000 * loading_s / sum(each.batches for each in workers) if loading_s else None,
        load_cpu_share=cpu_share,
        load_queued_share=queued_share,
        stages=lines.stages(seconds, transforms) if loading_s else {},
        workers=[_worker(int(number), memory[number]) for number in sorted(filter(str.isdigit, memory), key=int)],
        timeline=recording.timeline.points,
        can_race=bool(facts.settings) and not (facts.has_own_iter or facts.in_background),
        first_epoch_batches=totals.first_epoch_batches or None,
        lines=lines.loader_lines(seconds, facts, dataset),
        facts=loading_facts(workers, seconds, has_workers=bool(facts.settings and facts.settings["num_workers"])),
    )
    return LoaderOnRank(loop_waits.as_in_loop(loader, facts, loop, session.began) if loop else loader, facts, recording)


def _worker(number: int, memory: WorkerMemory) -> WorkerProfile:
    return WorkerProfile(number, memory.peaks.points, max(fit_growth(each.points)[0] for each in memory.by_process))


def _files(session: Session, command: Sequence[str]) -> JobFiles:
    entries, backups = Journal(session.folder).entries(), session.options.backups
    changed = (path for path, state in entries.items() if state in (Journal.OWN, Journal.CHANGED))
    written = [path for path in changed if "://" in path or Path(path).is_file()]
    deleted = [path for path, state in entries.items() if state == Journal.DELETED and not os.path.lexists(path)]
    return JobFiles(
        written=[_masked(path, command, _SHORTEST_IN_PATHS) for path in written[:_MOST_FILES]],
        written_count=len(written),
        deleted=[_masked(path, command, _SHORTEST_IN_PATHS) for path in deleted[:_MOST_FILES]],
        backups=relative(backups) if backups and Path(backups).exists() else None,
        stopped_before=session.blocked_op and _masked(session.blocked_op, command, _SHORTEST_IN_PATHS),
    )


def _masked_problem(problem: str, command: Sequence[str]) -> str:
    """A problem quotes the script's own error in brackets. Our words before that may name one of its files."""
    ours, bracket, theirs = problem.partition(" (")
    return _masked(ours, command, _SHORTEST_IN_PATHS) + bracket + _masked(theirs, command, _SHORTEST_IN_ERRORS)


def _masked(text: str, command: Sequence[str], shortest: int) -> str:
    """An error or a path of the script's, with the command's arguments masked, except for those that name files."""
    text, arguments = relative(text), command[1:]
    values = {part for word in arguments for part in re.split(r"""[\s=,"']+""", word) if len(part) >= shortest}
    values |= {word for word in arguments if re.fullmatch(r"\S+=\S{4,}", word)}  # Hydra names a run's folder so
    for value in sorted(values, key=len, reverse=True):
        if not (value.startswith("--") or os.path.lexists(value)):
            text = text.replace(value, MASK)
    return scrub(text)
