"""A profile in a few lines, and its files."""

import math
import signal
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from loaderbench.profile.fields import Advice, Finding, LoaderProfile, Profile
from loaderbench.profile.findings import NEW_RANDOM_STREAM
from loaderbench.profile.job import NOTABLE
from loaderbench.profile.wrong_data import WRONG_WITH_WORKERS
from loaderbench.report.numbers import amount, listed, times
from loaderbench.report.table import printable
from loaderbench.results.folder import write_json
from loaderbench.results.naming import counted
from loaderbench.results.statistics import Interval

PAGE = "profile.html"
_NO_LOADER = (
    "No batch was seen. PyTorch's and torchdata's loaders are watched in Python 3.10 or later, unless it is started "
    "with -I or -E, in a container of its own, or by a script that replaces PYTHONPATH. For any other: "
    "loader = loaderbench.watch(loader)."
)
# Guesses, which a race settles.
_OF_SPEED = ("too_few_workers", "uneven_batches", "late_ranks", "workers_restarted", "slow_start")
_ENDED_BY_USER = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_DISAGREEMENT = 0.1  # between the share that the first steps waited and the race's


def lines(profile: Profile) -> list[str]:
    """The verdict, the loader, where its time goes, what to do, and what the job did to files."""
    end = _end(profile)
    if (loader := profile.worst) is None:
        return [
            *([f"{end} before its first batch."] if end else _no_batch(profile)),
            *profile.problems,
            *_files(profile),
        ]
    verdict = f"{end} after {_batches(loader.batches)}. " * bool(end) + _verdict(profile, loader)
    return [verdict, _speed(loader), _stages(loader), _next_step(profile, loader), *_files(profile)]


def _no_batch(profile: Profile) -> list[str]:
    if any("TMPDIR" in each for each in profile.problems):
        return []
    if profile.was_stopped:  # so the recorder did run
        return ["No batch was seen. A loader that is not PyTorch's or torchdata's needs loaderbench.watch(loader)."]
    return [_NO_LOADER]


def _end(profile: Profile) -> str:
    """How the script ended, if not well."""
    if not (status := profile.exit_status) or profile.was_stopped:
        return ""
    if (number := status - 128) in _ENDED_BY_USER:
        return "The script was interrupted"
    cause = signal.strsignal(number) if number in signal.valid_signals() else None
    verb = "crashed" if status == 1 or cause else "failed"  # 1 is Python's for an exception
    return f"The script {verb} with status {status}" + f" ({cause})" * bool(cause)


def _files(profile: Profile) -> list[str]:
    if not (files := profile.files):
        return []
    said = []
    if act := files.stopped_before:
        said.append(f"To keep your files as they were, the script was stopped as it was about to {act}.")
        if not profile.race:
            said.append(_how_to_race(act))
    if files.written:
        more = files.written_count - 3
        names = [*files.written[:3], counted(more, "more file")] if more > 1 else files.written
        said.append(f"The job wrote {listed(names)}.")
    if files.deleted:
        said.append(f"It deleted {listed(files.deleted)}.")
    if files.backups:
        said.append(f"What it replaced before training began is kept in {files.backups}.")
    return [" ".join(said)] if said else []


def _how_to_race(act: str) -> str:
    if act.startswith("write into"):
        return "If it only reads that file, open it read-only, as with np.memmap(…, mode='r'). Or give it a new one."
    if act.startswith("run "):
        return "What that program does to files cannot be seen: to go further, have the script run it less often."
    return "To let it go further, have it save less often, or into a new folder."


def write_profile(profile: Profile, out: Path) -> None:
    write_json(out / "profile.json", asdict(profile))


def text(profile: Profile, out: Path) -> str:
    said = lines(profile)
    if profile.loaders:
        shown = " ".join(said)
        findings = sum(finding.figure not in shown for finding in open_findings(profile))
        notes = sum(note not in shown for note in (*profile.problems, *profile.notes))
        more = " and ".join(counted(n, noun) for n, noun in ((findings, "more finding"), (notes, "note")) if n)
        said.append(f"{f'{more}, and the timeline' if more else 'Timeline and details'}: {out / PAGE}")
    return "\n".join(printable(line.replace("\n", " ")) for line in said)


def open_findings(profile: Profile) -> list[Finding]:
    settled = _OF_SPEED if profile.race and (profile.advice or not profile.race.cut_short) else ()
    return [each for each in profile.findings if each.code not in settled or each.loader != profile.training[0].name]


def gain_text(advice: Advice) -> str:
    return times(Interval(advice.gain, advice.low, advice.high))


def _verdict(profile: Profile, loader: LoaderProfile) -> str:
    if loader.wait_share is None:
        return f"Too few steps to tell whether the script waits for data: it took {_batches(loader.batches)}."
    if profile.bottleneck is None and any(each.code == "busy_host" for each in profile.findings):
        return f"Other programs took the cores, so the script waits for data {loader.wait_share:.0%} of the time."
    if profile.bottleneck is None and profile.wait_share is not None:
        return f"Too few steps to tell whether the script waits for data: its {loader.batches} batches were prefetched."
    if profile.bottleneck is None:
        return f"Whether the step waits is not known: a background thread does, {loader.wait_share:.0%} of its time."
    who = "the GPU" if loader.device == "cuda" else "the host" if loader.untimed_device else "the script"
    waits = f"{who} waits for data {loader.wait_share:.0%} of the time"
    if loader.untimed_device:
        waits += f" (the {loader.untimed_device} device is not timed, and may wait less)"
    if profile.race and abs(_race_share(profile, loader) - loader.wait_share) > _DISAGREEMENT:
        waits += f" in its first steps, and loading costs {_race_share(profile, loader):.0%} of a whole epoch"
    if profile.slowest_rank is not None:
        return f"Rank {loader.rank} holds up the others: there {waits}."
    if profile.bottleneck == "model" and any(each.code == "slow_start" for each in open_findings(profile)):
        return "Your loader is not the bottleneck within an epoch, but the first was slow to start."
    if profile.bottleneck == "model":
        most_gain = profile.race.most_gain if profile.race else 1 / (1 - (profile.wait_share or 0))
        most = f"at most {max(1, math.ceil(100 * (most_gain - 1)))}% to gain"
        return f"Your loader is not the bottleneck: {most}{'' if profile.race else ' by ending its waits'}."
    if loader.wait_share >= NOTABLE:
        return f"Your loader is the bottleneck: {waits}."
    if profile.race:
        return f"Your loader slows the job, though {waits}."
    alone = f"for its training loader {loader.wait_share:.0%}{' on any one rank' if profile.training[1:] else ''}"
    return f"The job waits for data {profile.wait_share:.0%} of the time, though {alone}."


def _race_share(profile: Profile, loader: LoaderProfile) -> float:
    """Of all the time, as the waiting share is. The race has no validation and saving."""
    return profile.race.loading_share * (1 - (loader.pause_share or 0)) if profile.race else 0.0


def _with_pauses(gain: float, loader: LoaderProfile) -> float:
    pause = loader.pause_share or 0
    return 1 / (pause + (1 - pause) / gain)


def _speed(loader: LoaderProfile) -> str:
    if loader.samples is not None:
        speed = f"{amount(loader.samples_per_s)} samples/s"
    else:
        speed = f"{amount(loader.batches_per_s)} batches/s (its samples cannot be counted)"
    parts = [f"{speed} over {_batches(loader.batches)}"] if loader.batches_per_s else []
    parts += [f"a step takes {amount(loader.step_ms)} ms"] if loader.step_ms is not None else []
    if (loader.pause_share or 0) >= 0.01:
        parts.append(f"validation, saving and other pauses take {loader.pause_share:.0%} of the time")
    parts += [f"{'an' if loader.epochs > 1 else 'the first'} epoch's start {amount(loader.epoch_start_s)} s"]
    if loader.wait_p99_ms and loader.batches > 100:
        parts.append(f"1 wait in 100 is {amount(loader.wait_p99_ms)} ms or more")
    elif loader.wait_max_ms:
        parts.append(f"the longest wait {amount(loader.wait_max_ms)} ms")
    return f"{loader.name}: {'; '.join(parts)}."


def _stages(loader: LoaderProfile) -> str:
    if not loader.load_ms:
        return f"Where a batch's time goes cannot be seen inside this {loader.kind}."
    shares = ", ".join(f"{name} {share:.0%}" for name, share in islice(loader.stages.items(), 4) if share >= 0.005)
    return f"Loading a batch takes {amount(loader.load_ms)} ms: {shares}."


def _next_step(profile: Profile, loader: LoaderProfile) -> str:
    found = open_findings(profile)
    first = [f"{each.figure} {each.remedy}" for each in found[:1]]
    if found and found[0].loader not in (None, loader.name):
        first = [f"{found[0].loader}: {first[0]}"]
    if profile.advice:
        best = profile.advice[0]
        where = "In TrainingArguments" if best.change.startswith("dataloader_") else f"At {best.created_at}"
        when = " from the second epoch on" if "persistent_workers=True" in best.change else ""
        if (loader.pause_share or 0) >= NOTABLE:
            when += f", which is {_with_pauses(best.gain, loader):.2f}× with its pauses"
        said = [f"{where}, set {best.change}: training runs {gain_text(best)} as fast{when}."]
        said += [NEW_RANDOM_STREAM] * ("persistent_workers" in best.change)
        cautions = (each for each in found if each.code in (*WRONG_WITH_WORKERS, "shared_generator", "busy_host"))
        return " ".join([*said, *(f"{each.figure} {each.remedy}" for each in cautions)])
    if profile.race and profile.race.cut_short:
        said = [f"The race did not finish: {profile.race.cut_short}."]
        leader = max(profile.race.tried, key=lambda each: each.gain or 0, default=None)
        if leader and (leader.gain or 0) > 1 + NOTABLE:
            return f"{said[0]} {leader.change} led, at {leader.gain:.2f}× in a single turn, which is not confirmed."
        return " ".join([*said, *first])
    if profile.race and found and found[0].code in (*WRONG_WITH_WORKERS, "busy_host", "short_epochs"):
        return first[0]
    if profile.race and profile.bottleneck == "loader":
        cheaper = f"Make {next(iter(loader.stages), 'loading')} cheaper"
        # From the share that the verdict gives, so that the two agree.
        share = _race_share(profile, loader)
        share = share if abs(share - (loader.wait_share or 0)) > _DISAGREEMENT else max(share, loader.wait_share or 0)
        ceiling = f"a loader that cost nothing would give up to {1 / max(1 - share, 1e-3):.2f}×"
        return f"None of {counted(len(profile.race.tried), 'other setting')} was clearly faster. {cheaper}: {ceiling}."
    if profile.problems:
        return " ".join([*profile.problems, *first])
    is_settled = "--try" in "".join(first) or any(each.code in (*WRONG_WITH_WORKERS, "memory_cache") for each in found)
    can_race = profile.bottleneck == "loader" and loader.settings and not is_settled
    hint = (
        ["With --try, other settings are measured."] if can_race and profile.command and not profile.exit_status else []
    )
    return " ".join([*first, *hint]) or ("Nothing to change." if profile.bottleneck == "model" else "No finding.")


def _batches(count: int) -> str:
    return f"{count:,} batch" + ("" if count == 1 else "es")
