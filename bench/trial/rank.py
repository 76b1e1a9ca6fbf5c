"""The life of a forked rank: set up, run the task, leave an outcome, and exit."""

import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from loaderbench import processes, user_code
from loaderbench.errors import Unavailable
from loaderbench.loaders.setup import cuda
from loaderbench.ranks.communicator import Communicator
from loaderbench.ranks.process_group import GroupCommunicator, HostCommunicator
from loaderbench.trial import environment, opening
from loaderbench.trial.job import Outcome, Ranks, Request, TrialJob, of_error

LOG = "output.log"
HEARTBEAT, FROZEN_S, IS_WARM = 0, 1, 2  # the places in the memory that a rank shares with its watchdog
_CLOSING_S = 10


@dataclass(frozen=True)
class RankContext:
    """What a task is given in the process that runs it."""

    comm: Communicator
    device: torch.device
    local_ranks: int  # on this host
    forks: int  # of this fork server
    scratch: Path  # common to this host's ranks
    heartbeat: Any  # the memory that it shares with its watchdog
    cleanup: ExitStack  # closed after the outcome is saved, so that a library that hangs on closing loses nothing
    threads: frozenset[int] = frozenset()  # those that ran before the task, such as the process group's

    def report_progress(self) -> None:
        self.heartbeat[HEARTBEAT] = time.monotonic()

    def report_warm(self) -> None:
        """From here on the trial may be frozen."""
        if len(self.heartbeat) > IS_WARM:
            self.heartbeat[IS_WARM] = True


def trial_clock(shared: "memoryview[float]") -> Callable[[], float]:
    """A clock that stands still while the trial is frozen. A trial that never will be shares only its heartbeat."""
    if len(shared) <= FROZEN_S:
        return time.monotonic

    def clock() -> float:
        while True:
            frozen_s, now = shared[FROZEN_S], time.monotonic()
            if shared[FROZEN_S] == frozen_s:  # or it was frozen between the two readings
                return now - frozen_s

    return clock


def outcome_path(scratch: Path, rank: int) -> Path:
    return scratch / f"outcome-{rank}.pickle"


def run_rank(request: Request, rank: int, scratch: Path, heartbeat: Any, port: int) -> NoReturn:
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
            forks, threads = len(request.ranks.here), frozenset(processes.thread_ids())
            context = RankContext(comm, device, local_ranks, forks, common, heartbeat, cleanup, threads)
            outcome: Outcome = user_code.load(request.task)(job, context)
            gc.disable()  # a DataLoader that is collected together with its queues waits 5 s for each worker
            outcome.code = opening.code_of(job.config) if isinstance(job, TrialJob) else {}
        except BaseException as error:
            traceback.print_exc()
            outcome = of_error(error, f"Rank {rank}: " if request.ranks.size > 1 else "")
        if os.getpid() == me:  # a library's own fork may come back through here too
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
        os._exit(code)  # exit handlers are skipped: they are the server's, or a library's telemetry


def _end_workers() -> None:
    """Now, so that they free their memory while this process does. The watchdog would wait until it is gone."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise
    for worker in multiprocessing.active_children():
        worker.kill()


def _leave_server(request: Request, scratch: Path) -> None:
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
