"""The hooks through which the recorder hears of an act on a file before it is done."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from loaderbench.profile.recorder import acts
from loaderbench.profile.recorder.acts import Act
from loaderbench.profile.recorder.channel import Control, Flag, Options
from loaderbench.profile.recorder.patching import Function, Patches

Reader = Callable[..., Act | None]  # from the arguments of an event or a call
_listening: list["FileHooks"] = []


class FileHooks:
    """Of one process.

    Args:
        folder: The scratch folder, whose files are the recorder's own.
        control: The flags that all processes share.
        before: Is given each act. It may raise, or never return.
    """

    def __init__(self, folder: Path, control: Control, before: Callable[[Act], None]) -> None:
        self._folder, self._control, self._before = str(folder), control, before

    def install(
        self, options: Options, patches: Patches, when_there: Callable[[str, Callable[[Any, str], None]], None]
    ) -> None:
        """A job that is only watched gets the fewest: they only tell which of its steps also save."""
        _add_audit_hook()
        _listening.append(self)
        for target, read in acts.CALLS.items():
            when_there(target, partial(patches.wrap, around=partial(self._write, read)))
        for target, writer in acts.CLASSES.items() if options.steps else ():
            when_there(target, partial(patches.wrap_class, before=partial(self.hear, writer.act)))
        if options.race:
            when_there("builtins:open", partial(patches.wrap_builtin, around=self._open))
            for alias in ("io:open", "_io:open"):  # pickle finds it under these names
                when_there(alias, lambda module, name: patches.set(module, name, open))
            when_there("_sqlite3:connect", partial(patches.wrap_builtin, around=self._connect))

    def remove(self) -> None:
        _listening.remove(self)

    def hear(self, read: Reader, *arguments: Any) -> None:
        try:
            act = read(*arguments)
        except (OSError, TypeError, ValueError):  # no path, for which the script gets the usual error
            return
        if act and not act.path.startswith(self._folder) and "\0" not in act.path + act.target:
            self._before(act)

    def _write(self, read: Reader, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self.hear(read, args, kwargs)
        return original(*args, **kwargs)

    def _open(self, original: Function, /, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(mode, str) or "a" not in mode or str(file).startswith(self._folder):
            return original(file, mode, *args, **kwargs)
        is_discarded = self._control.is_set(Flag.RACING) and "+" not in mode  # so a dataset that logs can be raced
        opened = original(os.devnull if is_discarded else file, mode, *args, **kwargs)
        # A file object's own `truncate` raises no audit event.
        raw: Any = getattr(buffer := getattr(opened, "buffer", opened), "raw", buffer)
        raw.truncate = partial(_truncate, raw.fileno())
        return opened

    def _connect(self, original: Function, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        connection = original(database, *args, **kwargs)
        connection.set_trace_callback(partial(self.hear, acts.of_statement, database))
        return connection


def _truncate(descriptor: int, size: int | None = None) -> int:
    os.ftruncate(descriptor, size := os.lseek(descriptor, 0, os.SEEK_CUR) if size is None else size)
    return size


@cache
def _add_audit_hook() -> None:
    """It can never be removed, so there is one for all."""
    events, listening = acts.EVENTS, _listening

    def audit(event: str, arguments: Sequence[Any]) -> None:
        if event in events:
            for hooks in listening:
                hooks.hear(events[event], *arguments)

    sys.addaudithook(audit)
