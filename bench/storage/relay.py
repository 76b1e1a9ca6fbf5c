"""The proxy: passes bytes on unchanged, so that signatures stay valid, delays and paces them, and counts them.

It runs as a script on the standard library alone. It prints its port, answers each line of its input with its
counts, and ends when that input closes, however its parent ended.

A whole round trip is spent before a request goes on, and none on the reply. A client cannot tell that from half each
way, and a long transfer is then slowed by nothing but the bandwidth.
"""

import json
import os
import random
import re
import resource
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|DELETE|OPTIONS) ")
STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
CHUNK = 256 * 1024
TICK_S = 0.002  # the resolution of the timeline, and the longest that one chunk holds a capped link
CATCH_UP_S = 0.02  # how much lateness of our own a running transfer, or the next requests, may make up for
CATCH_UP_SHARE = 0.2  # of one round trip
SHORTEST_SLEEP_S = 0.0001  # a shorter one would take this long anyway


@dataclass(frozen=True)
class Shape:
    rtt_ms: float = 0.0
    jitter_ms: float = 0.0
    min_ms: float = 0.0
    mbps: float | None = None

    def round_trip_s(self, draws: random.Random) -> float:
        """A gamma distribution above the minimum: it has the given mean and spread, and a real link's long tail."""
        if not self.jitter_ms:
            return self.rtt_ms / 1000
        excess = self.rtt_ms - self.min_ms
        return (self.min_ms + draws.gammavariate((excess / self.jitter_ms) ** 2, self.jitter_ms**2 / excess)) / 1000


@dataclass
class Counts:
    requests: int = 0
    asked_s: float = 0.0  # the requests' round trips as drawn
    held_s: float = 0.0  # the same round trips as measured
    server_s: float = 0.0  # from each request to the first byte of its reply
    handshake_s: float | None = None  # the quickest one with the server, taken as the real link's round trip
    statuses: dict[str, int] = field(default_factory=dict)
    unreachable: dict[str, int] = field(default_factory=dict)  # connections to the server that failed, by cause
    timeline: list[tuple[float, int]] = field(default_factory=list)  # time.monotonic(), and bytes delivered by then
    cpu_s: float = 0.0


class Wire:
    """One direction of the link. The chunks of all connections queue for it."""

    def __init__(self, mbps: float | None) -> None:
        self.rate = mbps * 1e6 / 8 if mbps else None
        self.chunk = min(CHUNK, max(1500, int(self.rate * TICK_S))) if self.rate else CHUNK
        self.free_at = 0.0
        self.lock = threading.Lock()

    def carry(self, size: int, is_first: bool) -> None:
        if self.rate:
            with self.lock:
                start = max(self.free_at, time.monotonic() - (0 if is_first else CATCH_UP_S))
                due = self.free_at = start + size / self.rate
            sleep_until(due)


class Relay:
    def __init__(self, server: tuple[str, int], shape: Shape, seed: int) -> None:
        self.server, self.shape = server, shape
        self.draws = random.Random(seed)
        self.up, self.down = Wire(shape.mbps), Wire(shape.mbps)
        self.counts, self.lock = Counts(), threading.Lock()
        self.cpu_before = time.process_time()
        self.owed_s = 0.0

    def serve(self, listener: socket.socket) -> None:
        try:
            while True:
                client, _ = listener.accept()
                threading.Thread(target=self.connect, args=(client,), daemon=True).start()
        finally:
            os._exit(1)  # out of files or threads: exit, or the trial would hang instead of failing

    def connect(self, client: socket.socket) -> None:
        with client:
            try:
                server = self.dial()
            except OSError as error:
                with self.lock:
                    tally(self.counts.unreachable, (error.strerror or str(error)).lower())
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # close with a reset
                return
            with server:
                time.sleep(self.shape.round_trip_s(self.draws))  # the handshake
                Connection(self, client, server).run()

    def dial(self) -> socket.socket:
        failure = OSError("no address")
        for *_, address in socket.getaddrinfo(*self.server, type=socket.SOCK_STREAM):
            began = time.monotonic()  # after the name is looked up, which is no part of a round trip
            try:
                server = socket.create_connection((str(address[0]), self.server[1]), timeout=10)
            except OSError as error:
                failure = error
                continue
            with self.lock:
                self.counts.handshake_s = min(time.monotonic() - began, self.counts.handshake_s or float("inf"))
            server.settimeout(None)
            return server
        raise failure

    def hold(self) -> tuple[float, float]:
        """Wait for a round trip, and return it as drawn and as it turned out.

        A sleep always ends late, by milliseconds on a busy machine, so later ones are cut short to keep the mean true.
        """
        arrived = time.monotonic()
        with self.lock:
            drawn = self.shape.round_trip_s(self.draws)
            repaid = min(self.owed_s, CATCH_UP_SHARE * drawn, drawn - self.shape.min_ms / 1000)
            self.owed_s -= repaid
        sleep_until(arrived + drawn - repaid)
        held = time.monotonic() - arrived
        with self.lock:
            self.owed_s = min(self.owed_s + held - (drawn - repaid), CATCH_UP_S)
        return drawn, held

    def delivered(self, size: int) -> None:
        with self.lock:
            now, timeline = time.monotonic(), self.counts.timeline
            before, total = timeline[-1] if timeline else (0.0, 0)
            if before // TICK_S == now // TICK_S:
                timeline.pop()
            timeline.append((now, total + size))

    def report(self) -> str:
        with self.lock:
            self.counts.cpu_s = time.process_time() - self.cpu_before
            return json.dumps(vars(self.counts))


class Connection:
    """Client and server take turns, as HTTP/1.1 has them do. With a thread each, their waits hold up no other."""

    def __init__(self, relay: Relay, client: socket.socket, server: socket.socket) -> None:
        self.relay, self.client, self.server = relay, client, server
        self.asked_at: float | None = None  # set while the server owes a reply
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self) -> None:
        replies = threading.Thread(target=self.pass_replies, daemon=True)
        replies.start()
        ending = socket.SHUT_RDWR
        with suppress(OSError):
            self.pass_requests()
            ending = socket.SHUT_WR  # the client has finished sending, and may still be reading
        with suppress(OSError):
            self.server.shutdown(ending)
        replies.join()

    def pass_requests(self) -> None:
        relay, counts = self.relay, self.relay.counts
        while data := self.client.recv(relay.up.chunk):
            if is_first := self.asked_at is None:
                drawn, held = relay.hold()
                self.asked_at = time.monotonic()
                if REQUEST.match(data):
                    with relay.lock:
                        counts.requests += 1
                        counts.asked_s += drawn
                        counts.held_s += held
            relay.up.carry(len(data), is_first)
            self.server.sendall(data)

    def pass_replies(self) -> None:
        relay, counts = self.relay, self.relay.counts
        with suppress(OSError):
            while data := self.server.recv(relay.down.chunk):
                asked_at, self.asked_at = self.asked_at, None
                if asked_at is not None and (status := STATUS.match(data)):
                    with relay.lock:
                        counts.server_s += time.monotonic() - asked_at
                        tally(counts.statuses, status[1].decode())
                relay.down.carry(len(data), asked_at is not None)
                relay.delivered(len(data))
                self.client.sendall(data)
        with suppress(OSError):
            self.client.shutdown(socket.SHUT_RDWR)


def tally(counter: dict[str, int], name: str) -> None:
    counter[name] = counter.get(name, 0) + 1


def sleep_until(due: float) -> None:
    if (left := due - time.monotonic()) > SHORTEST_SLEEP_S:
        time.sleep(left)


def main() -> None:
    host, port, shape, seed = json.loads(sys.argv[1])
    with suppress(ValueError, OSError):  # two files for each connection of each worker
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    host.encode("idna")  # loads a codec, which the first connection would wait for
    relay = Relay((host, port), Shape(**shape), seed)
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    threading.Thread(target=relay.serve, args=(listener,), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(relay.report(), flush=True)


if __name__ == "__main__":
    main()
