"""The regular files that this process has open. Only Linux lists them."""

import fcntl
import os
import stat
from contextlib import suppress
from typing import NamedTuple

_LISTING = "/proc/self/fd"


class OpenFile(NamedTuple):
    descriptor: int
    path: str
    inode: int
    flags: int

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE

    def position(self) -> int | None:
        """None once it has been closed."""
        with suppress(OSError):
            if os.fstat(self.descriptor).st_ino == self.inode:
                return os.lseek(self.descriptor, 0, os.SEEK_CUR)
        return None

    def reopen(self, path: str, flags: int) -> None:
        """Puts a handle of `path` in this one's place, at the same position. No other process shares the new one."""
        position, new = self.position() or 0, os.open(path, flags)
        os.lseek(new, position, os.SEEK_SET)
        os.dup2(new, self.descriptor, os.get_inheritable(self.descriptor))
        os.close(new)


def open_files() -> list[OpenFile]:
    """Without the standard streams, and without files that have no name, such as torch's shared tensors."""
    found = []
    for descriptor in map(int, os.listdir(_LISTING) if os.path.isdir(_LISTING) else ()):  # noqa: PTH112, PTH208
        with suppress(OSError):  # closed in the meantime
            status = os.fstat(descriptor)
            if descriptor > 2 and stat.S_ISREG(status.st_mode) and status.st_nlink:
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                found.append(OpenFile(descriptor, path_of(descriptor), status.st_ino, flags))
    return found


def path_of(descriptor: int) -> str:
    return os.readlink(f"{_LISTING}/{descriptor}")  # noqa: PTH115


def shared_mappings() -> list[tuple[int, int, int, str]]:
    """The address, length, offset and path of each file that is mapped so that writing to memory changes it."""
    found = []
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:  # noqa: PTH123
        for span, access, offset, _, _, *path in (os.fsdecode(line).rstrip("\n").split(None, 5) for line in lines):
            if access == "rw-s" and path and os.path.isfile(path[0]):  # noqa: PTH113
                begin, end = (int(address, 16) for address in span.split("-"))
                found.append((begin, end - begin, int(offset, 16), path[0]))
    return found
