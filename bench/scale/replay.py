"""
A discrete-event replay of ranks that each fetch a batch, pass the barrier, and step.

As in a live run, a rank's counter goes up when its batch arrives: under BSP all then wait for the slowest batch.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import accumulate, count, cycle
from operator import sub
from random import Random
from statistics import median
from typing import Any, NamedTuple, Protocol

from loaderbench.errors import UsageError
from loaderbench.ranks.barrier import Barrier

BatchTime = tuple[float, int]  # the seconds since the batch before, and its samples


def worker_times(waits: Sequence[float], workers: int, depth: int) -> list[float]:
    """The time that each batch took its worker, from the waits for a `DataLoader` that nothing else held up.

    Workers take turns, and a batch is asked for when the one `depth` before it is delivered. One that was not waited
    for was finished at some unseen time: halfway, or as soon as the usual batch if it stood behind a stall.
    """
    arrived, mean_wait = list(accumulate(waits)), sum(waits) / len(waits)
    free, times, usual = [0.0] * workers, [], median(map(sub, arrived[workers:], arrived))
    for index, wait in enumerate(waits):
        begun = max(free[index % workers], arrived[index - depth] if index >= depth else 0)
        seconds = arrived[index] - begun
        times.append(seconds if wait > mean_wait / 10 else min(seconds / 2, usual))
        free[index % workers] = begun + times[-1]
    return times


class Trace:
    """
    The batches stay in their measured order, so bursts and stalls come as they did.

    A rank goes round them in laps. Each lap starts at a random burst, so that no two ranks stay in phase.
    """

    def __init__(self, windows: Iterable[Sequence[BatchTime]]) -> None:
        self._batches: list[BatchTime] = []
        self._bursts: list[int] = []
        for window in windows:
            # A burst is a long wait and the short ones after it. Joins fall only between bursts.
            times = [seconds for seconds, _ in window]
            long = min(sum(times) / len(times), max(times))
            starts = [index for index, seconds in enumerate(times) if seconds >= long]
            self._bursts += [len(self._batches) + start - starts[0] for start in starts]
            self._batches += [*window[starts[0] :], *window[: starts[0]]]

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def samples_per_s(self) -> float:
        return sum(samples for _, samples in self._batches) / sum(seconds for seconds, _ in self._batches)

    def stream(self, rng: Random) -> Iterator[BatchTime]:
        batches, size = self._batches, len(self)
        gone = rng.randrange(size)  # of the first lap: ranks do not all start with a long wait
        while True:
            start = rng.choice(self._bursts)
            for index in range(start + gone, start + size):
                yield batches[index % size]
            gone = 0


@dataclass(frozen=True)
class Feed:
    """A loader as the replay sees it."""

    trace: Trace
    depth: int = 0  # batches that may be ready or under way; with 0, a batch is loaded when it is asked for
    sample_bytes: float = 0.0
    workers: int = 1  # that make whole batches in turn; the trace holds the time that each took its worker


@dataclass(frozen=True, kw_only=True)
class Cluster:
    ranks: int
    step_ms: float = 0.0
    stragglers: float = 0.0  # the share of the ranks, the last ones, whose step is slower
    slowdown: float = 1.0
    tail: float | None = None  # a batch takes over f times its measured time with chance f ** -tail
    churn: float = 0.0  # the chance that a rank leaves after a step
    away_s: float = 10.0  # the mean time until another takes its place
    storage_mbps: float | None = None  # megabits a second, for all ranks together
    seed: int = 0

    @property
    def slow_ranks(self) -> int:
        return round(self.stragglers * self.ranks)  # as a live run does

    def step_s(self, rank: int) -> float:
        return self.step_ms / 1000 * (self.slowdown if rank >= self.ranks - self.slow_ranks else 1)

    def alone(self) -> "Cluster":
        """One rank that nothing disturbs: the reference for efficiency."""
        return Cluster(ranks=1, step_ms=self.step_ms, seed=self.seed)


class Progress:
    """Steps completed by each rank, with the least and the most among those that are present."""

    def __init__(self, ranks: int) -> None:
        self.completed = [0] * ranks
        self.seen: list[float] = [0] * ranks  # by peers: a rank that has left is never behind
        self.least = self.most = self.widest = 0
        self._ranks_at = defaultdict(int, {0: ranks})

    def advance(self, rank: int) -> None:
        before = self.completed[rank]
        self._enter(rank, before + 1)
        self._vacate(before)
        if self.most - self.least > self.widest:
            self.widest = self.most - self.least

    def leave(self, rank: int) -> None:
        self.seen[rank] = math.inf
        self._vacate(self.completed[rank])

    def join(self, rank: int) -> None:
        """A newcomer starts no further back than the slowest, as one that loads the current weights does."""
        completed = max(self.completed[rank], self.least)
        if not self._ranks_at:
            self.least = self.most = completed
        self._enter(rank, completed)

    def _enter(self, rank: int, completed: int) -> None:
        self.seen[rank] = self.completed[rank] = completed
        self._ranks_at[completed] += 1
        if completed > self.most:
            self.most = completed

    def _vacate(self, completed: int) -> None:
        ranks_at = self._ranks_at
        ranks_at[completed] -= 1
        if not ranks_at[completed]:
            ranks_at.pop(completed)
            if completed == self.least:
                self.least = min(ranks_at, default=completed)
            if completed == self.most:
                self.most = max(ranks_at, default=completed)


class Gate(ABC):
    """A barrier in the replay: it holds back the ranks that are too far ahead."""

    def __init__(self, barrier: Barrier, progress: Progress) -> None:
        self.barrier, self.progress = barrier, progress

    @abstractmethod
    def admits(self, rank: int) -> bool:
        """Whether a rank that has its batch may step now. If not, `released` names it later."""

    @abstractmethod
    def released(self, by: int) -> Sequence[int]:
        """The ranks that may step now that this one has completed a step, or has left."""


class AllPeers(Gate):
    """Checks only the slowest rank, which is the same as checking all, at a cost that does not grow with the ranks."""

    def __init__(self, barrier: Barrier, progress: Progress) -> None:
        super().__init__(barrier, progress)
        self._waiting: dict[int, list[int]] = defaultdict(list)  # by threshold
        self._least = 0  # when they were last looked at

    def admits(self, rank: int) -> bool:
        threshold = self.barrier.threshold(self.progress.completed[rank])
        if self.progress.least < threshold:
            self._waiting[threshold].append(rank)
        return self.progress.least >= threshold

    def released(self, by: int) -> Sequence[int]:
        if self._least == self.progress.least:
            return ()
        self._least = self.progress.least
        met = [threshold for threshold in self._waiting if threshold <= self._least]
        return [rank for threshold in met for rank in self._waiting.pop(threshold)]


class SampledPeers(Gate):
    """A rank watches the slowest of its sample, and looks at the sample again when that one has caught up."""

    def __init__(self, barrier: Barrier, progress: Progress, rng: Random) -> None:
        super().__init__(barrier, progress)
        self._rng, self._ranks = rng, len(progress.seen)
        self._watchers: list[dict[int, list[tuple[int, Sequence[int]]]]] = [{} for _ in progress.seen]  # by threshold

    def admits(self, rank: int) -> bool:
        threshold = self.barrier.threshold(self.progress.completed[rank])
        if self.progress.least >= threshold:
            return True  # no sample of peers could hold it back
        peers = self.barrier.peers(rank, self._ranks, self._rng)
        return not peers or self._passes(rank, peers, threshold)

    def released(self, by: int) -> Sequence[int]:
        watchers, seen = self._watchers[by], self.progress.seen[by]
        if not watchers:
            return ()
        met = [threshold for threshold in watchers if threshold <= seen]
        return [rank for at in met for rank, peers in watchers.pop(at) if self._passes(rank, peers, at)]

    def _passes(self, rank: int, peers: Sequence[int], threshold: int) -> bool:
        seen = self.progress.seen
        slowest = min(peers, key=seen.__getitem__)
        if seen[slowest] < threshold:
            self._watchers[slowest].setdefault(threshold, []).append((rank, peers))
        return seen[slowest] >= threshold


def _gate_for(barrier: Barrier, progress: Progress, rng: Random) -> Gate:
    return AllPeers(barrier, progress) if barrier.sample is None else SampledPeers(barrier, progress, rng)


class Learner(Protocol):
    def begin(self, rank: int, now: float) -> None: ...

    def complete(self, rank: int, now: float) -> None: ...


class Throughput(NamedTuple):
    samples_per_s: float
    step_spread: float  # the steps between the first rank and the last, on average


@dataclass(slots=True)
class _Load:
    rank: "_Rank"
    backlog: deque["_Load"]  # its worker's, of which the first is under way
    seconds: float
    samples: int
    is_ready: bool = False


@dataclass(slots=True)
class _Rank:
    number: int
    step_s: float
    rng: Random  # one for each rank, so that a rank gets the same batches under every barrier
    batches: Iterator[BatchTime]
    backlogs: Iterator[deque[_Load]]  # of the workers, in turn
    queue: deque[_Load] = field(default_factory=deque)  # asked for, and delivered in this order
    holding: int | None = None  # the samples of the batch in hand
    left: bool = False


class Replay:
    def __init__(self, feed: Feed, cluster: Cluster, barrier: Barrier, learner: Learner | None = None) -> None:
        self.feed, self.cluster, self.learner = feed, cluster, learner
        self.now, self.steps, self.samples = 0.0, 0, 0
        self.progress = Progress(cluster.ranks)
        self._spread_s = 0.0  # the spread, summed over time
        self._gate = _gate_for(barrier, self.progress, Random(f"{cluster.seed} peers"))
        self._events: list[tuple[float, int, Callable[[Any], None], _Rank | _Load]] = []
        self._order = count()
        self._link_s = 8 * feed.sample_bytes / (1e6 * cluster.storage_mbps) if cluster.storage_mbps else 0.0
        self._link_free = 0.0
        self._ranks = [self._new_rank(number, Random(f"{cluster.seed} {number}")) for number in range(cluster.ranks)]
        for rank in self._ranks:
            self._load(rank)

    def run(self, steps: float = math.inf, seconds: float = math.inf) -> None:
        """Go on until the ranks together have completed that many steps, or until that time."""
        events, progress = self._events, self.progress
        while self.steps < steps and events[0][0] <= seconds:
            time, _, happen, subject = heappop(events)
            self._spread_s += (time - self.now) * (progress.most - progress.least)
            self.now = time
            happen(subject)

    def pace(self, steps: int) -> Throughput:
        """Over `steps` a rank, less the first fifth. No rank stops early, so all share the window."""
        self.run(self.cluster.ranks * (steps // 5))
        start, samples, spread_s = self.now, self.samples, self._spread_s
        self.run(self.cluster.ranks * steps)
        if self.now == start:
            raise UsageError(f"No time passed in {steps} steps, which all fell within one burst: raise --steps.")
        return Throughput(
            (self.samples - samples) / (self.now - start), (self._spread_s - spread_s) / (self.now - start)
        )

    def _new_rank(self, number: int, rng: Random) -> _Rank:
        batches = self.feed.trace.stream(Random(rng.random()))
        if tail := self.cluster.tail:
            stretch = Random(rng.random()).paretovariate
            batches = ((seconds * stretch(tail), samples) for seconds, samples in batches)
        return _Rank(
            number, self.cluster.step_s(number), rng, batches, cycle(deque() for _ in range(self.feed.workers))
        )

    def _at(self, time: float, happen: Callable[[Any], None], subject: _Rank | _Load) -> None:
        heappush(self._events, (time, next(self._order), happen, subject))

    def _load(self, rank: _Rank) -> None:
        """Ask for batches while there is room in the queue. Without one, only when the rank needs a batch."""
        room = max(self.feed.depth, 1 if rank.holding is None else 0)
        while len(rank.queue) < room:
            load = _Load(rank, next(rank.backlogs), *next(rank.batches))
            rank.queue.append(load)
            load.backlog.append(load)
            if len(load.backlog) == 1:
                self._start(load)

    def _start(self, load: _Load) -> None:
        ready = self.now + load.seconds
        if self._link_s:  # batches cross the shared link in turn, while their loaders work
            self._link_free = max(self._link_free, self.now) + load.samples * self._link_s
            ready = max(ready, self._link_free)
        self._at(ready, self._loaded, load)

    def _loaded(self, load: _Load) -> None:
        if not load.rank.left:
            load.is_ready = True
            load.backlog.popleft()
            if load.backlog:
                self._start(load.backlog[0])
            self._fetch(load.rank)

    def _fetch(self, rank: _Rank) -> None:
        if rank.holding is None and rank.queue and rank.queue[0].is_ready:
            rank.holding = rank.queue.popleft().samples
            self.progress.advance(rank.number)
            self._release(rank)
            if self._gate.admits(rank.number):
                self._begin(rank)
        self._load(rank)

    def _release(self, by: _Rank) -> None:
        for number in self._gate.released(by.number):
            self._begin(self._ranks[number])

    def _begin(self, rank: _Rank) -> None:
        if self.learner:
            self.learner.begin(rank.number, self.now)
        self._at(self.now + rank.step_s, self._complete, rank)

    def _complete(self, rank: _Rank) -> None:
        assert rank.holding is not None
        self.steps += 1
        self.samples += rank.holding
        rank.holding = None
        if self.learner:
            self.learner.complete(rank.number, self.now)
        if self.cluster.churn and rank.rng.random() < self.cluster.churn:
            rank.left = True
            self.progress.leave(rank.number)
            self._at(self.now + rank.rng.expovariate(1) * self.cluster.away_s, self._replace, rank)
            self._release(rank)
        else:
            self._fetch(rank)

    def _replace(self, gone: _Rank) -> None:
        self._ranks[gone.number] = rank = self._new_rank(gone.number, gone.rng)
        self.progress.join(rank.number)
        self._load(rank)
