"""Renders a `Profile` as the few lines of its answer, and as profile.json."""

import math
import shlex
import signal
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from loaderbench.formatting import amount, counted, factor, listed, printable, times
from loaderbench.profile.analysis import line_text
from loaderbench.profile.fields import (
    LOOP,
    NOTABLE,
    WRONG_WITH_WORKERS,
    Advice,
    AppliedAdvice,
    LoaderProfile,
    Profile,
    ProfileFinding,
    RaceSummary,
)
from loaderbench.profile.recorder.channel import READING
from loaderbench.results.folder import write_json
from loaderbench.results.statistics import Interval

PAGE = "profile.html"
NEW_RANDOM_STREAM = (
    "persistent_workers changes the random stream: workers are seeded once and not in each epoch, "
    "so a seeded run gives other numbers than before."
)
_NO_LOADER = (
    "No batch was seen. PyTorch's and torchdata's loaders are watched in Python 3.10 or later, unless it is started "
    "with -I or -E, in a container of its own, or by a script that replaces PYTHONPATH. For any other: "
    "loader = loaderbench.watch(loader)."
)
# Findings that only guess at faster settings. They are not shown once a race has measured those.
_GUESSES = ("too_few_workers", "uneven_batches", "late_ranks", "workers_restarted", "slow_start")
_ENDED_BY_USER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DISAGREEMENT = 0.1  # between the first steps' waiting share and the race's, beyond which both are given


def write_profile(profile: Profile, out: Path) -> None:
    write_json(out / "profile.json", asdict(profile))


def text(profile: Profile, out: Path) -> str:
    """The answer for the terminal, which ends with the page's path."""
    said = lines(profile)
    if (loader := profile.worst) and profile.offered:  # the advice comes last, with how to apply it
        said.remove(step := _next_step(profile, loader))
        said += filter(None, [*(_advice(profile, loader) if profile.advice else [step]), *_how_to_apply(profile, out)])
    if profile.loaders or profile.step_lines:
        shown = " ".join(said)
        findings = sum(finding.figure not in shown for finding in open_findings(profile))
        notes = sum(note not in shown for note in (*profile.problems, *profile.notes))
        more = " and ".join(counted(n, noun) for n, noun in ((findings, "more finding"), (notes, "note")) if n)
        said.append(f"{f'{more}, and the timeline' if more else 'Timeline and details'}: {out / PAGE}")
    return "\n".join(printable(line.replace("\n", " ")) for line in said)


def lines(profile: Profile) -> list[str]:
    """The answer without its paths. Under `--apply` it opens with the gain."""
    if profile.applied:
        return [
            _applied(profile.applied),
            "Over the whole run, with its first epoch:",
            *filter(None, _diagnosis(profile)),
        ]
    return _diagnosis(profile)


def _diagnosis(profile: Profile) -> list[str]:
    """The verdict, the slowest line or else the speed, why loading costs what it does, what to do, and the rest."""
    end = _bad_end(profile)
    if (loader := profile.worst) is None:
        first = [f"{end} before its first batch."] if end and not profile.backward_passes else _no_batch(profile)
        return [*first, *profile.problems, *_files(profile)]
    verdict = f"{end} after {counted(loader.batches, 'batch')}. " * bool(end) + _verdict(profile, loader)
    next_step, causes = _next_step(profile, loader), [_stages(loader)]
    if profile.bottleneck == "loader" and loader.lines:
        slowest = line_text.quoted(loader.lines[0], "loading")
        causes = [
            *line_text.fact_sentences(loader),
            *line_text.runners_up(loader.lines),
            *causes[: bool(loader.load_ms)],
        ]
    elif _has_slow_step(profile):
        slowest = line_text.quoted(profile.step_lines[0], "the loop")
    else:
        return [verdict, _speed(loader), *causes, next_step, *line_text.naming_a_loader(profile), *_files(profile)]
    middle = [" ".join(causes), next_step, _speed(loader)] if causes else [_speed(loader), next_step]
    return [verdict, slowest, *middle, *line_text.naming_a_loader(profile), *_files(profile)]


def _has_slow_step(profile: Profile) -> bool:
    return any(each.code == "slow_step" for each in profile.findings)


def open_findings(profile: Profile) -> list[ProfileFinding]:
    """Those that no race has settled."""
    settled = _GUESSES if profile.race and (profile.advice or not profile.race.cut_short) else ()
    return [each for each in profile.findings if each.code not in settled or each.loader != profile.training[0].name]


def gain_text(advice: Advice) -> str:
    return times(Interval(advice.gain, advice.low, advice.high))


def _bad_end(profile: Profile) -> str:
    """How the script ended, or nothing if it ended well."""
    if not (status := profile.exit_status) or profile.was_stopped:
        return ""
    if (number := status - 128) in _ENDED_BY_USER:
        return "The script was interrupted"
    cause = signal.strsignal(number) if number in signal.valid_signals() else None
    verb = "crashed" if status == 1 or cause else "failed"  # Python exits with 1 after an exception
    return f"The script {verb} with status {status}" + f" ({cause})" * bool(cause)


def _no_batch(profile: Profile) -> list[str]:
    if any("TMPDIR" in each for each in profile.problems):  # the full disk explains it
        return []
    if profile.loop_functions or profile.backward_passes:
        end = _bad_end(profile)
        slowest = [line_text.quoted(each, "the loop") for each in profile.step_lines[:1] if each.share >= NOTABLE]
        first = f"{end}. " * bool(end) + f"No loader was seen. {line_text.loop_time(profile)}"
        return [first, *slowest, *line_text.naming_a_loader(profile)]
    if profile.was_stopped:  # which shows that the recorder did run
        return ["No batch was seen. A loader that is not PyTorch's or torchdata's needs loaderbench.watch(loader)."]
    return [_NO_LOADER]


def _verdict(profile: Profile, loader: LoaderProfile) -> str:
    if loader.wait_share is None or profile.bottleneck is None:
        return _no_verdict(profile, loader)
    who = "the GPU" if loader.device == "cuda" else "the host" if loader.untimed_device else "the script"
    waits = f"{who} waits for data {loader.wait_share:.0%} of the time"
    if loader.untimed_device:
        waits += f" (the {loader.untimed_device} device is not timed, and may wait less)"
    if profile.race and abs((share := _race_share(profile.race, loader)) - loader.wait_share) > _DISAGREEMENT:
        waits += f" in its first steps, and loading costs {share:.0%} of a whole epoch"
    if profile.slowest_rank is not None:
        return f"Rank {loader.rank} holds up the others: there {waits}."
    if profile.bottleneck == "model":
        return _not_the_bottleneck(profile)
    if loader.wait_share >= NOTABLE:
        return f"Your loader is the bottleneck: {waits}."
    if profile.race:
        return f"Your loader slows the job, though {waits}."
    alone = f"for its training loader {loader.wait_share:.0%}{' on any one rank' if profile.training[1:] else ''}"
    return f"The job waits for data {profile.wait_share:.0%} of the time, though {alone}."


def _no_verdict(profile: Profile, loader: LoaderProfile) -> str:
    too_few = "Too few steps to tell whether the script waits for data"
    if loader.wait_share is None:
        return f"{too_few}: it took {counted(loader.batches, 'batch')}."
    if any(each.code == "busy_host" for each in profile.findings):
        return f"Other programs took the cores, so the script waits for data {loader.wait_share:.0%} of the time."
    if profile.wait_share is not None:
        return f"{too_few}: its {loader.batches} batches were prefetched."
    return f"Whether the step waits is not known: a background thread does, {loader.wait_share:.0%} of its time."


def _not_the_bottleneck(profile: Profile) -> str:
    if any(each.code == "slow_start" for each in open_findings(profile)):
        return "Your loader is not the bottleneck within an epoch, but the first was slow to start."
    if _has_slow_step(profile):
        return "Your loader is not the bottleneck, but the loop does slow work of its own between the batches."
    most_gain = profile.race.most_gain if profile.race else 1 / (1 - (profile.wait_share or 0))
    most = f"at most {max(1, math.ceil(100 * (most_gain - 1)))}% to gain"
    return f"Your loader is not the bottleneck: {most}{'' if profile.race else ' by ending its waits'}."


def _race_share(race: RaceSummary, loader: LoaderProfile) -> float:
    """Loading's share in the race, which has no validation and saving, as a share of all the time like `wait_share`."""
    return race.loading_share * (1 - (loader.pause_share or 0))


def _speed(loader: LoaderProfile) -> str:
    if loader.kind == LOOP:
        speed = f"{amount(loader.batches_per_s)} steps/s"
    elif loader.samples is not None:
        speed = f"{amount(loader.samples_per_s)} samples/s"
    else:
        speed = f"{amount(loader.batches_per_s)} batches/s (its samples cannot be counted)"
    parts = (
        [f"{speed} over {counted(loader.batches, 'step' if loader.kind == LOOP else 'batch')}"]
        if loader.batches_per_s
        else []
    )
    parts += [f"a step takes {amount(loader.step_ms)} ms"] if loader.step_ms is not None else []
    if (loader.pause_share or 0) >= 0.01:
        parts.append(f"validation, saving and other pauses take {loader.pause_share:.0%} of the time")
    if loader.epoch_starts_s:
        parts.append(f"{'an' if loader.epochs > 1 else 'the first'} epoch's start {amount(loader.epoch_start_s)} s")
    if loader.wait_p99_ms and loader.batches > 100:
        parts.append(f"1 wait in 100 is {amount(loader.wait_p99_ms)} ms or more")
    elif loader.wait_max_ms:
        parts.append(f"the longest wait {amount(loader.wait_max_ms)} ms")
    return f"{loader.name}: {'; '.join(parts)}."


def _stages(loader: LoaderProfile) -> str:
    if not loader.load_ms and loader.lines:
        return f"Most loading is at {line_text.place(loader.lines[0])}."
    if not loader.load_ms:
        return f"Where a batch's time goes cannot be seen inside this {loader.kind}."
    shares = ", ".join(f"{name} {share:.0%}" for name, share in islice(loader.stages.items(), 4) if share >= 0.005)
    is_split = next(iter(loader.stages.values()), 1) < 0.95 or next(iter(loader.stages)) != READING
    return f"Loading a batch takes {amount(loader.load_ms)} ms{f': {shares}' if is_split else ''}."


def _next_step(profile: Profile, loader: LoaderProfile) -> str:
    """What to do: the race's advice, or else why it has none, or else the first finding."""
    found, race = open_findings(profile), profile.race
    if profile.applied:  # a further `--try` would start from the script as it is
        return " ".join(profile.problems)
    if profile.advice:
        return " ".join(filter(None, _advice(profile, loader)))
    first = _first_finding(found, loader)
    if race and race.cut_short:
        return f"The race did not finish: {race.cut_short}. {_leader(race) or first}".rstrip()
    if race and found and found[0].code in (*WRONG_WITH_WORKERS, "busy_host", "short_epochs"):
        return " ".join([first, *race.declined])  # it explains why no setting was faster
    if race and profile.bottleneck == "loader":
        return _none_faster(race, loader)
    hint = "With --try, other settings and fixes are measured." * _is_worth_racing(profile, loader, found)
    said = " ".join(filter(None, [*profile.problems, first, hint]))
    if not said and profile.bottleneck == "loader" and loader.lines:
        return "Make that line cheaper, or run it in more processes beside the step."
    return said or ("Nothing to change." if profile.bottleneck == "model" else "No finding.")


def _advice(profile: Profile, loader: LoaderProfile) -> tuple[str, str]:
    """The first advice with its gain, and what else there is to know of it."""
    best, race, found = profile.advice[0], profile.race, open_findings(profile)
    when = " from the second epoch on" * best.from_second_epoch
    if (pause := loader.pause_share or 0) >= NOTABLE:
        when += f", which is {factor(1 / (pause + (1 - pause) / best.gain))}× with its pauses"
    cautions = (each for each in found if each.code in (*WRONG_WITH_WORKERS, "shared_generator", "busy_host"))
    rest = [*best.effects, *(f"{each.figure} {each.remedy}" for each in cautions)]
    if race and not best.kept_share and race.most_gain > (1 + _DISAGREEMENT) * best.gain:
        rest += [*race.declined, _ceiling(race, loader)]
    return f"{best.instruction or best.change}: training runs {gain_text(best)} as fast{when}.", " ".join(rest)


def _how_to_apply(profile: Profile, out: Path) -> list[str]:
    """The command for the first advice, and the other advice. The script's arguments may be secrets."""
    said, folder = [], shlex.quote(str(out))
    if not all(each.plan for each in profile.offered):
        return []
    if profile.advice:
        how = "Use it with" if profile.advice[0].kind == "pipeline" else "Or with no edit"
        said.append(f"{how}: loaderbench profile --apply {folder} -- {profile.command} …")
    if profile.advice and profile.advice[0].kind == "pipeline":
        said.append(f"Or put {out / 'fix.py'} beside the script, and add the line `import fix` after its imports.")
    for number, each in list(enumerate(profile.offered, start=1))[bool(profile.advice) :]:
        kind = f"Changing pixels by {each.pixel_difference:.1f} of 255" if each.changes_data else "Less to change"
        said.append(f"{kind} (--apply {folder}:{number}): {each.change}, {gain_text(each)}.")
    return said


def _applied(applied: AppliedAdvice) -> str:
    gain = f"ran {factor(applied.gain)}× as fast as in the profile" if applied.gain else "ended too soon to show a gain"
    said = f"Applied: {applied.change}. Training {gain}, where {factor(applied.promised)}× was promised."
    return " ".join([said, *applied.messages])


def _first_finding(found: list[ProfileFinding], loader: LoaderProfile) -> str:
    if not found:
        return ""
    whose = "" if found[0].loader in (None, loader.name) else f"{found[0].loader}: "
    return f"{whose}{found[0].figure} {found[0].remedy}"


def _leader(race: RaceSummary) -> str:
    leader = max(race.tried, key=lambda each: each.gain or 0, default=None)
    if leader and (leader.gain or 0) > 1 + NOTABLE:
        return f"{leader.change} led, at {leader.gain:.2f}× in a single run, which is not confirmed."
    return ""


def _none_faster(race: RaceSummary, loader: LoaderProfile) -> str:
    said = f"None of {counted(len(race.tried), 'other setting')} was clearly faster."
    return " ".join([said, *race.declined, _ceiling(race, loader)])


def _ceiling(race: RaceSummary, loader: LoaderProfile) -> str:
    """What an edit could gain. It follows from the share that the verdict gives, so that the two agree."""
    share, waited = _race_share(race, loader), loader.wait_share or 0
    share = share if abs(share - waited) > _DISAGREEMENT else max(share, waited)
    if not loader.lines:
        return f"A loader that cost nothing would give up to {factor(1 / max(1 - share, 1e-3))}×."
    # Without workers its time adds to the step's. With them, they are done sooner, until the step sets the pace.
    line = loader.lines[0]
    gain = 1 / max(1 - (min(share, line.share) if loader.num_workers else share * line.share), 1e-3)
    return f"If {line_text.place(line)} cost nothing, the script as it is would run up to {factor(gain)}× as fast."


def _is_worth_racing(profile: Profile, loader: LoaderProfile, found: list[ProfileFinding]) -> bool:
    """Whether to suggest `--try`. A `Profiler` block has no command to race."""
    if profile.problems or profile.exit_status or not (loader.can_race and profile.command):
        return False
    is_suggested = "--try" in _first_finding(found, loader)
    is_unfit = any(each.code in (*WRONG_WITH_WORKERS, "memory_cache") for each in found)
    return profile.bottleneck == "loader" and not (is_suggested or is_unfit)


def _files(profile: Profile) -> list[str]:
    if not (files := profile.files):
        return []
    said = []
    if op := files.stopped_before:
        said.append(f"To keep your files as they were, the script was stopped as it was about to {op}.")
        if not profile.race:
            said.append(_how_to_go_further(op))
    if files.written:
        more = files.written_count - 3
        names = [*files.written[:3], counted(more, "more file")] if more > 1 else files.written
        said.append(f"The job wrote {listed(names)}.")
    if files.deleted:
        said.append(f"It deleted {listed(files.deleted)}.")
    if files.backups:
        said.append(f"What it replaced before training began is kept in {files.backups}.")
    return [" ".join(said)] if said else []


def _how_to_go_further(op: str) -> str:
    if op.startswith("write into"):
        return "If it only reads that file, open it read-only, as with np.memmap(…, mode='r'). Or give it a new one."
    if op.startswith("run "):
        return "What that program does to files cannot be seen: to go further, have the script run it less often."
    return "To let it go further, have it save less often, or into a new folder."
