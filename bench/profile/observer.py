"""All that is gathered during one profile, and the scratch folder that it comes through."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from loaderbench.errors import UsageError
from loaderbench.profile.collector import Collector
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import Control, Options
from loaderbench.profile.resources import Monitor

if TYPE_CHECKING:
    from loaderbench.profile.race import Outcome

log = logging.getLogger(__name__)

STEPS_BEFORE_RACE = 30
POLL_S = 0.2
_RESERVE = 256 * 1024  # bytes that are freed for the stop, in case the disk has filled up


class Observer:
    """Gathers what the recorders write, and what their processes use."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.options = folder, options
        self.collector = Collector(folder)
        self.monitor = Monitor(self.collector)
        self.problems: list[str] = []
        self.outcome: Outcome | None = None
        self.stopped_at: set[str] = set()  # the keys of the recordings at whose step the script was stopped
        self.was_stopped = False
        self.held: str | None = None  # what the script was about to do to an earlier file
        self.control = Control(folder, create=True)
        self.reserve = folder / "reserve"
        self.reserve.write_bytes(bytes(_RESERVE))
        (folder / "journal").touch()
        channel.write(folder / "options.json", options)

    def update(self) -> None:
        try:
            self.collector.update()
            self.monitor.update()
        except Exception as error:  # the job goes on
            log.debug("", exc_info=error)
            self.problems = [f"Not all could be read, so the figures may be of a part of the run ({error})."]

    def watch_until(self, done: threading.Event) -> None:
        while not done.wait(POLL_S):
            self.update()


@contextmanager
def observing(
    steps: int | None = None, race: bool = False, loader: str | None = None, backups: Path | None = None
) -> Iterator[Observer]:
    """An observer with its scratch folder.

    Args:
        steps: Stop the script after so many batches of its training loader.
        race: Then race other settings. Earlier files are protected.
        loader: FILE:LINE of the training loader.
        backups: Where a race keeps the files that the script replaces before it trains. Without it, it stops there.
    """
    steps = steps or (STEPS_BEFORE_RACE if race else None)
    options = Options(os.getpid(), steps, race, loader, str(backups.resolve()) if backups else None)
    with ExitStack() as stack:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="loaderbench-profile-", ignore_cleanup_errors=True)
            observer = Observer(Path(stack.enter_context(scratch)).resolve(), options)
        except OSError as error:
            place = tempfile.tempdir or "the temporary folder"
            raise UsageError(f"Cannot write into {place} ({error.strerror}): free room, or set TMPDIR.") from None
        yield observer
