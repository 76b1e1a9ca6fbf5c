"""What a job that was stopped leaves behind: its files, which are listed, and what its exit would have removed."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from loaderbench.profile.recorder.channel import Journal

_SHARED = Path("/dev/shm")
_MOST_LISTED = 1000


@dataclass(frozen=True)
class Files:
    """Paths are relative to the command's folder where they lie within it."""

    written: list[str]  # the first thousand
    written_count: int
    deleted: list[str]  # of those from before the command
    backups: str | None  # the folder with the earlier versions of what was replaced before training began
    stopped_before: str | None  # what the script was about to do to an earlier file


def files_of(folder: Path, backups: str | None, held: str | None) -> Files:
    entries = Journal(folder).entries()
    changed = (path for path, state in entries.items() if state in (Journal.OWN, Journal.CHANGED))
    written = [relative(path) for path in changed if "://" in path or Path(path).is_file()]
    deleted = [
        relative(path) for path, state in entries.items() if state == Journal.DELETED and not os.path.lexists(path)
    ]
    kept = relative(backups) if backups and _prune(Path(backups)) else None
    return Files(written[:_MOST_LISTED], len(written), deleted[:_MOST_LISTED], kept, held and relative(held))


def relative(text: str) -> str:
    """The text without the current folder in its paths."""
    with suppress(OSError):  # the script has deleted it
        return text.replace(f"{Path.cwd()}{os.sep}", "", 1) if Path.cwd().name else text
    return text


def _prune(backups: Path) -> bool:
    """Drops the copies of files that the script wrote again just as they were. Returns whether any are left."""
    for path in sorted(backups.rglob("*"), reverse=True):
        with suppress(OSError):  # the original has gone, or the folder is not empty
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            elif filecmp.cmp(path, os.sep / path.relative_to(backups), shallow=False):
                path.unlink()
    with suppress(OSError):
        backups.rmdir()
        backups.parent.rmdir()
    return backups.exists()


def shared_memory() -> set[str]:
    """All segments on this host."""
    return set(map(str, _SHARED.glob("*")))


def shared_memory_of(processes: list[psutil.Process], earlier: set[str]) -> set[str]:
    """The segments that are not `earlier` ones, and that these processes use and no others."""
    new = {}
    for path in shared_memory() - earlier:
        with suppress(OSError):
            new[Path(path).stat().st_ino] = path
    pids = {process.pid for process in processes}
    if ours := _mapped(pids) & new.keys() if new else set():
        ours -= _mapped(set(psutil.pids()) - pids)
    # Under torch's `file_system` strategy, a batch on its way is mapped by nobody.
    in_flight = tuple(str(_SHARED / f"torch_{pid}_") for pid in pids)
    return {path for inode, path in new.items() if inode in ours or path.startswith(in_flight)}


def _mapped(pids: Iterable[int]) -> set[int]:
    """By inode, since a semaphore is mapped under a name that it then loses."""
    inodes: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes.update(int(line.split()[4]) for line in lines if bytes(_SHARED) in line)
    return inodes


def remove(paths: Iterable[str]) -> None:
    for path in map(Path, paths):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
