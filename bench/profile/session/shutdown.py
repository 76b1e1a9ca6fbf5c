"""`--steps` and `--try`, from outside: wait for the ranks and their saves, run the race, kill the job and clean up.

`recorder/early_stop.py` is the script's side of this.
"""

import filecmp
import logging
import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from loaderbench import processes
from loaderbench.profile.fields import useful_workers
from loaderbench.profile.fixes.offer import Offer
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import (
    Activity,
    Flag,
    Journal,
    StepModel,
    StopStatus,
    TimedRun,
)
from loaderbench.profile.recorder.file_ops import memory_maps
from loaderbench.profile.session.collector import Session
from loaderbench.profile.session.command import Command

if TYPE_CHECKING:
    from loaderbench.profile.session.race import LoaderSettings

log = logging.getLogger(__name__)

_RUN_S, _LONGEST_RUN_S = 1.0, 600  # of one timed run in the race
_PATIENCE_S = 15  # for the other ranks to reach the last step, on top of three steps
# A save counts as over once the job has not written a further megabyte for this long.
_QUIET_S = {Activity.IDLE: 0.25, Activity.BUSY: 2, Activity.SAVING: 15, Activity.WRITING: 15}
_QUIET_JOINED_S = 60  # if a file is open in a thread that Python would join at exit
_PROGRESS_BYTES = 2**20
_LONGEST_S, _LONGEST_JOINED_S = 60, 600  # how long a daemon thread, and any other, may go on beginning new files
_MESSAGE_EVERY_S = 5
_SHARED = Path("/dev/shm")


class Shutdown:
    """Ends a command that has asked to be stopped.

    Args:
        command: The job.
        session: Gets the result of the race, and whatever went wrong.
        earlier_segments: The shared memory from before the command, which is never removed.
    """

    def __init__(self, command: Command, session: Session, earlier_segments: set[str]) -> None:
        self._command, self._session, self._folder = command, session, session.folder
        self._earlier_segments = earlier_segments
        self._ranks: dict[int, str] = {}  # the key of each one's training loader, by pid
        self._written: dict[int, int] = {}  # bytes, by pid
        self._progress, self._progressed = -_PROGRESS_BYTES, 0.0  # their sum when it last grew by a megabyte, and when
        self._offer = Offer()
        self._requests, self._next_message = 0, time.monotonic() + _MESSAGE_EVERY_S

    def run(self) -> int:
        """Returns 0, or the exit status for the signal that interrupted it."""
        session = self._session
        session.reserve.unlink()
        session.was_stopped = True
        self._command.stop_forwarding()
        try:
            self._await_ranks()
            session.control.set(Flag.STOPPING)
            self._await_saves()
            session.control.set(Flag.FLUSHING)
            self._await_saves()
            self._record_stop()
            if session.options.race:
                self._race()
            with suppress(ChildProcessError):  # the empty request has each rank end its workers
                self._ask({}, [pid for pid, status in self._statuses().items() if status.key], patience_s=10)
        finally:
            self._kill()
        return 128 + self._command.interruptions[0] if self._command.interruptions else 0

    def _await_ranks(self) -> None:
        """Lets every rank reach its last step. The ranks are the processes that have the same training loader."""
        session, deadline = self._session, time.monotonic() + _PATIENCE_S + 3 * self._step_s()
        while self._command.wait(0.03) is None and not self._command.interruptions:
            session.read_recordings()
            statuses = self._statuses()
            if any(status.blocked_op for status in statuses.values()) or session.control.error():
                return
            stopped = {pid for pid, status in statuses.items() if status.at_last_step}
            facts = [recording.facts for recording in session.recordings.values()]
            places = {each.created_at for each in facts if each.pid in stopped}
            ranks = {each.pid for each in facts if each.created_at in places and psutil.pid_exists(each.pid)}
            expected = max([1, len(ranks), *(statuses[pid].ranks_on_host for pid in stopped)])
            if len(stopped) >= expected or not session.control.is_set(Flag.STOP_WANTED):
                return
            if time.monotonic() > deadline:
                session.ranks_arrived = len(stopped), expected
                return

    def _await_saves(self) -> None:
        """Waits until the job is idle, or has written nothing for long enough. A second Ctrl-C ends the wait."""
        began = last_active = time.monotonic()
        step_s = self._step_s()
        while self._command.wait(0.05) is None and len(self._command.interruptions) < 2:
            activity, is_joined = self._poll_activity()
            now = time.monotonic()
            if activity == Activity.IDLE:  # for a moment only, perhaps: a save may be on its way to another process
                quiet_since = last_active
            else:  # an open file's standstill counts from its last write, even if that was before this wait
                last_active = now
                quiet_since = self._progressed if activity == Activity.WRITING else max(began, self._progressed)
            if now > quiet_since + _quiet_s(activity, is_joined, step_s):
                return
            # A thread that saves over and over is never done. After FLUSHING it can only finish its present file.
            if now > began + _longest_s(activity, is_joined) and not self._session.control.is_set(Flag.FLUSHING):
                return
            if activity >= Activity.SAVING:
                self._tell("waiting for the script to finish a save. A second Ctrl-C would cut it short.")

    def _poll_activity(self) -> tuple[Activity, bool]:
        """The activity of the job's busiest process, and whether a thread that saves would be joined at exit."""
        tree = self._command.tree()
        statuses, activities = self._statuses(tree), [Activity.IDLE]
        for process in tree:
            with suppress(psutil.Error, AttributeError):  # only Linux counts the bytes
                activities.append(self._activity(process, statuses.get(process.pid)))
                self._written[process.pid] = process.io_counters().write_chars
        if (total := sum(self._written.values())) >= self._progress + _PROGRESS_BYTES:
            self._progress, self._progressed = total, time.monotonic()
        return max(activities), any(status.exit_would_wait for status in statuses.values())

    def _activity(self, process: psutil.Process, status: StopStatus | None) -> Activity:
        if self._session.control.is_set(Flag.FLUSHING):  # only the flush, and files that are already open, still count
            if status and not status.flushed:
                return Activity.SAVING
            return Activity.WRITING if status and status.unfinished else Activity.IDLE
        if status:
            return Activity(status.activity)
        # A program without a recorder. If it started during training, it may be copying or packing a checkpoint.
        recordings = self._session.recordings.values()
        began_at = min((recording.began_at for recording in recordings), default=self._command.began_at)
        if process.create_time() < began_at - 1 or process.pid == self._command.pid:  # `create_time` may be 1 s off
            return Activity.IDLE
        # Its output may be a save too, as in `gzip -c model > model.gz`, unless it is the job's own log.
        logs = _logs_of({recording.facts.pid for recording in recordings})
        is_writing = any(file.mode in ("w", "r+") and file.path not in logs for file in process.open_files())
        return Activity.SAVING if is_writing else Activity.BUSY

    def _record_stop(self) -> None:
        """Notes in the session where the script stopped, and finds the ranks."""
        session, statuses = self._session, self._statuses()
        session.read_recordings()
        session.blocked_op = next((status.blocked_op for status in statuses.values() if status.blocked_op), None)
        session.unfinished_files = sorted({path for status in statuses.values() for path in status.unfinished})
        keys = {pid: status.key for pid, status in statuses.items() if status.key and status.key in session.recordings}
        self._ranks = {pid: key for pid, key in keys.items() if session.recordings[key].facts.trains} or keys
        session.stopped_at = set(self._ranks.values())

    def _race(self) -> None:
        from loaderbench.profile.session import race  # it needs SciPy

        session, used = self._session, self._session.monitor.resources
        recordings = [session.recordings[key] for key in self._ranks.values()]
        try:
            if self._command.interruptions or session.control.error():
                raise race.RaceError("it was interrupted" if self._command.interruptions else "the recorder gave up")
            race.check_raceable([recording.facts for recording in recordings])
            facts = recordings[0].facts
            for recording in recordings:
                recording.finish()
            on_host = [[step.host for step in each.recent] for each in recordings]
            on_device = [[step.step_s for step in each.recent] for each in recordings if facts.on_gpu]
            step = race.MeasuredStep.of(on_host, on_device, facts.blocking_copy)
            step_ms = 1000 * step.model.seconds
            log.info(
                "loaderbench: racing settings and fixes for %s, under steps of %.3g ms…", facts.created_at, step_ms
            )
            cores = max(1, used.cores // len(recordings))
            useful = useful_workers(cores, *recordings[0].load_shares())
            baseline = race.LoaderSettings(**facts.settings or {})
            limits = race.RaceLimits(
                cores,
                most_workers=useful if used.is_host_busy else None,
                can_pin=facts.on_gpu,
                can_persist=not facts.has_set_epoch,
                has_idle_cores=baseline.num_workers != useful,
            )
            session.control.set(Flag.RACING)
            timed_run = partial(self._timed_run, step.model)
            session.race = race.SettingsRace(timed_run, baseline, step, limits, self._tell, self._audit).run()
        except race.RaceError as error:
            session.race_error = str(error)

    def _audit(self) -> Offer:
        request = {"pids": list(self._ranks), "memory_mb": self._session.options.memory_mb}
        self._offer = Offer.of_ranks([Offer(**it) for it in self._ask(request, list(self._ranks), _LONGEST_RUN_S)])
        log.debug("%s", self._offer)
        return self._offer

    def _timed_run(self, step: StepModel, settings: "LoaderSettings") -> TimedRun:
        """All ranks run at once, since they share the host in training too. Returns the slowest rank's result."""
        request: dict[str, Any] = {"pids": list(self._ranks), "settings": settings.arguments, "seconds": _RUN_S}
        if not self._requests:
            request |= {"step": asdict(step), "folder": str(self._folder)}
        if settings.fixed:
            request |= {"fixes": asdict(settings.fixes), "kept_share": self._offer.share_that_fits(settings.fixes.keep)}
        runs = [TimedRun(**reply) for reply in self._ask(request, list(self._ranks), _LONGEST_RUN_S)]
        slowest = max(runs, key=lambda run: (bool(run.error), run.batch_s))
        log.debug("%s: %s", settings, slowest)
        return slowest

    def _ask(self, request: dict[str, Any], pids: list[int], patience_s: float) -> list[Any]:
        """The replies of these processes. Raises ChildProcessError, with the cause, unless all reply."""
        number, deadline = self._requests, time.monotonic() + patience_s
        self._requests += 1
        channel.write(self._folder / f"{number}.request", request)
        while None in (replies := [channel.read(self._folder / f"{number}.{pid}.reply") for pid in pids]):
            if self._command.wait(0.03) is not None or not all(map(psutil.pid_exists, pids)):
                raise ChildProcessError("the script ended")
            if len(self._command.interruptions) >= (1 if request else 2):  # the clean-up takes a second Ctrl-C
                raise ChildProcessError("it was interrupted")
            if time.monotonic() > deadline:
                raise ChildProcessError(f"a run took over {patience_s:.0f} s")
        return replies

    def _kill(self) -> None:
        """Kills the job, and removes what its exit would have: shared memory, locks and temporary folders."""
        frozen = self._command.freeze()
        segments = _shared_memory_of({process.pid for process in frozen}, self._earlier_segments)
        self._command.kill(frozen)
        transient = {path for path, state in Journal(self._folder).entries().items() if state == Journal.TRANSIENT}
        for path in map(Path, segments | transient):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _statuses(self, tree: list[psutil.Process] | None = None) -> dict[int, StopStatus]:
        """Of the job's living processes, by pid."""
        pids = {process.pid for process in tree or self._command.tree()}
        files = (file for file in self._folder.glob("*.status") if int(file.stem) in pids)
        return {int(file.stem): StopStatus(**channel.read(file)) for file in files}

    def _step_s(self) -> float:
        """The longest of the latest steps, with its wait."""
        recordings = self._session.recordings.values()
        return max((step.wait_s + step.step_s for each in recordings for step in each.latest()), default=0)

    def _tell(self, message: str) -> None:
        if time.monotonic() > self._next_message:
            self._next_message = time.monotonic() + _MESSAGE_EVERY_S
            log.info("loaderbench: %s", message)


def _logs_of(pids: set[int]) -> set[str]:
    """The files to which these processes print."""
    logs: set[str] = set()
    for process in processes.find(pids):
        with suppress(psutil.Error):  # it has ended
            logs.update(file.path for file in process.open_files() if file.fd <= 2)
    return logs


def _quiet_s(activity: Activity, is_joined: bool, step_s: float) -> float:
    if activity == Activity.WRITING and is_joined:
        return _QUIET_JOINED_S
    return _QUIET_S[activity] + (3 * step_s if activity == Activity.BUSY else 0)  # a busy thread may be in its step


def _longest_s(activity: Activity, is_joined: bool) -> float:
    return _LONGEST_JOINED_S if is_joined or activity == Activity.WRITING else _LONGEST_S


def shared_memory() -> set[str]:
    """All segments on this host."""
    return set(map(str, _SHARED.glob("*")))


def _shared_memory_of(pids: set[int], earlier: set[str]) -> set[str]:
    """The segments that are not `earlier` ones, and that these processes use and no others."""
    new = {}
    for path in shared_memory() - earlier:
        with suppress(OSError):
            new[Path(path).stat().st_ino] = path
    if ours := _mapped_segments(pids) & new.keys() if new else set():
        ours -= _mapped_segments(set(psutil.pids()) - pids)
    # Under torch's `file_system` sharing strategy, no process maps a batch while it is in a queue.
    in_flight = tuple(str(_SHARED / f"torch_{pid}_") for pid in pids)
    return {path for inode, path in new.items() if inode in ours or path.startswith(in_flight)}


def _mapped_segments(pids: Iterable[int]) -> set[int]:
    """As inodes, since a semaphore is mapped under a temporary name and then renamed."""
    return {mapped.inode for pid in pids for mapped in memory_maps(pid, str(_SHARED))}


def prune_backups(backups: Path) -> None:
    """Removes the copies of files that the script wrote again unchanged, and the folder itself if nothing is left."""
    for path in sorted(backups.rglob("*"), reverse=True):
        with suppress(OSError):  # the original has gone, or the folder is not empty
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            elif filecmp.cmp(path, os.sep / path.relative_to(backups), shallow=False):
                path.unlink()
    with suppress(OSError):
        backups.rmdir()
        backups.parent.rmdir()
