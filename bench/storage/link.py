"""The way from one trial to its data, and what was seen along it."""

import json
import subprocess
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from loaderbench.cores import usable_cores
from loaderbench.datasets.location import Location
from loaderbench.formatting import byte_size
from loaderbench.processes import end_session
from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.storage import relay
from loaderbench.storage.access import StorageError
from loaderbench.storage.counters import ByteCounter
from loaderbench.storage.minio import Server
from loaderbench.storage.relay import Counts, Shape

CACHE_TOLERANCE = 0.05
OTHER_TRAFFIC = 0.05  # of the bytes that an interface counted
BUSY_PROXY = 0.8  # of the one core that it can use
BUSY_MACHINE = 0.25  # of all cores, for server and proxy together
SHORTEST_S = 0.5  # over less traffic than this, shares of CPU time are noise


class Proxy:
    """A link of the given shape to an http endpoint. Clients use `self.endpoint` instead."""

    def __init__(self, endpoint: str, shape: Shape, seed: int = 0) -> None:
        server = urlsplit(endpoint)
        arguments = json.dumps([server.hostname, server.port or 80, vars(shape), seed])
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", relay.__file__, arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self._questions, self._answers = self.process.stdin, self.process.stdout
        if not (port := self._answers.readline().strip()):
            self.close()
            raise StorageError("The proxy did not start: see its message above.")
        self.endpoint = f"http://127.0.0.1:{port}"

    def counts(self) -> Counts | None:
        """All that has passed so far, or None if the proxy has died."""
        with suppress(OSError, ValueError):
            print(file=self._questions, flush=True)
            return Counts(**json.loads(self._answers.readline()))
        return None

    def close(self) -> None:
        end_session(self.process)


@dataclass
class Link:
    """Query it only after the trial: the first query fixes the counts."""

    location: Location
    cache: str
    cached_share: float | None = None
    disk: ByteCounter | None = None
    server: Server | None = None
    proxy: Proxy | None = None
    shape: Shape | None = None
    interface: ByteCounter | None = None  # for a store with no proxy before it
    have_keys_expired: Callable[[], bool] = lambda: False
    _counts: Counts | None = field(default=None, init=False)
    _server_cpu_s: float | None = field(default=None, init=False)
    _is_settled: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self._server_cpu_before = self.server.cpu_s() if self.server else None

    def settle(self) -> Counts | None:
        if not self._is_settled:
            self._is_settled = True
            if self.interface:
                self.interface.close()
            self._counts = self.proxy.counts() if self.proxy else None
            if self.server and self._server_cpu_before is not None and (now := self.server.cpu_s()) is not None:
                self._server_cpu_s = now - self._server_cpu_before
        return self._counts

    def fetched(self, start: float, end: float) -> int | None:
        """Bytes that came from storage between two instants of time.monotonic(), or None if they were not counted."""
        source = self.settle() or self.interface or self.disk
        if source is None:
            return None

        def total_by(instant: float) -> int:
            passed = bisect_right(source.timeline, instant, key=lambda point: point[0])
            return source.timeline[passed - 1][1] if passed else 0

        return total_by(end) - total_by(start)

    def metrics(self) -> Metrics:
        counts, metrics = self.settle(), Metrics()
        if self.cached_share is not None:
            metrics["cached_share"] = self.cached_share
        if self._server_cpu_s is not None:
            metrics["server_cpu_s"] = self._server_cpu_s
        if self.interface:
            metrics["transferred_mb"] = self.interface.timeline[-1][1] / 1e6
        if counts:
            metrics["requests"] = counts.requests
            metrics["transferred_mb"] = counts.timeline[-1][1] / 1e6 if counts.timeline else 0.0
            metrics["proxy_cpu_s"] = counts.cpu_s
            if self.shape and counts.requests:
                metrics["rtt_ms"] = 1000 * (counts.held_s / counts.requests + (counts.handshake_s or 0))
        return metrics

    def warnings(self) -> list[CodedWarning]:
        counts = self.settle()
        warnings = [*self._cache_warnings(), *self._interface_warnings()]
        if counts and counts.requests and counts.timeline:
            warnings += [*self._load_warnings(counts), *self._link_warnings(counts)]
        if (self.server and self.server.death()) or (self.proxy and (counts is None or counts.unreachable)):
            warnings.append(("storage_fault", f"The loader went on through a fault {self.trouble()}: measure again"))
        return [CodedWarning(code, f"{text}.") for code, text in warnings]

    def trouble(self) -> str | None:
        """What went wrong on the storage's side, to go with a failed trial's own message."""
        counts = self.settle()
        causes = []
        if self.server and (death := self.server.death()):
            causes.append(f"the MinIO server died ({death})")
        if self.proxy and counts is None:
            causes.append("the proxy died")
        if self.have_keys_expired():
            causes.append(
                "the temporary keys have expired, so sign in again, and for a long trial use keys that last longer, "
                "as with a profile's duration_seconds"
            )
        if counts:
            causes += [f"{times} of the connections to it failed ({why})" for why, times in counts.unreachable.items()]
            causes += [
                f"{times} of its replies were {code}" for code, times in counts.statuses.items() if code >= "400"
            ]
        return f"(Storage: {'; '.join(causes)}.)" if causes else None

    def _cache_warnings(self) -> Iterator[tuple[str, str]]:
        share = self.cached_share
        if self.cache == "warm":
            if share is not None and share < 1 - CACHE_TOLERANCE:
                yield (
                    "not_warm",
                    f"Only {share:.0%} of the data stayed in memory: lower dataset.samples, or use cache=cold",
                )
        elif self.location.s3 and not self.server:
            yield "remote_cache", "cache=cold cannot empty the caches of a server that runs elsewhere: empty them there"
        elif share is None:
            yield (
                "cache_unchecked",
                "cache=cold could not be checked: set data_dir to a folder of your own on a local disk",
            )
        elif share > CACHE_TOLERANCE:
            yield (
                "not_cold",
                f"{share:.0%} of the data stayed in memory despite cache=cold: "
                "set data_dir to a real disk, and close programs that use the files",
            )

    def _interface_warnings(self) -> Iterator[tuple[str, str]]:
        if self.interface:
            (began, _), (ended, total) = self.interface.timeline[0], self.interface.timeline[-1]
            if self.interface.idle_rate * (ended - began) > OTHER_TRAFFIC * total:
                yield (
                    "other_traffic",
                    f"Other programs were receiving {byte_size(self.interface.idle_rate)}/s before the trial, "
                    "and transferred_mb includes their share: close them, and measure again",
                )

    def _load_warnings(self, counts: Counts) -> Iterator[tuple[str, str]]:
        seconds = counts.timeline[-1][0] - counts.timeline[0][0]
        if seconds < SHORTEST_S:
            return
        if (busy := counts.cpu_s / seconds) > BUSY_PROXY:
            remedy = "lower network.mbps" if self.shape else "set storage.count=false"
            yield "proxy_busy", f"The proxy was a bottleneck, busy for {busy:.0%} of a core: {remedy}"
        cores = usable_cores()
        if self._server_cpu_s and (taken := (self._server_cpu_s + counts.cpu_s) / seconds / cores) > BUSY_MACHINE:
            yield (
                "server_busy",
                f"The storage server was a bottleneck, taking {taken:.0%} of the {cores} cores with its proxy: "
                "run it on another machine and set storage.endpoint",
            )

    def _link_warnings(self, counts: Counts) -> Iterator[tuple[str, str]]:
        if errors := {code: times for code, times in counts.statuses.items() if code >= "500" or code == "429"}:
            yield (
                "server_errors",
                f"{sum(errors.values())} of {counts.requests} requests were answered {' or '.join(errors)}, "
                "and retries take time: measure again when the server is less busy",
            )
        if not (self.shape and self.shape.rtt_ms):
            return
        asked, held, server = (1000 * s / counts.requests for s in (counts.asked_s, counts.held_s, counts.server_s))
        if held > 1.1 * asked:
            yield (
                "link_late",
                f"The simulated round trip took {held:.1f} ms instead of {asked:.1f}, as the proxy had to wait "
                "for a core: lower workers, or close other programs",
            )
        if server > max(asked / 2, 5):
            yield (
                "server_slow",
                f"The storage server was a bottleneck, adding {server:.0f} ms to each round trip of {asked:.0f} ms: "
                "lower workers, or set storage.endpoint to a faster one",
            )
