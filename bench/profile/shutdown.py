"""`--steps` and `--try`, seen from outside: waiting for the ranks and their saves, the race, and the end."""

import logging
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import psutil

from loaderbench.profile.command import Command
from loaderbench.profile.leftovers import remove, shared_memory_of
from loaderbench.profile.observer import Observer
from loaderbench.profile.recorder import channel
from loaderbench.profile.recorder.channel import Activity, Flag, Journal, Status
from loaderbench.profile.recorder.replay import Turn

# The race needs SciPy, which is imported only once the script has stopped, so as not to take its cores.
if TYPE_CHECKING:
    from loaderbench.profile.race import Setting

log = logging.getLogger(__name__)

_TURN_S, _LONGEST_TURN_S = 1.0, 600
_PATIENCE_S = 15  # for the other ranks, beside some steps
# How long a process may go without writing a further megabyte before it is taken not to be saving.
_QUIET_S = {Activity.IDLE: 0.25, Activity.BUSY: 2, Activity.SAVING: 15, Activity.WRITING: 15}
_QUIET_JOINED_S = 60  # with a file open in a thread that Python would wait for at exit
_PROGRESS = 2**20
_LONGEST_S, _LONGEST_JOINED_S = 60, 600  # in which a thread may begin further files: a daemon, and any other
_NEWS_S = 5


class StoppedScript:
    """A command that is to end. Its ranks run each turn of a race at once, since they share the host in training."""

    def __init__(self, command: Command, observer: Observer, had_shared_memory: set[str]) -> None:
        self._command, self._observer, self._folder = command, observer, observer.folder
        self._had_shared_memory = had_shared_memory
        self._ranks: dict[int, Status] = {}  # by pid
        self._written: dict[int, int] = {}  # bytes, by pid
        self._marked, self._progressed = -_PROGRESS, 0.0  # their sum when it had last grown by a megabyte, and when
        self._requests, self._next_news = 0, time.monotonic() + _NEWS_S

    def finish(self) -> int:
        """Returns 0, or the status of the signal that cut it short."""
        observer = self._observer
        observer.reserve.unlink()
        observer.was_stopped = True
        self._command.keep_signals()
        try:
            self._gather()
            observer.control.set(Flag.STOPPING)
            self._await_saves()
            observer.control.set(Flag.FLUSHING)
            self._await_saves()
            self._take_stock()
            if observer.options.race:
                self._race()
            with suppress(ChildProcessError):
                self._ask({}, [pid for pid, status in self._statuses().items() if status.key], patience_s=10)
        finally:
            frozen = self._command.freeze()
            segments = shared_memory_of(frozen, self._had_shared_memory)
            self._command.kill(frozen)
            made = {path for path, state in Journal(self._folder).entries().items() if state == Journal.TRANSIENT}
            remove(segments | made)
        return 128 + self._command.interruptions[0] if self._command.interruptions else 0

    def _statuses(self, processes: list[psutil.Process] | None = None) -> dict[int, Status]:
        pids = {process.pid for process in processes or self._command.processes()}
        files = (file for file in self._folder.glob("*.status") if int(file.stem) in pids)
        return {int(file.stem): Status(**channel.read(file)) for file in files}

    def _usual_step_s(self) -> float:
        recordings = self._observer.collector.recordings.values()
        return max((step.wait_s + step.step_s for each in recordings for step in each.latest()), default=0)

    def _gather(self) -> None:
        """Lets every rank come to its last step. The ranks are the processes that have the same training loader."""
        deadline = time.monotonic() + _PATIENCE_S + 3 * self._usual_step_s()
        while self._command.wait(0.03) is None and not self._command.interruptions:
            self._observer.collector.update()
            statuses = self._statuses()
            if any(status.held for status in statuses.values()) or self._observer.control.fault():
                return
            stopped = {pid for pid, status in statuses.items() if status.at_last_step}
            facts = [recording.facts for recording in self._observer.collector.recordings.values()]
            places = {each.created_at for each in facts if each.pid in stopped}
            ranks = {each.pid for each in facts if each.created_at in places and psutil.pid_exists(each.pid)}
            expected = max([1, len(ranks), *(statuses[pid].ranks_on_host for pid in stopped)])
            if len(stopped) >= expected or not self._observer.control.is_set(Flag.STOP_WANTED):
                return
            if time.monotonic() > deadline:
                self._observer.problems.append(f"Only {len(stopped)} of {expected} ranks came to the last step.")
                return

    def _await_saves(self) -> None:
        """Until all processes are idle, or have not written for as long as their activity warrants."""
        began = active = time.monotonic()
        step_s = self._usual_step_s()
        while self._command.wait(0.05) is None and len(self._command.interruptions) < 2:
            processes = self._command.processes()
            statuses, activities, now = self._statuses(processes), [Activity.IDLE], time.monotonic()
            for process in processes:
                with suppress(psutil.Error, AttributeError):  # only Linux counts the bytes
                    activities.append(self._activity(process, statuses.get(process.pid)))
                    self._written[process.pid] = process.io_counters().write_chars
            if (total := sum(self._written.values())) >= self._marked + _PROGRESS:
                self._marked, self._progressed = total, now
            activity, is_joined = max(activities), any(status.exit_would_wait for status in statuses.values())
            quiet_s = _QUIET_JOINED_S if is_joined and activity == Activity.WRITING else _QUIET_S[activity]
            quiet_s += 3 * step_s * (activity == Activity.BUSY)
            # After the flush, the time that an open file has stood still goes on counting.
            since = self._progressed if activity == Activity.WRITING else max(began, self._progressed)
            active = now if activity > Activity.IDLE else active  # a save may be on its way to another process
            if now > (active if activity == Activity.IDLE else since) + quiet_s:
                return
            # A thread that saves over and over would never be done. A single file always is.
            is_late = now > began + (_LONGEST_JOINED_S if is_joined or activity == Activity.WRITING else _LONGEST_S)
            if is_late and not self._observer.control.is_set(Flag.FLUSHING):
                return
            if activity >= Activity.SAVING:
                self._tell("waiting for the script to finish a save. A second Ctrl-C would cut it short.")

    def _activity(self, process: psutil.Process, status: Status | None) -> Activity:
        """Once no thread may begin a file, only flushing and the files that are open still count."""
        if self._observer.control.is_set(Flag.FLUSHING):
            if status and not status.flushed:
                return Activity.SAVING
            return Activity.WRITING if status and status.unfinished else Activity.IDLE
        if status:
            return Activity(status.activity)
        # Another program. One that started with the training may be copying or packing a checkpoint.
        recordings = self._observer.collector.recordings.values()
        began_at = min((recording.began_at for recording in recordings), default=self._command.began_at)
        if process.create_time() < began_at - 1 or process.pid == self._command.pid:  # it is known to a second
            return Activity.IDLE
        is_writing = any(file.mode in ("w", "r+") and file.fd > 2 for file in process.open_files())
        return Activity.SAVING if is_writing else Activity.BUSY

    def _take_stock(self) -> None:
        observer, statuses = self._observer, self._statuses()
        observer.collector.update()
        observer.held = next((status.held for status in statuses.values() if status.held), None)
        for path in sorted({path for status in statuses.values() for path in status.unfinished}):
            observer.problems.append(f"{path} was still being written when the script was ended.")
        recordings = observer.collector.recordings
        found = {pid: status for pid, status in statuses.items() if status.key in recordings}
        trains = {pid: status for pid, status in found.items() if recordings[status.key or ""].facts.builds_graph}
        self._ranks = trains or found
        observer.stopped_at = {status.key or "" for status in self._ranks.values()}

    def _race(self) -> None:
        from loaderbench.profile import cores
        from loaderbench.profile.race import Limits, MeasuredStep, Race, RaceError, Setting

        observer, ranks = self._observer, list(self._ranks.values())
        recordings = [observer.collector.recordings[rank.key or ""] for rank in ranks]
        try:
            if self._command.interruptions or observer.control.fault():
                raise RaceError("it was interrupted" if self._command.interruptions else "the recorder gave up")
            if not ranks:
                raise RaceError("no loader was seen")
            if obstacle := next(filter(None, (rank.obstacle for rank in ranks)), None):
                raise RaceError(obstacle)
            if len({each.facts.created_at for each in recordings}) > 1:
                raise RaceError("the ranks wait most for different loaders: name one with --loader FILE:LINE")
            facts, resources = recordings[0].facts, observer.monitor.resources
            for recording in recordings:
                recording.finish()
            on_device = [[step.step_s for step in each.recent] for each in recordings if facts.on_gpu]
            host = [[step.host for step in each.recent] for each in recordings]
            step = MeasuredStep.of(host, on_device, facts.blocking_copy)
            self._model = asdict(step.model)
            step_ms = 1000 * step.model.seconds
            log.info("loaderbench: racing other settings for %s, under steps of %.3g ms…", facts.created_at, step_ms)
            share = max(1, resources.cores // len(ranks))
            useful = cores.useful_workers(share, *recordings[0].load_shares())
            limits = Limits(
                share, useful if cores.is_host_busy(resources) else None, facts.on_gpu, not facts.keeps_epoch
            )
            observer.control.set(Flag.RACING)
            observer.outcome = Race(self._turn, Setting(**facts.settings or {}), step, limits, self._tell).run()
        except RaceError as error:
            observer.problems.insert(0, f"Nothing was raced: {error}.")

    def _turn(self, setting: "Setting") -> Turn:
        """The slowest rank's."""
        first = {} if self._requests else {"step": self._model, "folder": str(self._folder)}
        request = {"pids": list(self._ranks), "settings": asdict(setting), "seconds": _TURN_S, **first}
        turns = [Turn(**reply) for reply in self._ask(request, list(self._ranks), _LONGEST_TURN_S)]
        turn = max(turns, key=lambda turn: (bool(turn.error), turn.batch_s))
        log.debug("%s: %s", setting, turn)
        return turn

    def _ask(self, request: dict[str, Any], pids: list[int], patience_s: float) -> list[Any]:
        """Raises ChildProcessError, with the cause, if not all of these processes reply."""
        number, deadline = self._requests, time.monotonic() + patience_s
        self._requests += 1
        channel.write(self._folder / f"{number}.request", request)
        while None in (replies := [channel.read(self._folder / f"{number}.{pid}.reply") for pid in pids]):
            if self._command.wait(0.03) is not None or not all(map(psutil.pid_exists, pids)):
                raise ChildProcessError("the script ended")
            if len(self._command.interruptions) > (not request):
                raise ChildProcessError("it was interrupted")
            if time.monotonic() > deadline:
                raise ChildProcessError(f"a turn took over {patience_s:.0f} s")
        return replies

    def _tell(self, news: str) -> None:
        if time.monotonic() > self._next_news:
            self._next_news = time.monotonic() + _NEWS_S
            log.info("loaderbench: %s", news)
