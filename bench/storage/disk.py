"""Follows how much is read from the disk beneath a folder, by any process."""

import os
import threading
import time
from pathlib import Path

INTERVAL_S = 0.02
SECTOR = 512  # in the kernel's statistics, whatever the disk's own


class DiskReads:
    def __init__(self, statistics: Path) -> None:
        self._descriptor = os.open(statistics, os.O_RDONLY)
        self.timeline = [self._read()]  # time.monotonic(), and bytes read by then
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    @classmethod
    def beneath(cls, folder: Path) -> "DiskReads | None":
        """None where no single block device holds the folder, as on a network or overlay file system."""
        device = folder.stat().st_dev
        try:
            return cls(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat"))
        except OSError:
            return None

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        os.close(self._descriptor)

    def _follow(self) -> None:
        while not self._closing.wait(INTERVAL_S):
            if (point := self._read())[1] != self.timeline[-1][1]:
                self.timeline.append(point)

    def _read(self) -> tuple[float, int]:
        return time.monotonic(), int(os.pread(self._descriptor, 256, 0).split()[2]) * SECTOR
