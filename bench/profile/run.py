"""One profile from start to end: make its folder, run the command, and publish the answer."""

import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from loaderbench.errors import UsageError
from loaderbench.folders import new_dated_folder, timestamp
from loaderbench.profile.fields import Profile
from loaderbench.profile.fixes.handover import FIX_FILE, fix_source
from loaderbench.profile.fixes.plan import Plan
from loaderbench.profile.recorder.channel import Flag
from loaderbench.profile.session.collector import POLL_S, Session
from loaderbench.profile.session.command import Command, running
from loaderbench.profile.session.shutdown import Shutdown, prune_backups, shared_memory

log = logging.getLogger(__name__)

_SILENCE_S = 300  # without a batch or a backward pass, after which `--steps` and `--try` end the script


def result_folder(out: Path | None) -> Path:
    """Made and tested at once, so that a run of days does not end with nowhere to put its answer."""
    folder = (out or Path("results")).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder = folder if out else new_dated_folder(folder, "profile_")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write into {folder} ({error.strerror}): choose another --out.") from None
    return folder


def backup_folder(out: Path) -> Path:
    """A new one for each run, since `out` may be used again."""
    return out / "replaced" / timestamp()


def write_fix(profile: Profile, out: Path) -> None:
    """A fix.py that is already there is set aside, since the user may have edited or written it."""
    if profile.advice and (plans := [(each.change, Plan.of(each.plan)) for each in profile.offered if each.plan]):
        file, source = out / FIX_FILE, fix_source(plans).encode()
        if file.exists() and file.read_bytes() != source:
            (earlier := backup_folder(out)).mkdir(parents=True, exist_ok=True)
            file.rename(earlier / FIX_FILE)
        file.write_bytes(source)


def run_command(words: Sequence[str], session: Session) -> int:
    """Runs the command under the recorder. Returns its exit status, or 0 if it was stopped as asked."""
    earlier_segments = shared_memory()
    with running(words, session.folder) as command:
        if (status := _watch(command, session)) is None:
            status = Shutdown(command, session, earlier_segments).run()
    if session.options.backups:
        prune_backups(Path(session.options.backups))
    return status


def _watch(command: Command, session: Session) -> int | None:
    """Returns the command's exit status, or None as soon as it is to be stopped."""
    options, batches, progressed = session.options, 0, time.monotonic()
    while (status := command.wait(POLL_S)) is None:
        session.update()
        if session.batches != batches:
            batches, progressed = session.batches, time.monotonic()
        may_be_silent = options.steps and not (options.loader or session.control.is_set(Flag.TRAINING))
        if may_be_silent and time.monotonic() > progressed + _SILENCE_S:
            session.silent_s = _SILENCE_S
        if session.silent_s or session.control.is_set(Flag.STOP_WANTED):
            return None
    session.update()
    session.ended_early = bool(options.steps and session.recordings and not status)
    return status


def publish(
    session: Session, out: Path, show: Callable[[str], object], command: Sequence[str] = (), status: int | None = None
) -> Profile | None:
    """Shows the answer and writes the files. An error here is only logged, so that the job keeps its exit status."""
    try:
        # These need SciPy, and importing that while the script runs would take its cores.
        from loaderbench.profile.analysis import answer, summary

        profile = summary.summarise(session, command, status)
        show(answer.text(profile, out))
        answer.write_profile(profile, out)
        write_fix(profile, out)

        from loaderbench.profile.analysis.page import write_page  # it takes seconds, so the answer comes first

        write_page(profile, out)
    except Exception as error:
        log.debug("", exc_info=error)
        log.warning("loaderbench: the profile could not be written into %s (%r).", out, error)
        return None
    return profile
