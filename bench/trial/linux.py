"""What Linux offers for keeping hold of a trial's processes. Elsewhere its process group has to do."""

import ctypes
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STAT_FIELDS = 50  # after the name, up to the exit status


def adopt_orphans() -> None:
    """A descendant whose parent dies becomes our child, so it can still be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def unreaped_signal(pid: int) -> int | None:
    """The signal that ended a process whose parent has not yet asked after it."""
    with suppress(OSError):
        state, *_, status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:_STAT_FIELDS]
        if state == b"Z":
            return int(status) & 0x7F or None
    return None
