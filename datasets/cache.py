"""Folders of prepared data that exist whole or not at all. Only files that we wrote are ever deleted.

Beside a folder NAME, where no library meets them, lie NAME.inventory (its files), NAME.source (what it was made from)
and, during a build, NAME.building (the random part of the name under which it is being written).
"""

import errno
import fcntl
import hashlib
import io
import json
import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from loaderbench.datasets.parallel import CHUNK_BYTES, parallel_map
from loaderbench.errors import UsageError
from loaderbench.formatting import byte_size

log = logging.getLogger(__name__)

INDEXES = (".json", ".npz")  # manifests, ours and the libraries': few, and harmful if edited, so they get checksums
PART = 20_000  # files that are worth sending to another process


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def file_sizes(folder: Path, follow_links: bool = True) -> dict[str, int]:
    """The size of every file in a folder of ours, hidden ones too, by relative path and in order."""
    found = _walk(str(folder), "", follow_links)
    return dict(sorted((prefix + name, size) for prefix, sizes in found for name, size in sizes.items()))


def _walk(top: str, prefix: str, follow_links: bool) -> Iterator[tuple[str, dict[str, int]]]:
    sizes = {}
    with os.scandir(f"{top}/{prefix}") as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=follow_links):
                yield from _walk(top, f"{prefix}{entry.name}/", follow_links)
            else:
                sizes[entry.name] = entry.stat(follow_symlinks=follow_links).st_size
    yield prefix, sizes


class _Listing(NamedTuple):
    """One folder's files. Half a million names load many times faster joined than apart."""

    prefix: str
    names: str  # joined by slashes
    sizes: list[int]
    checksums: dict[str, int]


@dataclass(frozen=True)
class Inventory:
    """The files that we wrote into a folder."""

    listings: list[_Listing]

    @classmethod
    def take(cls, folder: Path, only: re.Pattern[str] | None = None) -> "Inventory":
        """Of all files, or `only` of those in whose relative path this is found."""
        listings = []
        for prefix, found in _walk(str(folder), "", follow_links=False):
            if sizes := {name: size for name, size in found.items() if not only or only.search(prefix + name)}:
                checksums = {name: _checksum(folder / prefix / name) for name in sizes if name.endswith(INDEXES)}
                listings.append(_Listing(prefix, "/".join(sizes), list(sizes.values()), checksums))
        return cls(listings)

    @classmethod
    def load(cls, file: Path) -> "Inventory | None":
        """None if it is missing or damaged itself."""
        try:
            checksum, _, text = file.read_bytes().partition(b"\n")
            return cls([_Listing(*each) for each in json.loads(text)]) if int(checksum) == zlib.crc32(text) else None
        except (OSError, ValueError):
            return None

    def save(self, file: Path) -> None:
        text = json.dumps(self.listings).encode()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(b"%d\n%b" % (zlib.crc32(text), text))

    def damaged(self, folder: Path) -> list[str]:
        """The files that are missing, have another size, or are indexes with other content. New files do no harm."""
        parts = ((folder, listing) for listing in self.listings)
        found = parallel_map(_damaged, parts, lambda part: CHUNK_BYTES * len(part[1].sizes) // PART)
        return sorted(name for names in found for name in names)

    def remove_from(self, folder: Path, keep: Collection[str] = ()) -> list[str]:
        """Delete the listed files but for `keep`, and then empty folders. Returns what is left. No link is followed."""
        if folder.is_symlink() or not folder.is_dir():
            return []
        present = file_sizes(folder, follow_links=False).keys()
        ours = {name for name, _ in self}.difference(keep)
        for name in present & ours:
            (folder / name).unlink()
        for place, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):  # it is not empty
                Path(place).rmdir()
        return sorted(present - ours)

    def __iter__(self) -> Iterator[tuple[str, int]]:
        """Each file's relative path and size."""
        for prefix, names, sizes, _ in self.listings:
            yield from zip((prefix + name for name in names.split("/")), sizes, strict=True)


def _damaged(part: tuple[Path, _Listing]) -> list[str]:
    folder, (prefix, names, sizes, checksums) = part
    try:
        within = os.open(folder / prefix, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return [prefix + name for name in names.split("/")]
    damaged = []
    for name, size in zip(names.split("/"), sizes, strict=True):
        try:
            is_whole = os.lstat(name, dir_fd=within).st_size == size
            if name in checksums:
                is_whole = _checksum(folder / prefix / name) == checksums[name]
        except OSError:
            is_whole = False
        if not is_whole:
            damaged.append(prefix + name)
    os.close(within)
    return damaged


def _checksum(file: Path) -> int:
    return zlib.crc32(file.read_bytes())


# A process that uses a folder locks one byte of this file beside it. So a sweep of any size needs one descriptor, and
# the system releases the locks however the process ends.
_LOCKS = ".in-use"
_MOST_OPEN = 48

_open: dict[tuple[int, int], int] = {}  # descriptors, by device and inode. Closing any drops the file's locks


def hold(folder: Path) -> None:
    """Keep `cache prune` from the folder until this process ends. It waits while the folder is being removed."""
    with suppress(OSError):  # where nothing can be written or locked, nothing can be pruned
        folder.parent.mkdir(parents=True, exist_ok=True)
        file = folder.with_name(_LOCKS)
        if not file.exists():
            file.touch()
        status = file.stat()
        key = status.st_dev, status.st_ino
        _open[key] = _open.pop(key) if key in _open else os.open(file, os.O_RDONLY)
        if len(_open) > _MOST_OPEN:
            os.close(_open.pop(next(iter(_open))))
        fcntl.lockf(_open[key], fcntl.LOCK_SH, 1, _byte_of(folder))


@contextmanager
def exclusively(folder: Path) -> Iterator[bool]:
    """Whether no other process holds it. If so, none can begin to until the block ends."""
    with io.FileIO(folder.with_name(_LOCKS), "a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte_of(folder))
        except (BlockingIOError, PermissionError):
            is_free = False
        else:
            is_free = True
        yield is_free


def _byte_of(folder: Path) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(folder.name)).digest()[:4]) >> 1  # old NFS has 31 bits


def inventory_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.inventory")


def record_of(folder: Path) -> Path:
    """The file that says what the folder was made from. Its mtime is the time of the last use."""
    return folder.with_name(f"{folder.name}.source")


def made_from(folder: Path) -> dict[str, Any]:
    """Empty if there is no record, or it is another folder's and was copied along with it."""
    try:
        record = dict(json.loads(record_of(folder).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}
    return record if record.pop("folder", folder.name) == folder.name else {}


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
    if not folder.is_dir():
        with locked(folder):
            if not folder.is_dir():
                _build(folder, build)
    return folder


def build_intact(
    folder: Path, build: Callable[[Path], object], made_from: Mapping[str, object] | None = None
) -> Inventory:
    """Like `build_once`, for files that never change: if any has been lost or changed since, all are built again.

    `cache prune` leaves the folder alone for as long as this process lives. `made_from` is for `cache list`.
    """
    hold(folder)
    inventory = _intact(folder, build)
    with suppress(OSError):  # a shared data_dir may be read-only
        record = {**(made_from or {}), "folder": folder.name}
        record_of(folder).write_text(json.dumps(record, default=str), encoding="utf-8")
    return inventory


def _intact(folder: Path, build: Callable[[Path], object]) -> Inventory:
    file = inventory_of(folder)

    def build_and_list(partial: Path) -> None:
        build(partial)
        Inventory.take(partial).save(file)

    if (inventory := Inventory.load(file)) and folder.is_dir() and not inventory.damaged(folder):
        return inventory
    with locked(folder):
        inventory = Inventory.load(file)  # another run may have built it meanwhile
        if inventory and folder.is_dir():
            if not (damaged := inventory.damaged(folder)):
                return inventory
            others = f" and {len(damaged) - 1:,} more" if damaged[1:] else ""
            log.warning("Building %s again. Missing or changed: %s%s.", folder, damaged[0], others)
            inventory.remove_from(folder)  # first, since its space may be needed
        _build(folder, build_and_list)
        if inventory := Inventory.load(file):
            return inventory
    raise UsageError(f"{file} was lost as soon as it was written: set data_dir to another place.")


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    token = secrets.token_hex(4)
    try:
        with suppress(OSError):  # left by a builder that was killed, perhaps another user's
            remove_unfinished(folder)
        if os.path.lexists(folder):
            aside = folder.rename(folder.with_name(f"{folder.name}.{token}.kept"))
            log.warning("Moved what loaderbench cannot prove that it wrote to %s: delete it if it is not yours.", aside)
        _token_file(folder).write_text(token)
        partial = _partial(folder, token)
        partial.mkdir()
        build(partial)
        partial.rename(folder)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UsageError(f"The disk under {folder.parent} is full: free space or set data_dir.") from None
        raise
    finally:
        with suppress(OSError):
            remove_unfinished(folder)


def unfinished(folder: Path) -> Path | None:
    """Where a build of `folder` is writing, or was when it was killed."""
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]+", token := _token_file(folder).read_text()):
            return _partial(folder, token)
    return None


def remove_unfinished(folder: Path) -> None:
    """It has no inventory yet. Its random name, which we recorded, is the proof that it is ours."""
    if (partial := unfinished(folder)) and partial.is_dir() and not partial.is_symlink():
        shutil.rmtree(partial)
    _token_file(folder).unlink(missing_ok=True)


def _token_file(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.building")


def _partial(folder: Path, token: str) -> Path:
    return folder.with_name(f"{folder.name}.{token}.partial")


def require_space(folder: Path, nbytes: int, purpose: str, remedy: str) -> None:
    """Refuse at once what would fill the disk later."""
    free = shutil.disk_usage(folder).free
    if nbytes > free:
        raise UsageError(
            f"{purpose} needs about {byte_size(nbytes)}, but {folder.parent} has {byte_size(free)} free: "
            f"set data_dir to a larger disk, or {remedy}."
        )
