"""Counts bytes by the kernel's own statistics, which puts nothing in the data's way."""

import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

DISK_INTERVAL_S, NETWORK_INTERVAL_S = 0.02, 0.05  # between samples; the interfaces take 0.3 ms to read
IDLE_S = 0.2  # for which an interface is watched before a trial, to see what other programs receive
SECTOR = 512  # in the kernel's statistics, whatever the disk's own


class ByteCounter:
    """Samples a total of the whole host on a thread, until it is closed."""

    def __init__(self, read_total: Callable[[], int], interval_s: float = DISK_INTERVAL_S, idle_s: float = 0) -> None:
        self._read_total, self._interval_s = read_total, interval_s
        before = read_total()
        time.sleep(idle_s)
        self._start = read_total()
        self.idle_rate = (self._start - before) / idle_s if idle_s else 0.0  # bytes a second
        self.timeline = [(time.monotonic(), 0)]  # time.monotonic(), and bytes by then
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _follow(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(self._interval_s)
            if (total := self._read_total() - self._start) != self.timeline[-1][1]:
                self.timeline.append((time.monotonic(), total))


def count_disk_reads(folder: Path) -> ByteCounter | None:
    """None where no single block device holds the folder, as on a network or overlay file system."""
    device = folder.stat().st_dev
    statistics = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    with suppress(OSError):
        return ByteCounter(lambda: int(statistics.read_bytes().split()[2]) * SECTOR)
    return None


def count_received(interface: str) -> ByteCounter:
    return ByteCounter(lambda: psutil.net_io_counters(pernic=True)[interface].bytes_recv, NETWORK_INTERVAL_S, IDLE_S)


def interface_to(url: str) -> str | None:
    """The name of the network interface through which this host reaches `url`, or None if it has no route."""
    parts = urlsplit(url)
    try:
        destinations = socket.getaddrinfo(parts.hostname, parts.port or 443, type=socket.SOCK_DGRAM)
    except OSError:
        return None
    names = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    for family, kind, _, _, destination in destinations:
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(destination)  # on a datagram socket this only looks up the route, and sends nothing
            source = probe.getsockname()[0]
            is_this_host = source == destination[0] or ipaddress.ip_address(source).is_loopback
            name = names.get("127.0.0.1" if is_this_host else source, "")
            return name if name in psutil.net_io_counters(pernic=True) else None
    return None
