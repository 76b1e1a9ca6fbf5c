"""A trial's ranks: forked, watched for progress, and ended with nothing left behind."""

import faulthandler
import gc
import math
import mmap
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from loaderbench import user_code
from loaderbench.errors import Unavailable
from loaderbench.loaders.setup import cuda
from loaderbench.ranks.communicator import Communicator
from loaderbench.ranks.process_group import GroupCommunicator, HostCommunicator
from loaderbench.trial import environment, freezer, opening
from loaderbench.trial import job as causes
from loaderbench.trial.job import Outcome, Ranks, Request, TrialJob
from loaderbench.trial.tree import ResourceUsage, die_with_parent, own_tree, resource_usage, unreaped_signal

LOG = "output.log"
_CLOSING_S = 10


@dataclass(frozen=True)
class RankContext:
    """What a task is given in the process that runs it."""

    comm: Communicator
    device: torch.device
    local_ranks: int  # on this host
    forks: int  # of this fork server
    scratch: Path  # common to this host's ranks
    heartbeat: Any
    cleanup: ExitStack  # unwound once the outcome is safe, so that a library that hangs on closing loses nothing

    def report_progress(self) -> None:
        self.heartbeat[0] = time.monotonic()


def outcome_path(scratch: Path, rank: int) -> Path:
    return scratch / f"outcome-{rank}.pickle"


def main(request: Request, rank: int, scratch: Path, heartbeat: Any, port: int) -> NoReturn:
    me, code, cleanup = os.getpid(), 1, ExitStack()
    try:
        _leave_server(request, scratch)
        try:
            job = pickle.loads(request.job)
            if isinstance(job, TrialJob) and job.config.allocator:
                environment.retain()
            local_rank, local_ranks = _export_rank(request.ranks, rank, port)
            device = _device(local_rank) if isinstance(job, TrialJob) and job.config.gpus else _cpu_only()
            comm = _join(request.ranks, rank, scratch, device)
            # Under torchrun each rank has a watchdog, and so a folder, of its own. A host's ranks use their first's.
            common = comm.all_gather(scratch)[rank - local_rank] if request.ranks.rendezvous else scratch
            context = RankContext(comm, device, local_ranks, len(request.ranks.here), common, heartbeat, cleanup)
            outcome: Outcome = user_code.load(request.task)(job, context)
            gc.disable()  # a DataLoader that is collected together with its queues waits 5 s for each worker
            outcome.code = opening.code_of(job.config) if isinstance(job, TrialJob) else {}
        except BaseException as error:
            traceback.print_exc()
            outcome = causes.of_error(error, f"Rank {rank}: " if request.ranks.size > 1 else "")
        if os.getpid() == me:  # and not a library's fork that has lost its way
            partial = scratch / f"partial-{rank}"
            partial.write_bytes(pickle.dumps(outcome))
            partial.rename(outcome_path(scratch, rank))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_CLOSING_S if outcome.status == "ok" else 1)
            code = 0
            cleanup.close()
            _end_workers()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # no exit handlers: they are the server's, or a library's last call home


def _end_workers() -> None:
    """The watchdog would, but only once this process is gone, and each takes as long to give back its memory."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise
    for worker in multiprocessing.active_children():
        worker.kill()


def _leave_server(request: Request, scratch: Path) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    log = os.open(scratch / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    os.close(log)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ.update(request.environment, TMPDIR=str(scratch))
    tempfile.tempdir = None
    _fork_by_default()


def _fork_by_default() -> None:
    """Python 3.14 would start workers from a forkserver, and each would import torch again.

    It is the default that changes: after `set_start_method("fork")`, a user's own call of it would raise.
    """
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined]


def _export_rank(ranks: Ranks, rank: int, port: int) -> tuple[int, int]:
    """The variables from which libraries learn their rank. Under torchrun they are set already."""
    if ranks.rendezvous is None:
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        for name in names:
            os.environ.pop(name, None)
        if ranks.size > 1:
            values = (rank, rank, ranks.size, ranks.size, "127.0.0.1", port)
            os.environ.update(zip(names, map(str, values), strict=True))
            os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _cpu_only() -> torch.device:
    """Optimisers, FFCV and others start CUDA wherever they see a GPU."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return torch.device("cpu")


def _device(local_rank: int) -> torch.device:
    if obstacle := cuda.torch_obstacle():
        raise Unavailable(f"{obstacle} To measure without a GPU, set gpus=0.")
    if local_rank >= (count := torch.cuda.device_count()):
        raise Unavailable(f"torch sees {count} GPUs on this host, too few for its ranks: use fewer, or set gpus=0.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _join(ranks: Ranks, rank: int, scratch: Path, device: torch.device) -> Communicator:
    if ranks.size == 1:
        return Communicator()
    if ranks.rendezvous is None:
        return HostCommunicator(scratch, rank, ranks.size, device)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    return GroupCommunicator(dist.PrefixStore(ranks.rendezvous, store), rank, ranks.size, device)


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
        pids = set(freezer.descendants(self.frozen)) if self.frozen else None
        return [process for process in own_tree()[1:] if pids is None or process.pid in pids]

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
        self.clock = freezer.own_clock(self._shared)
        self._last_progress = self._last_look = self.clock()
        self._next_sample, self._peak = self.clock() + 0.25, ResourceUsage()
        self._last_heartbeat, self._last_size = 0.0, 0
        self._frozen: list[int] = []
        self._frozen_at, self._is_closed = 0.0, False
        self._ranks: dict[int, int] = {}
        port = _free_port()
        for rank in request.ranks.here:
            if (pid := os.fork()) == 0:
                sweep.close()
                main(request, rank, self._scratch, self._shared, port)
            self._ranks[pid] = rank
            if may_freeze:  # should the server be killed, the kernel wakes and hangs up on a stopped group of its own
                os.setpgid(pid, pid)

    @property
    def is_warm(self) -> bool:
        return bool(self._shared[freezer.IS_WARM])

    def watch(self, seconds: float = math.inf) -> Outcome | None:
        """The outcome, if the trial ends within that time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if self._sweep.poll(min(_POLL_S, left)):
                raise EOFError  # the sweep says nothing during a trial, so it is gone
            if outcome := self._ending() or self._standstill():
                outcome.log = _tail(self._scratch / LOG)
                if outcome.status == "ok":
                    outcome.metrics["sliced"] = bool(self._frozen_at)
                outcome.had_neighbours = bool(self._frozen_at or self._neighbours.frozen)
                self.close()
                return outcome
            if seconds == math.inf and self.clock() > self._next_sample:
                self._sample_usage(self._neighbours.running())
        return None

    def pids(self) -> list[int]:
        return list(freezer.descendants(self._neighbours.frozen))

    def freeze(self, pids: list[int]) -> float:
        """Returns the time at which its clock stands."""
        for pid in pids:
            freezer.send(pid, signal.SIGSTOP)
        self._frozen_at, stopped = time.monotonic(), self.clock()
        self._frozen = freezer.stop_latecomers(pids, self._neighbours.frozen)
        if self._peak == ResourceUsage() or self.clock() > self._next_sample:
            self._sample_usage(self._neighbours.running())
        self._neighbours.frozen.update(self._frozen)
        return stopped

    def thaw(self) -> None:
        self._neighbours.frozen.difference_update(self._frozen)
        self._shared[freezer.FROZEN_S] += time.monotonic() - self._frozen_at
        for pid in reversed(self._frozen):
            freezer.send(pid, signal.SIGCONT)
        self._frozen = []

    def close(self) -> None:
        if self._is_closed:
            return
        if self._frozen:
            self.thaw()
        _end_running(self._neighbours)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._is_closed = True

    def _ending(self) -> Outcome | None:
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

    def _standstill(self) -> Outcome | None:
        now, request = self.clock(), self._request
        if self._shared[freezer.HEARTBEAT] != self._last_heartbeat:  # any change is progress
            self._last_progress, self._last_heartbeat = now, self._shared[freezer.HEARTBEAT]
        elif now - max(self._last_progress, self._last_look) > _STALL_S:
            workers = [process.pid for process in self._neighbours.running() if process.pid not in self._ranks]
            if failure := causes.of_lost_batch(_tail(self._scratch / LOG)) or _lost_worker(workers):
                return failure
            self._last_look = now
        elif now - self._last_progress > request.timeout_s:
            size = _size(request.watched) if request.watched else 0
            if size == self._last_size:
                return _timeout(request, self._ranks)
            self._last_progress, self._last_size = now, size
        return None

    def _sample_usage(self, processes: list[psutil.Process]) -> None:
        cost, trial = time.process_time(), resource_usage(processes)
        # The shares of torch's pages that fall to the server and to frozen trials would be this trial's, were it alone.
        others = len(self._neighbours.frozen)
        shares_mb = resource_usage([psutil.Process()]).memory_mb + (others and others * freezer.inherited_share_mb())
        self._peak = self._peak.peak_with(ResourceUsage(trial.memory_mb + shares_mb, trial.processes, trial.threads))
        self._next_sample = self.clock() + max(0.25, (time.process_time() - cost) / _SAMPLING_SHARE)


def _failure(ended: dict[int, int], request: Request, scratch: Path) -> Outcome | None:
    """A rank that dies takes its peers down with errors of their own, so a silent death counts before an error."""
    outcomes = {rank: _read(scratch, rank) for rank in ended}
    for rank, outcome in outcomes.items():
        if outcome is None:
            who = f"Rank {rank}" if request.ranks.size > 1 else "The trial's process"
            return causes.of_exit(who, ended[rank])
    if all(outcome and outcome.status in ("ok", "invalid") for outcome in outcomes.values()):
        return None
    written = sorted(scratch.glob("outcome-*.pickle"), key=lambda path: path.stat().st_mtime_ns)
    first: Outcome = next(o for path in written if (o := pickle.loads(path.read_bytes())).status != "ok")
    return first


def _lost_worker(workers: list[int]) -> Outcome | None:
    """Not every library notices that a worker has died: torchdata waits for its batch for ever."""
    signals = map(unreaped_signal, workers)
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
    path = outcome_path(scratch, rank)
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _tail(log: Path) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        return file.read(_LOG_BYTES).decode(errors="replace")
    return ""


def _end_running(neighbours: Neighbours) -> None:
    patience = time.monotonic() + 8
    while descendants := neighbours.running():  # again and again, since one of them may be forking
        for process in descendants:
            with suppress(psutil.Error):
                # Under torch's file_system sharing, this one unlinks what the rest leave in /dev/shm, and then exits.
                if not process.name().startswith("torch_shm_manag") or time.monotonic() > patience:
                    process.kill()
        time.sleep(0.002)
        neighbours.reap()


def _size(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
