"""The watchdog: forks a trial's ranks, sees that they make progress, and leaves nothing of them behind."""

import math
import mmap
import os
import pickle
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from loaderbench import processes
from loaderbench.datasets.cache import file_sizes
from loaderbench.processes import ResourceUsage, resource_usage
from loaderbench.trial.job import Outcome, Request, of_exit, of_lost_batch
from loaderbench.trial.rank import FROZEN_S, HEARTBEAT, IS_WARM, LOG, outcome_path, run_rank, trial_clock

_POLL_S = 0.01
_STALL_S = 3
_FATAL = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)  # a library ends its own with SIGTERM
_LOG_BYTES = 200_000
_SAMPLING_SHARE = 0.005  # of one core; reading page tables is slow, and the trial needs the CPU


@dataclass
class Neighbours:
    """What the trials beneath one fork server share. Whatever is not frozen belongs to the one that runs."""

    frozen: set[int] = field(default_factory=set)
    exit_codes: dict[int, int] = field(default_factory=dict)

    def running(self) -> list[psutil.Process]:
        pids = set(processes.descendants(self.frozen)) if self.frozen else None
        return [process for process in processes.tree()[1:] if pids is None or process.pid in pids]

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                self.exit_codes[found[0]] = os.waitstatus_to_exitcode(found[1])


class Watchdog:
    """Making one starts the trial. All its times are on the trial's own clock."""

    def __init__(self, request: Request, sweep: Connection, neighbours: Neighbours, may_freeze: bool) -> None:
        self._request, self._sweep, self._neighbours = request, sweep, neighbours
        # Workers put their sockets in it, and a socket's path has at most 104 bytes.
        is_short = len(os.fsencode(tempfile.gettempdir())) <= 50
        self._scratch = Path(tempfile.mkdtemp(prefix="loaderbench-", dir=None if is_short else "/tmp"))
        self._shared = memoryview(mmap.mmap(-1, 24 if may_freeze else 8)).cast("d")
        self.clock = trial_clock(self._shared)
        self._last_progress = self._last_look = self.clock()
        self._next_sample, self._peak = self.clock() + 0.25, ResourceUsage()
        self._last_heartbeat, self._last_size = 0.0, 0
        self._frozen: list[int] = []
        self._frozen_at, self._is_closed = 0.0, False
        self._ranks: dict[int, int] = {}
        server, port = os.getpid(), processes.free_port() if request.ranks.size > 1 else 0
        for rank in request.ranks.here:
            if (pid := os.fork()) == 0:
                sweep.close()
                processes.die_with_parent(server)
                run_rank(request, rank, self._scratch, self._shared, port)
            self._ranks[pid] = rank
            if may_freeze:  # the kernel ends a stopped process group that is orphaned, as by a kill of the server
                os.setpgid(pid, pid)

    @property
    def is_warm(self) -> bool:
        return bool(self._shared[IS_WARM])

    def watch(self, seconds: float = math.inf) -> Outcome | None:
        """The outcome, if the trial ends within that time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._sweep.poll(min(_POLL_S, left)):
                raise EOFError  # the sweep sends nothing during a trial, so its end of the pipe has closed
            if outcome := self._outcome() or self._stall():
                outcome.log = _tail(self._scratch / LOG)
                if outcome.status == "ok":
                    outcome.metrics["sliced"] = bool(self._frozen_at)
                outcome.had_neighbours = bool(self._frozen_at or self._neighbours.frozen)
                self.close()
                return outcome
            if seconds == math.inf and self.clock() > self._next_sample:
                self._sample_usage()
        return None

    def pids(self) -> list[int]:
        return list(processes.descendants(self._neighbours.frozen))

    def freeze(self, pids: list[int]) -> float:
        """Returns the time at which its clock stands."""
        processes.send(signal.SIGSTOP, pids)
        self._frozen_at, stopped = time.monotonic(), self.clock()
        self._frozen = processes.freeze(self.pids, signalled=pids)
        if self._peak == ResourceUsage() or self.clock() > self._next_sample:
            self._sample_usage()
        self._neighbours.frozen.update(self._frozen)
        return stopped

    def thaw(self) -> None:
        self._neighbours.frozen.difference_update(self._frozen)
        self._shared[FROZEN_S] += time.monotonic() - self._frozen_at
        processes.send(signal.SIGCONT, reversed(self._frozen))
        self._frozen = []

    def close(self) -> None:
        if self._is_closed:
            return
        if self._frozen:
            self.thaw()
        _end_running(self._neighbours)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._is_closed = True

    def _outcome(self) -> Outcome | None:
        self._neighbours.reap()
        codes = self._neighbours.exit_codes
        ended = {self._ranks.pop(pid): codes.pop(pid) for pid in list(self._ranks) if pid in codes}
        if (failure := _failure(ended, self._request, self._scratch)) or self._ranks:
            return failure
        outcome = _read(self._scratch, self._request.ranks.here[0])
        assert outcome is not None
        if "peak_memory_mb" in (metrics := outcome.metrics):
            last = ResourceUsage(metrics["peak_memory_mb"], metrics["processes"], metrics["threads"])
            metrics["peak_memory_mb"], metrics["processes"], metrics["threads"] = astuple(last.peak_with(self._peak))
        return outcome

    def _stall(self) -> Outcome | None:
        now, request = self.clock(), self._request
        if self._shared[HEARTBEAT] != self._last_heartbeat:  # any change is progress
            self._last_progress, self._last_heartbeat = now, self._shared[HEARTBEAT]
        elif now - max(self._last_progress, self._last_look) > _STALL_S:
            workers = [process.pid for process in self._neighbours.running() if process.pid not in self._ranks]
            if failure := of_lost_batch(_tail(self._scratch / LOG)) or _lost_worker(workers):
                return failure
            self._last_look = now
        elif now - self._last_progress > request.timeout_s:
            size = _size(request.watched) if request.watched else 0
            if size == self._last_size:
                return _timeout(request, self._ranks, self._scratch / LOG)
            self._last_progress, self._last_size = now, size
        return None

    def _sample_usage(self) -> None:
        running = self._neighbours.running()
        cost, trial = time.process_time(), resource_usage(running)
        # The shares of torch's pages that fall to the server and to frozen trials would be this trial's, were it alone.
        others = len(self._neighbours.frozen)
        shares_mb = resource_usage([psutil.Process()]).memory_mb + (others and others * _inherited_share_mb())
        self._peak = self._peak.peak_with(ResourceUsage(trial.memory_mb + shares_mb, trial.processes, trial.threads))
        self._next_sample = self.clock() + max(0.25, (time.process_time() - cost) / _SAMPLING_SHARE)


def _inherited_share_mb() -> float:
    """What each fork of this process is charged for the pages that they all share with it."""
    memory = processes.memory_by_kind(os.getpid())
    return max(0, memory.get("Pss_Anon", 0) - memory["Private_Dirty"])


def _failure(ended: dict[int, int], request: Request, scratch: Path) -> Outcome | None:
    """A rank that dies takes its peers down with errors of their own, so a silent death counts before an error."""
    outcomes = {rank: _read(scratch, rank) for rank in ended}
    for rank, outcome in outcomes.items():
        if outcome is None:
            who = f"Rank {rank}" if request.ranks.size > 1 else "The trial's process"
            return of_exit(who, ended[rank])
    if all(outcome and outcome.status in ("ok", "invalid") for outcome in outcomes.values()):
        return None
    written = sorted(scratch.glob("outcome-*.pickle"), key=lambda path: path.stat().st_mtime_ns)
    first: Outcome = next(o for path in written if (o := pickle.loads(path.read_bytes())).status != "ok")
    return first


def _lost_worker(workers: list[int]) -> Outcome | None:
    """Not every library notices that a worker has died: torchdata waits for its batch for ever."""
    signals = map(processes.unreaped_signal, workers)
    return next((of_exit("A worker", -number) for number in signals if number and number in _FATAL), None)


def _timeout(request: Request, running: dict[int, int], log: Path) -> Outcome:
    for pid in running:  # each writes its stacks to the log: in turn, or their lines would mingle
        before, deadline = _tail(log), time.monotonic() + _STALL_S
        processes.send(signal.SIGUSR1, [pid])
        while _tail(log) == before and time.monotonic() < deadline:  # on a busy host, it first waits for a core
            time.sleep(_POLL_S)
        time.sleep(0.1)
    message = (
        f"No progress for {request.timeout_s:g} s; the log shows where it stood. If it is only slow, raise timeout_s."
    )
    return Outcome("timeout", message)


def _read(scratch: Path, rank: int) -> Outcome | None:
    path = outcome_path(scratch, rank)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _tail(log: Path) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        return file.read(_LOG_BYTES).decode(errors="replace")
    return ""


def _end_running(neighbours: Neighbours) -> None:
    patience = time.monotonic() + 8
    while running := neighbours.running():  # again and again, since one of them may be forking
        processes.kill([one for one in running if time.monotonic() > patience or not _is_cleaning_up(one)])
        neighbours.reap()
        time.sleep(0.001)


def _is_cleaning_up(process: psutil.Process) -> bool:
    """Under torch's file_system sharing, its manager unlinks what the rest leave in /dev/shm, and then exits."""
    with suppress(psutil.Error):
        return process.name().startswith("torch_shm_manag")
    return False


def _size(folder: Path) -> int:
    with suppress(OSError):  # a file was renamed meanwhile, which is progress too
        return sum(file_sizes(folder, follow_links=False).values())
    return -1
