"""Delays are asserted from below only, which a busy machine cannot break. benchmarks/network.py has the accuracy."""

import http.client
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from types import SimpleNamespace

import pytest
import yaml

from loaderbench.datasets.location import Location, S3Access
from loaderbench.storage import relay
from loaderbench.storage.link import Link, Proxy
from loaderbench.storage.relay import Counts, Shape
from storing import closed_port, serving

DATA = random.Random(0).randbytes(3_000_000)


class Bytes(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(DATA[: int(self.path[1:])])

    def do_PUT(self):
        self.answer(self.rfile.read(int(self.headers["Content-Length"])))

    def answer(self, body):
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def linked(shape, handler=Bytes):
    with serving(handler) as server, closing(Proxy(server.endpoint, shape)) as proxy:
        yield Link(Location("unused"), "warm", proxy=proxy, shape=shape)


def connect(link):
    return closing(http.client.HTTPConnection(link.proxy.endpoint.removeprefix("http://"), timeout=20))


def seconds_for(connection, size):
    start = time.monotonic()
    connection.request("GET", f"/{size}")
    assert connection.getresponse().read() == DATA[:size]
    return time.monotonic() - start


@pytest.mark.parametrize(("name", "mean", "spread", "least"), [("aws", 17.3, 1.3, 14.8), ("wifi", 59.2, 58.5, 8.8)])
def test_the_presets_draw_the_papers_round_trips(name, mean, spread, least):
    shape, draws = (
        Shape(**yaml.safe_load((files("loaderbench.conf") / f"network/{name}.yaml").read_text())),
        random.Random(0),
    )
    drawn = [1000 * shape.round_trip_s(draws) for _ in range(50_000)]
    assert statistics.fmean(drawn) == pytest.approx(mean, rel=0.02)
    assert statistics.pstdev(drawn) == pytest.approx(spread, rel=0.03)
    assert least <= min(drawn) < least + 0.3


def test_a_request_takes_a_round_trip_and_a_new_connection_another():
    with linked(Shape(rtt_ms=50)) as link, connect(link) as connection:
        assert seconds_for(connection, 10) >= 0.1
        assert seconds_for(connection, 10) >= 0.04  # it may make up for a late first one
        assert link.metrics()["rtt_ms"] >= 50


def test_late_wake_ups_are_made_up_for(monkeypatch):
    now = [0.0]
    late = SimpleNamespace(
        monotonic=lambda: now[0], sleep=lambda seconds: now.__setitem__(0, now[0] + seconds + 0.002), process_time=float
    )
    monkeypatch.setattr(relay, "time", late)
    link = relay.Relay(("unused", 0), Shape(rtt_ms=20, jitter_ms=2, min_ms=10), seed=0)
    drawn, held = zip(*(link.hold() for _ in range(200)), strict=True)
    assert statistics.fmean(held) == pytest.approx(statistics.fmean(drawn), rel=0.002)


def test_a_long_transfer_is_one_request_with_one_delay():
    with linked(Shape(rtt_ms=30)) as link, connect(link) as connection:
        connection.request("PUT", "/", DATA, {"Expect": "100-continue"})
        assert connection.getresponse().read() == DATA
        counts = link.settle()
    assert (counts.requests, counts.asked_s) == (1, 0.03)


def test_connections_do_not_wait_for_each_other():
    together = threading.Barrier(8, timeout=10)

    class Meeting(Bytes):
        def do_GET(self):
            together.wait()
            super().do_GET()

    def fetch(size):
        with connect(link) as connection:
            seconds_for(connection, size)

    with linked(Shape(rtt_ms=20), Meeting) as link, ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, [1000] * 8))
        assert link.metrics()["requests"] == 8


def test_connections_share_the_cap():
    def fetch(size):
        with connect(link) as connection:
            seconds_for(connection, size)

    with linked(Shape(mbps=80)) as link, ThreadPoolExecutor(3) as pool:
        start = time.monotonic()
        list(pool.map(fetch, [1_000_000] * 3))
        assert time.monotonic() - start >= 0.3


def test_bytes_are_counted_when_they_pass():
    with linked(Shape()) as link, connect(link) as connection:
        instants = [time.monotonic()]
        for size in (100_000, 2_000_000):
            seconds_for(connection, size)
            time.sleep(0.01)
            instants.append(time.monotonic())
        assert link.fetched(*instants[:2]) == pytest.approx(100_000, abs=100)
        assert link.fetched(*instants[1:]) == pytest.approx(2_000_000, abs=100)
        assert link.metrics()["transferred_mb"] == pytest.approx(2.1, abs=0.001)
        assert link.metrics()["requests"] == 2


def test_a_refused_connection_is_passed_on_and_named():
    with closed_port() as endpoint, closing(Proxy(endpoint, Shape())) as proxy:
        link = Link(Location("unused"), "warm", proxy=proxy)
        with connect(link) as connection, pytest.raises(ConnectionError):
            seconds_for(connection, 1)
        assert "connection refused" in link.trouble()


def test_a_dead_proxy_leaves_the_cells_empty():
    with linked(Shape()) as link:
        link.proxy.process.kill()
        link.proxy.process.wait()
        assert (link.metrics(), link.fetched(0, time.monotonic())) == ({}, None)
        assert "the proxy died" in link.trouble()
        assert "the proxy died" in link.warnings()[0].text


@pytest.mark.parametrize(
    ("changes", "server_cpu_s", "warning"),
    [
        ({}, 0.1, None),
        ({"cpu_s": 9.0}, 0, "proxy was a bottleneck, busy for 90%"),
        ({}, 1e4, "server was a bottleneck, taking"),
        ({"server_s": 3.0}, 0, "adding 30 ms"),
        ({"held_s": 2.5}, 0, "25.0 ms instead of 20.0"),
        ({"statuses": {"200": 93, "503": 7}}, 0, "7 of 100 requests were answered 503"),
    ],
)
def test_each_bottleneck_has_its_warning(changes, server_cpu_s, warning):
    class Recorded:
        readings = iter([0, server_cpu_s])

        def cpu_s(self):
            return next(self.readings)

        def death(self):
            return None

        def counts(self):
            calm = {"requests": 100, "asked_s": 2.0, "held_s": 2.02, "timeline": [(0, 1), (10, 2)], "cpu_s": 0.1}
            return Counts(**calm | changes)

    location = Location("s3://bucket", S3Access("", ""))
    warnings = Link(location, "warm", server=Recorded(), proxy=Recorded(), shape=Shape(20)).warnings()
    assert [warning in each.text for each in warnings] == ([True] if warning else [])
