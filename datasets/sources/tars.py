"""Read a tar archive from start to end, compressed or not, without extracting anything."""

import lzma
import tarfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from loaderbench.datasets.location import StoreError
from loaderbench.datasets.sources.tree import Disk, Tree
from loaderbench.errors import UsageError

MOST_PADDING = 1 << 20


@dataclass(frozen=True)
class Member:
    """A file in an archive. Read it before asking for the next: going back in a compressed archive is slow."""

    name: str
    nbytes: int
    _path: str | Path
    _archive: tarfile.TarFile
    _entry: tarfile.TarInfo

    def read(self, most: int) -> bytes:
        with _refusing(self._path):
            stream = self._archive.extractfile(self._entry)
            assert stream is not None
            return stream.read(min(most, self.nbytes))


def members(path: str | Path, tree: Tree | None = None) -> Generator[Member, None, None]:
    with (
        _refusing(path),
        (tree or Disk()).open(str(path), read_ahead=True) as file,
        tarfile.open(fileobj=file) as archive,
    ):
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every entry in memory
            if entry.isfile():
                yield Member(entry.name, entry.size, path, archive, entry)
        # tarfile takes a missing or damaged header for the end. After the real one there are zeros, and only zeros.
        rest = archive.fileobj.read(MOST_PADDING) if archive.fileobj else b""
        if not rest or any(rest):
            raise tarfile.ReadError(f"no valid header or end at byte {archive.offset:,}")


@contextmanager
def _refusing(path: object) -> Iterator[None]:
    try:
        yield
    except StoreError:
        raise
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(":")
        raise UsageError(f"{path} is not a whole tar archive ({cause}): get it again, or leave it out.") from None
