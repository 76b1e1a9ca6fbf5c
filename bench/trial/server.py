"""The fork server. Importing torch takes seconds, so it is done once, there, and each trial is a fork of it.

It never touches CUDA or imports a loader library. It ends, with all beneath it, when the sweep's connection closes.
"""

import fcntl
import gc
import importlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from loaderbench import datasets
from loaderbench.loaders.setup.environments import Installation
from loaderbench.processes import adopt_orphans, end_session
from loaderbench.trial.job import THREADS_PER_WORKER, Outcome, Request

log = logging.getLogger(__name__)

LOCK_VARIABLE = "LOADERBENCH_LOCK_DIR"
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_PRELOADED = (
    "numpy.ma",  # which np.unique imports
    "torch._dynamo",
    "loaderbench.loaders.shared.torch_loader",
    *(f"loaderbench.trial.{task}" for task in ("resume", "run", "verify")),
)


class ForkServer:
    """The sweep's end. The server starts at once and imports in the background."""

    def __init__(self, installation: Installation) -> None:
        ours, theirs = socket.socketpair()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [installation.python, "-P", "-m", "loaderbench.trial.server", str(theirs.fileno())],
                env=_environment(installation),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it must outlive a kill of the sweep's group, to clean up
            )
        self._connection = Connection(ours.detach())
        self._is_ready = False

    @property
    def is_alive(self) -> bool:
        return not self._connection.closed

    def wait_until_ready(self) -> None:
        """So that its imports take no CPU from a trial. If it has died instead, `run` will say so."""
        if not self._is_ready:
            with suppress(EOFError, OSError):
                self._is_ready = self._connection.recv()

    def run(self, request: Request) -> Outcome:
        ((_, outcome),) = self.run_in_turns([request])
        return outcome

    def run_in_turns(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        """Each request's number and outcome, as they end."""
        self.wait_until_ready()
        pending = set(range(len(requests)))
        try:
            self._connection.send(requests)
            while pending:
                number, outcome = self._connection.recv()
                pending.remove(number)
                if outcome.status != "ok" and outcome.log:
                    log.debug("%s", outcome.log.rstrip())
                yield number, outcome
        except (EOFError, OSError):
            self._output.seek(0)
            output = self._output.read().decode(errors="replace").strip()
            log.debug("%s", output)
            self.close()
            message = f"The fork server died (status {self._process.returncode}). {''.join(output.splitlines()[-1:])}"
            for number in pending:
                yield number, Outcome("failed", message, cause="lost_server", had_neighbours=len(requests) > 1)
        finally:
            if pending:  # nobody will read the rest
                self.close()

    def close(self) -> None:
        if not self.is_alive:
            return
        self._connection.close()
        self._output.close()
        if self._is_ready:  # it now ends the trial's tree and removes its files
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(30)
        end_session(self._process)


class Host:
    """This host's fork servers, and the lock that keeps its trials from overlapping."""

    def __init__(self) -> None:
        self._servers: dict[tuple[str, bool], ForkServer] = {}
        self._is_held = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_servers()

    def stop_servers(self) -> None:
        for server in self._servers.values():
            server.close()

    def server(self, installation: Installation, is_second: bool = False) -> ForkServer:
        """The interpreter's server, started if need be. The second one has another hash seed, for the resume audit."""
        key = installation.python, is_second
        if key not in self._servers or not self._servers[key].is_alive:
            self._servers[key] = ForkServer(installation)
        return self._servers[key]

    def wait_until_ready(self) -> None:
        for server in self._servers.values():
            if server.is_alive:
                server.wait_until_ready()

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """The lock is on a folder that every user can open, so there is no file to own or to leave behind."""
        if self._is_held:
            yield
            return
        folder = os.open(os.environ.get(LOCK_VARIABLE, "/tmp"), os.O_RDONLY)  # not TMPDIR, which differs between jobs
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another sweep's trial on this host")
                fcntl.flock(folder, fcntl.LOCK_EX)
            self._is_held = True
            yield
        finally:
            self._is_held = False
            os.close(folder)


def _environment(installation: Installation) -> dict[str, str]:
    environment = {**os.environ, **installation.environment, "PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
    environment |= dict.fromkeys(_THREAD_VARIABLES, str(THREADS_PER_WORKER))
    environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether there is a GPU must not start CUDA
    # With a checkout's root on the path, our datasets/ would hide Hugging Face's.
    root = Path(datasets.__file__).resolve().parents[1]
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry and Path(entry).resolve() != root)
    return environment


def _serve() -> None:
    connection = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    gc.disable()
    for module in _PRELOADED:
        importlib.import_module(module)
    from PIL import Image

    from loaderbench.datasets.modality import MODALITIES, find_modality
    from loaderbench.trial.slices import run_in_turns

    with suppress(KeyError, OSError):  # importing torch makes this folder, and it is removed only while empty
        Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rmdir()
    Image.init()
    for name in MODALITIES:
        find_modality(name).audit()  # or every trial would import them
    adopt_orphans()
    gc.freeze()  # or each fork's first collection would copy every page that torch's objects lie on
    gc.enable()
    with suppress(EOFError, ConnectionError):
        connection.send(True)
        while True:
            with closing(run_in_turns(connection.recv(), connection)) as outcomes:
                for numbered in outcomes:
                    connection.send(numbered)
    os._exit(0)  # unloading torch would keep the sweep waiting for a second


if __name__ == "__main__":
    _serve()
