"""Fetch a large file once: resumed where it broke off, and used only if its checksum is right."""

import errno
import hashlib
import logging
import urllib.request
from collections.abc import Callable
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from loaderbench.console import progress
from loaderbench.datasets.cache import locked, require_space
from loaderbench.errors import UsageError
from loaderbench.formatting import byte_size

log = logging.getLogger(__name__)

BLOCK = 1 << 20
TIMEOUT_S = 30
INSTEAD = "set dataset.path to a copy that you have"


class Download(NamedTuple):
    url: str
    nbytes: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(download: Download, data_dir: Path) -> Path:
    """The checked file in `data_dir/downloads`, where the user may also put it by hand."""
    file = data_dir / "downloads" / download.name
    with locked(file):
        if file.exists():
            if _checksum(file) != download.sha256:
                raise UsageError(f"{file} has the wrong checksum: delete it to have it downloaded again.")
            return file
        part = file.with_name(f"{file.name}.{download.sha256[:8]}.part")  # NAME.part may be a browser's
        part.touch()
        require_space(part, download.nbytes - part.stat().st_size, f"Downloading {file.name}", INSTEAD)
        log.info("Downloading %s (%s)", download.url, byte_size(download.nbytes))
        _complete(download, part)
        if _checksum(part) != download.sha256:
            part.unlink()
            raise UsageError(f"What {download.url} sent has the wrong checksum: try again, or {INSTEAD}.")
        return part.rename(file)


def _complete(download: Download, part: Path) -> None:
    """Ask again for as long as each request gets further than the last."""
    with progress(f"Downloading {download.name}", download.nbytes) as advance:
        advance(part.stat().st_size)
        while (before := part.stat().st_size) < download.nbytes:
            cause: object = "the connection closed early"
            try:
                _append(download, part, advance)
            except (OSError, HTTPException) as error:
                if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                    raise UsageError(f"The disk under {part.parent} is full: free space or set data_dir.") from None
                cause = getattr(error, "reason", error)
            if part.stat().st_size <= before:
                raise UsageError(f"Cannot download {download.url} ({cause}): run again to resume, or {INSTEAD}.")


def _append(download: Download, part: Path, advance: Callable[[float], None]) -> None:
    have = part.stat().st_size
    request = urllib.request.Request(download.url, headers={"Range": f"bytes={have}-"} if have else {})
    with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:  # this server starts from the beginning
            advance(-have)
            have = 0
        with part.open("ab" if have else "wb") as stream:
            while block := response.read1(min(BLOCK, download.nbytes - stream.tell())):
                advance(stream.write(block))


def _checksum(file: Path) -> str:
    with file.open("rb") as stream, progress(f"Checking {file.name}", None):
        return hashlib.file_digest(stream, "sha256").hexdigest()
