"""Starts, asks and stops the proxy's process, which is relay.py."""

import json
import subprocess
import sys
from contextlib import suppress
from urllib.parse import urlsplit

from loaderbench.storage import relay
from loaderbench.storage.errors import StorageError
from loaderbench.storage.relay import Counts, Shape


class Proxy:
    """A link of the given shape to an http endpoint. Clients use `self.endpoint` instead."""

    def __init__(self, endpoint: str, shape: Shape, seed: int = 0) -> None:
        server = urlsplit(endpoint)
        arguments = json.dumps([server.hostname, server.port or 80, vars(shape), seed])
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", relay.__file__, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self._questions, self._answers = self.process.stdin, self.process.stdout
        if not (port := self._answers.readline().strip()):
            self.close()
            raise StorageError("The proxy did not start: see its message above.")
        self.endpoint = f"http://127.0.0.1:{port}"

    def counts(self) -> Counts | None:
        """All that has passed so far, or None if the proxy has died."""
        with suppress(OSError, ValueError):
            print(file=self._questions, flush=True)
            return Counts(**json.loads(self._answers.readline()))
        return None

    def close(self) -> None:
        with suppress(BrokenPipeError), self.process:
            self.process.kill()
