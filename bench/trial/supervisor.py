"""The watchdog: forks a trial's ranks, sees that they make progress, and leaves nothing of them behind."""

import mmap
import os
import pickle
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from loaderbench.trial import causes, child
from loaderbench.trial.job import Outcome, Request
from loaderbench.trial.linux import unreaped_signal
from loaderbench.trial.tree import Census, census, own_tree

_POLL_S = 0.02
_STALL_S = 3
_FATAL = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)  # a library ends its own with SIGTERM
_LOG_BYTES = 200_000
_CENSUS_SHARE = 0.005  # of one core; reading page tables is slow, and the trial needs the CPU


def supervise(request: Request, sweep: Connection) -> Outcome:
    # Workers put their sockets in it, and a socket's path has at most 104 bytes.
    is_short = len(os.fsencode(tempfile.gettempdir())) <= 50
    scratch = Path(tempfile.mkdtemp(prefix="loaderbench-", dir=None if is_short else "/tmp"))
    pulse = memoryview(mmap.mmap(-1, 8)).cast("d")  # shared with the forks; any change is progress
    port = _free_port()
    try:
        ranks = {}
        for rank in request.ranks.here:
            if (pid := os.fork()) == 0:
                sweep.close()
                child.main(request, rank, scratch, pulse, port)
            ranks[pid] = rank
        outcome = _watch(request, ranks, scratch, pulse, sweep)
        outcome.log = _tail(scratch / child.LOG)
        return outcome
    finally:
        _end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)


def _watch(
    request: Request, ranks: dict[int, int], scratch: Path, pulse: "memoryview[float]", sweep: Connection
) -> Outcome:
    running, peak = dict(ranks), Census()
    last_progress, last_pulse, last_size = time.monotonic(), 0.0, 0
    last_look = last_progress
    next_census = last_progress + 0.25
    while running:
        if sweep.poll(_POLL_S):
            raise EOFError  # the sweep says nothing during a trial, so it is gone
        ended = {running.pop(pid): code for pid, code in _reaped() if pid in running}
        if failure := _failure(ended, request, scratch):
            return failure
        now = time.monotonic()
        if pulse[0] != last_pulse:
            last_progress, last_pulse = now, pulse[0]
        elif now - max(last_progress, last_look) > _STALL_S:
            if cause := causes.of_lost_batch(_tail(scratch / child.LOG)) or _lost_worker(running):
                return Outcome("failed", cause)
            last_look = now
        elif now - last_progress > request.timeout_s:
            if request.watched is None or last_size == (last_size := _size(request.watched)):
                return _timeout(request, running)
            last_progress = now
        if now > next_census:
            cost = time.process_time()
            tree = own_tree()
            trial = census(tree[1:])
            # The server's share of torch's pages is the trial's too.
            peak = peak.peak_with(Census(trial.memory_mb + census(tree[:1]).memory_mb, trial.processes, trial.threads))
            next_census = now + max(0.25, (time.process_time() - cost) / _CENSUS_SHARE)
    outcome = _read(scratch, request.ranks.here[0])
    assert outcome is not None
    for name, value in zip(("peak_memory_mb", "processes", "threads"), vars(peak).values(), strict=True):
        if name in outcome.cells:
            outcome.cells[name] = max(outcome.cells[name], value)
    return outcome


def _failure(ended: dict[int, int], request: Request, scratch: Path) -> Outcome | None:
    """A rank that dies takes its peers down with errors of their own, so a silent death counts before an error."""
    outcomes = {rank: _read(scratch, rank) for rank in ended}
    for rank, outcome in outcomes.items():
        if outcome is None:
            who = f"Rank {rank}" if request.ranks.size > 1 else "The trial's process"
            return Outcome("failed", causes.of_exit(who, ended[rank]))
    if all(outcome and outcome.status in ("ok", "invalid") for outcome in outcomes.values()):
        return None
    written = sorted(scratch.glob("outcome-*.pickle"), key=lambda path: path.stat().st_mtime_ns)
    first: Outcome = next(o for path in written if (o := pickle.loads(path.read_bytes())).status != "ok")
    return first


def _lost_worker(ranks: dict[int, int]) -> str | None:
    """Not every library notices that a worker has died: torchdata waits for its batch for ever."""
    signals = (unreaped_signal(process.pid) for process in own_tree() if process.pid not in ranks)
    return next((causes.of_exit("A worker", -number) for number in signals if number and number in _FATAL), None)


def _timeout(request: Request, running: dict[int, int]) -> Outcome:
    for pid in running:
        os.kill(pid, signal.SIGUSR1)  # it writes its stacks to the log
    time.sleep(0.1)
    message = (
        f"No progress for {request.timeout_s:g} s; the log shows where it stood. If it is only slow, raise timeout_s."
    )
    return Outcome("timeout", message)


def _read(scratch: Path, rank: int) -> Outcome | None:
    path = child.outcome_path(scratch, rank)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _tail(log: Path) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        return file.read(_LOG_BYTES).decode(errors="replace")
    return ""


def _reaped() -> Iterator[tuple[int, int]]:
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            yield found[0], os.waitstatus_to_exitcode(found[1])


def _end_descendants() -> None:
    patience = time.monotonic() + 8
    while descendants := own_tree()[1:]:  # again and again, since one of them may be forking
        for process in descendants:
            with suppress(psutil.Error):
                # Under torch's file_system sharing, this one unlinks what the rest leave in /dev/shm, and then exits.
                if not process.name().startswith("torch_shm_manag") or time.monotonic() > patience:
                    process.kill()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.002)


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
