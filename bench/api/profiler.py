"""`loaderbench profile` for a block of code."""

import json
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from loaderbench.profile.recorder.hooks import Recorder
from loaderbench.profile.run import publish, result_folder
from loaderbench.profile.session.collector import open_session


class Profiler:
    """Times the loaders that are read within a `with` block, and then prints whether the code waited for them.

    PyTorch's and torchdata's loaders are found by themselves. Wrap any other in `loaderbench.watch`.

    Args:
        out: The folder for profile.json and profile.html. By default, a new one in results/.

    Attributes:
        result: What profile.json holds, once the block has ended.
    """

    result: dict[str, Any] | None = None

    def __init__(self, out: str | os.PathLike[str] | None = None) -> None:
        self._out = None if out is None else Path(out)

    def __enter__(self) -> Self:
        self._folder = result_folder(self._out)
        with ExitStack() as stack:
            self._session = session = stack.enter_context(open_session())
            stack.callback(self._publish)
            done = threading.Event()
            thread = threading.Thread(target=session.update_until, args=[done], name="loaderbench", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
            recorder = Recorder(session.folder)
            recorder.start()
            stack.callback(recorder.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _publish(self) -> None:
        if publish(self._session, self._folder, print):
            self.result = json.loads((self._folder / "profile.json").read_bytes())
