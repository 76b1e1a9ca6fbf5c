"""This host's fork servers, and the lock that keeps its trials from overlapping."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from loaderbench.loaders.setup.environments import Installation
from loaderbench.trial.server import ForkServer

LOCK_VARIABLE = "LOADERBENCH_LOCK_DIR"

log = logging.getLogger(__name__)


class Host:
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
