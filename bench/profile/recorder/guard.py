"""Which files were there before the command, and what the job has done to files since.

These run within every `open`, so they use `os.path`, which is several times as quick as `pathlib`.
"""

import os
import shutil
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from loaderbench.profile.recorder import descriptors
from loaderbench.profile.recorder.acts import (
    APPEND,
    CREATE,
    DELETE,
    EDIT,
    FILL,
    MOVE,
    OVERWRITE,
    RUN,
    SHARE,
    UPLOAD,
    Act,
)
from loaderbench.profile.recorder.channel import Journal

# Python, multiprocessing and the compilers replace files there whenever they like, and make them anew if need be.
_CACHES = ("/__pycache__", "/pymp-", "/torchinductor_", "/.triton/", "/torch_extensions/")
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "PYTHONPYCACHEPREFIX")
_LOCKS = (".lock", ".pid")
_MOST_CREATED, _SMALL, _LARGEST_EDITED = 10_000, 2**16, 2**28  # files for each thread, and bytes


def resolved(act: Act) -> Act | None:
    """The act with absolute paths, or None if it is on nothing that could be lost."""
    if act.verb in (UPLOAD, RUN, SHARE):
        return act
    # Writing follows a link, while deleting and moving are done to the link itself.
    path = os.path.realpath(act.path) if act.verb in (OVERWRITE, EDIT, APPEND, FILL) else _entry(act.path)
    caches = tuple(os.path.join(os.path.realpath(os.environ[name]), "") for name in _CACHE_VARIABLES if os.getenv(name))
    if path.startswith(("/proc/", "/sys/", *caches)) or any(part in path for part in _CACHES):
        return None
    if act.verb in (DELETE, MOVE):
        return Act(act.verb, path, act.target and _entry(act.target)) if os.path.lexists(path) else None
    has_no_effect = act.verb != FILL and os.path.lexists(path) and (act.verb == CREATE or not os.path.isfile(path))
    return None if has_no_effect else Act(act.verb, path)


def _entry(path: str) -> str:
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _files_in(path: str) -> Iterator[str]:
    """The path itself, unless it is a folder."""
    if os.path.islink(path) or os.path.isfile(path):
        yield path
    else:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


class Guard:
    """Of one process. A file counts as an earlier one unless the journal says that the job wrote it."""

    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder)
        self.opened: set[str] = set()  # by this process, to write them
        # By thread: how often it has acted on each path, in what may be a save that goes on.
        self.recent: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._deleting: set[int] = set()  # the threads whose latest act was to delete
        self._created: defaultdict[int, deque[tuple[float, str]]] = defaultdict(lambda: deque(maxlen=_MOST_CREATED))
        self.step_began: dict[int, float] = {}  # of each thread that takes steps
        self._edited: set[str] = set()  # earlier files that were opened to be written in place

    def at_risk(self, act: Act) -> list[Act]:
        """What the act would do to earlier files. Of a bucket or another program, the worst is assumed."""
        if act.verb in (UPLOAD, RUN):
            return [act]
        if act.verb in (OVERWRITE, EDIT, FILL):  # an empty file, such as a lock, has nothing to lose
            verb = EDIT if act.verb == EDIT else OVERWRITE
            return [Act(verb, path) for path in self._earlier(act.path) if os.path.getsize(path)]
        replaced = [Act("replace", path) for path in self._earlier(act.target)] if act.target else []
        return replaced + [Act(act.verb, path) for path in self._earlier(act.path) if act.verb in (DELETE, MOVE)]

    def _earlier(self, path: str) -> list[str]:
        if not (files := list(_files_in(path))):
            return []
        entries = self._journal.entries()  # after the listing: another rank writes its entry before its file
        return [file for file in files if entries.get(file) not in (Journal.OWN, Journal.TRANSIENT)]

    def open_in_place(self) -> Act | None:
        """An earlier file that is still open for writing. What is then written to it raises no event."""
        if not self._edited:
            return None
        held = {file.path for file in descriptors.open_files() if file.access != os.O_RDONLY}
        held |= {path for *_, path in descriptors.shared_mappings()}
        return next((Act(EDIT, path) for path in sorted(self._edited & held)), None)

    def note(self, act: Act, may_go_on: bool, in_loader: bool) -> None:
        """An act that is about to be done. With `may_go_on`, a stop waits for the thread that does it."""
        verb, path, add = act.verb, act.path, self._journal.add
        is_new = not os.path.lexists(act.target or path)
        if verb == SHARE or (verb == CREATE and path.endswith(_LOCKS)):
            if is_new:
                add(path, Journal.TRANSIENT)
            return
        if verb in (DELETE, MOVE):
            earlier = set(self._earlier(path))
            for file in _files_in(path):
                if verb == MOVE:
                    add(act.target + file.removeprefix(path), Journal.CHANGED if file in earlier else Journal.OWN)
                if file in earlier:
                    add(file, Journal.DELETED)
        elif verb != RUN:
            state = self._journal.entries().get(path)
            wanted = Journal.OWN if is_new or verb == OVERWRITE or state == Journal.OWN else Journal.CHANGED
            if state not in (wanted, Journal.TRANSIENT):
                add(path, wanted)
            if verb == EDIT and self.at_risk(act):
                self._edited.add(path)
            self.opened.add(path)
        if may_go_on and verb != APPEND:
            thread = threading.get_ident()
            self.recent[thread].update(filter(None, (path, act.target)))
            self._deleting.add(thread) if verb == DELETE else self._deleting.discard(thread)
            if is_new and verb not in (UPLOAD, RUN) and not in_loader:
                self._created[thread].append((time.monotonic(), act.target or path))

    def note_temporary_folders(self) -> None:
        """Those of `TemporaryDirectory`, which would have been removed at exit."""
        for finalizer in list(weakref.finalize._registry.values()):  # type: ignore[attr-defined]
            is_temporary = getattr(finalizer.func, "__qualname__", "") == "TemporaryDirectory._cleanup"
            if is_temporary and self._journal.entries().get(path := os.path.realpath(finalizer.args[0])) == Journal.OWN:
                self._journal.add(path, Journal.TRANSIENT)

    def is_heartbeat(self, thread: int) -> bool:
        """Whether all that this thread does is to write the same small files again and again."""
        paths = dict(self.recent.get(thread, {}))
        with suppress(OSError):
            is_small = all(os.path.getsize(path) < _SMALL for path in paths if os.path.exists(path))
            return is_small and min(paths.values(), default=0) > 1 and thread not in self._deleting
        return False

    def begin_step(self) -> list[str]:
        """This thread's saves are over. Returns the files that it has left open: logs, or ones that it handed on."""
        self.step_began[threading.get_ident()] = time.monotonic()
        return list(self.recent.pop(threading.get_ident(), ()))

    def undo_save(self, thread: int, since: float) -> None:
        """Removes the job's own files that a stopped thread has open, and those that it has made since then."""
        unfinished = self.recent[thread].keys() & {file.path for file in descriptors.open_files()}
        for path in [*unfinished, *(path for at, path in reversed(self._created[thread]) if at >= since)]:
            with suppress(OSError):  # it has gone, or is a folder that another rank has still to empty
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                elif not self._earlier(path):
                    os.unlink(path)
                    if self._journal.entries().get(folder := os.path.dirname(path)) == Journal.OWN:
                        os.rmdir(folder)


def back_up(risk: Act, folder: str) -> None:
    """Keeps an earlier file that is about to be lost. Raises OSError if it cannot."""
    if risk.verb not in (OVERWRITE, EDIT, DELETE, "replace"):
        return
    if risk.verb == EDIT and os.path.getsize(risk.path) > _LARGEST_EDITED:  # such as a whole dataset, mapped
        raise OSError("it is too large")
    if os.path.lexists(copy := os.path.join(folder, risk.path.lstrip(os.sep))):
        return  # another rank has come first
    os.makedirs(os.path.dirname(copy), exist_ok=True)
    if risk.verb not in (OVERWRITE, EDIT):
        with suppress(OSError):  # on another file system
            os.link(risk.path, copy, follow_symlinks=False)
            return
    if 2 * os.lstat(risk.path).st_size > shutil.disk_usage(folder).free:
        raise OSError("there is no room for a copy")
    # Ranks may copy at once, and one truncates the file as soon as it has a copy: the first whole copy stays.
    shutil.copy2(risk.path, partial := f"{copy}.{os.getpid()}", follow_symlinks=False)
    if os.path.lexists(copy):
        os.unlink(partial)
    else:
        os.replace(partial, copy)
