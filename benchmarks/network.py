"""Does the simulated link do what it is set to? Measured from a client's side, against a server that only sends."""

import argparse
import multiprocessing
import socket
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.resources import files

import yaml

from loaderbench.storage.link import Proxy
from loaderbench.storage.relay import Shape

TOLERANCE = 0.1
UNSHAPED_MB_S = 200
BLOCK = memoryview(bytes(2**20))


def serve(listener: socket.socket) -> None:
    """Answers `GET N` with N bytes."""

    def answer(connection: socket.socket) -> None:
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while request := connection.recv(100):
                for left in range(int(request.split()[1]), 0, -len(BLOCK)):
                    connection.sendall(BLOCK[:left])

    while True:
        threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()


def fetch_times(proxy: Proxy, size: int, requests: int) -> list[tuple[float, float]]:
    """When each request on one connection began and ended, after one that paid for the handshake."""
    buffer, times = bytearray(len(BLOCK)), []
    with socket.create_connection(("127.0.0.1", int(proxy.endpoint.rpartition(":")[2]))) as connection:
        for wanted in [1] + [size] * requests:
            start = time.monotonic()
            connection.sendall(b"GET %d" % wanted)
            while wanted:
                if not (received := connection.recv_into(buffer)):
                    raise ConnectionError("The proxy closed the connection")
                wanted -= received
            times.append((start, time.monotonic()))
    return times[1:]


def load(endpoint: str, shape: Shape, connections: int, size: int, requests: int) -> tuple[list[float], float, float]:
    """Each request's milliseconds, the MB/s of them all, and the round trip that the proxy itself reports."""
    with closing(Proxy(endpoint, shape)) as proxy, ThreadPoolExecutor(connections) as pool:
        runs = pool.map(lambda _: fetch_times(proxy, size, requests), range(connections))
        times = [pair for run in runs for pair in run]
        counts = proxy.counts()
    assert counts is not None
    seconds = max(end for _, end in times) - min(start for start, _ in times)
    reported = 1000 * counts.held_s / counts.requests
    return [1000 * (end - start) for start, end in times], len(times) * size / 1e6 / seconds, reported


def report(what: str, measured: float, target: str, is_met: bool) -> bool:
    print(f"{what:<48}{measured:9.1f}   target {target}   {'ok' if is_met else 'MISSED'}")
    return is_met


def compare(what: str, measured: float, setting: float) -> bool:
    return report(what, measured, f"{setting:g} ± {TOLERANCE:.0%}", abs(measured / setting - 1) <= TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    seconds = parser.parse_args().seconds
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"

    presets = files("loaderbench.conf") / "network"
    shapes = {name: Shape(**yaml.safe_load((presets / f"{name}.yaml").read_text())) for name in ("aws", "wifi")}
    met = []
    for name, shape in (shapes | {"custom": Shape(rtt_ms=5, mbps=20)}).items():
        assert shape.mbps is not None
        connections = max(2, round(shape.rtt_ms))  # about a thousand requests a second
        trips, _, reported = load(endpoint, shape, connections, 1, max(2, round(1000 * seconds / shape.rtt_ms)))
        met.append(
            compare(f"{name}: round trip on {connections} connections, ms", statistics.fmean(trips), shape.rtt_ms)
        )
        met.append(compare(f"{name}: round trip as recorded, ms", reported, shape.rtt_ms))
        print(f"{name}: spread {statistics.stdev(trips):.1f} ms (set {shape.jitter_ms:g}), minimum {min(trips):.1f} ms")
        for connections in (1, 8):
            _, rate, _ = load(endpoint, shape, connections, int(shape.mbps * 1e6 / 8 * seconds / connections), 1)
            met.append(compare(f"{name}: bandwidth on {connections} connections, Mbit/s", 8 * rate, shape.mbps))
    for name, shape in {"unshaped": Shape(), "100 ms, no cap": Shape(rtt_ms=100)}.items():
        _, rate, _ = load(endpoint, shape, 1, int(500e6 * seconds), 1)
        met.append(report(f"{name}: one transfer, MB/s", rate, f"≥ {UNSHAPED_MB_S}", rate >= UNSHAPED_MB_S))
    trips, _, _ = load(endpoint, Shape(), 1, 1, 2000)
    print(f"unshaped: a round trip through the proxy takes {statistics.median(trips):.2f} ms")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
