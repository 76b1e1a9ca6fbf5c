"""One profile from start to end: of a command, or of a block of code."""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.errors import UsageError
from loaderbench.profile.command import running
from loaderbench.profile.leftovers import shared_memory
from loaderbench.profile.observer import POLL_S, Observer
from loaderbench.profile.recorder.channel import Flag
from loaderbench.profile.shutdown import StoppedScript

if TYPE_CHECKING:
    from loaderbench.profile.fields import Profile

log = logging.getLogger(__name__)

_SILENCE_S = 300  # without a batch or a backward pass, after which `--steps` and `--try` end the script


def result_folder(out: Path | None) -> Path:
    """Made at once, so that a run of days does not end without a place for its answer."""
    folder = (out or Path("results")).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder = folder if out else _new_folder(folder)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write into {folder} ({error.strerror}): choose another --out.") from None
    return folder


def _new_folder(parent: Path) -> Path:
    """The nodes of one job start in the same second, often on one file system."""
    name, number = f"profile_{_now()}", 0
    while True:
        with suppress(FileExistsError):
            (folder := parent / (f"{name}_{number}" if number else name)).mkdir()
            return folder
        number += 1


def backup_folder(out: Path) -> Path:
    """Of this run alone, since `out` may be used again."""
    return out / "replaced" / _now()


def _now() -> str:
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}"


def run_command(words: Sequence[str], observer: Observer) -> int:
    """Returns the command's exit status, or 0 if it was ended as asked."""
    options, earlier = observer.options, shared_memory()
    progress, progressed = 0, time.monotonic()
    with running(words, observer.folder) as command:
        while (status := command.wait(POLL_S)) is None:
            observer.update()
            if (batches := sum(each.totals.batches for each in observer.collector.recordings.values())) != progress:
                progress, progressed = batches, time.monotonic()
            is_silent = not (options.loader or observer.control.is_set(Flag.TRAINING))
            if options.steps and is_silent and time.monotonic() > progressed + _SILENCE_S:
                observer.problems.append(
                    f"The script was ended after {_SILENCE_S} s without a batch or a backward pass. If it takes longer "
                    "to start, name its loader with --loader FILE:LINE."
                )
            elif not observer.control.is_set(Flag.STOP_WANTED):
                continue
            return StoppedScript(command, observer, earlier).finish()
    observer.update()
    if options.steps and observer.collector.recordings and not status:
        early = "Nothing was raced: the" if options.race else "The"
        observer.problems.append(
            f"{early} script ended before a training loader had done {options.steps} steps. "
            "If one did, name it with --loader FILE:LINE."
        )
    return status


def publish(
    observer: Observer, out: Path, show: Callable[[str], object], command: Sequence[str] = (), status: int | None = None
) -> "Profile | None":
    """Shows the answer and writes the files. A fault here takes nothing from the job, not even its exit status."""
    try:
        # These need SciPy, and importing that while the script runs would take its cores.
        from loaderbench.profile import answer, summary

        profile = summary.summarise(observer, command, status)
        show(answer.text(profile, out))
        answer.write_profile(profile, out)

        from loaderbench.profile.page import write_page  # it takes seconds, so the answer comes first

        write_page(profile, out)
    except Exception as error:
        log.debug("", exc_info=error)
        log.warning("loaderbench: the profile could not be written into %s (%r).", out, error)
        return None
    return profile
