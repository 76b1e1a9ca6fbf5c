"""`loaderbench profile` for a block of code."""

import json
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from loaderbench.profile.observer import observing
from loaderbench.profile.recorder.hooks import Recorder
from loaderbench.profile.session import publish, result_folder


class Profiler:
    """Watches the loaders that are read within a `with` block, and then prints whether it waited for them.

    Args:
        out: The folder for profile.json and the page. By default, a new one in results/.

    Attributes:
        result: What profile.json holds, once the block has ended.
    """

    result: dict[str, Any] | None = None

    def __init__(self, out: str | os.PathLike[str] | None = None) -> None:
        self._out = None if out is None else Path(out)

    def __enter__(self) -> Self:
        self._folder = result_folder(self._out)
        with ExitStack() as stack:
            self._observer = observer = stack.enter_context(observing())
            stack.callback(self._publish)
            done = threading.Event()
            thread = threading.Thread(target=observer.watch_until, args=[done], name="loaderbench", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(done.set)
            recorder = Recorder(observer.folder, observer.options)
            recorder.start()
            stack.callback(recorder.stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _publish(self) -> None:
        if publish(self._observer, self._folder, print):
            self.result = json.loads((self._folder / "profile.json").read_bytes())
