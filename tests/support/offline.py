"""Run as a script: the conformance suite for one library, with a count of its attempts to leave loopback.

Inside a fresh network namespace no such attempt has a route, and the kernel counts each.
"""

import fcntl
import json
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

from loaderbench import conformance
from loaderbench.results.load import read_results
from warm_server import WarmHost

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def attempts():
    lines = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0] + name: value
        for names, values in zip(lines[::2], lines[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    with suppress(FileNotFoundError):
        counters |= dict(line.split() for line in Path("/proc/net/snmp6").read_text().splitlines())
    # A name lookup shows as a datagram to nobody, where the resolver is on loopback.
    return sum(int(counters.get(name, 0)) for name in ("Ip:OutNoRoutes", "Ip6OutNoRoutes", "Udp:NoPorts"))


def bring_loopback_up():
    with socket.socket() as probe:
        probe.connect_ex(("127.0.0.1", 9))  # no route yet, so this proves that attempts are counted
        assert attempts() == 1
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    where, name, folder, modalities, *parts = sys.argv[1:]
    if where == "namespace":
        bring_loopback_up()
    with mock.patch("loaderbench.sweep.sweep.Host", WarmHost):
        failures = conformance.check(name, parts, Path(folder), modalities.split(","))
    (results,) = Path(folder).glob(f"{name}-*")
    passed = sorted(
        {(row["unit"], row["ranks"], row["storage"]) for row in read_results([results]).rows if row["status"] == "ok"}
    )
    tried = attempts() - 1 if where == "namespace" else None
    print(json.dumps({"failures": failures, "passed": passed, "attempts": tried}))
