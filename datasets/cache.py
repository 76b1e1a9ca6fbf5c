"""Folders of prepared data that exist whole or not at all."""

import errno
import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from loaderbench.datasets.errors import UsageError

log = logging.getLogger(__name__)


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def locked(path: Path) -> AbstractContextManager[object]:
    """Wait until no other run is making `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f"{path.name}.lock"))
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            log.info("Waiting for another run that is preparing %s", path.name)
            return lock.acquire()
    except OSError as error:
        raise UsageError(f"Cannot write to {path.parent} ({error.strerror}): set data_dir to another place.") from None


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return `folder`, first filling it through `build` unless that was done. Of two callers, one builds, one waits."""
    if folder.is_dir():
        return folder
    partial = folder.with_name(f"{folder.name}.partial")
    with locked(folder):
        if folder.is_dir():
            return folder
        try:
            shutil.rmtree(partial, ignore_errors=True)  # left by a builder that was killed
            partial.mkdir()
            build(partial)
            partial.rename(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise UsageError(f"The disk under {folder.parent} is full: free space or set data_dir.") from None
            raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def require_space(folder: Path, nbytes: int, purpose: str, remedy: str) -> None:
    """Refuse at once what would fill the disk later."""
    free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise UsageError(
            f"{purpose} needs about {nbytes / 1e9:,.2f} GB, but {folder.parent} has {free / 1e9:,.2f} GB free: "
            f"set data_dir to a larger disk, or {remedy}."
        )
