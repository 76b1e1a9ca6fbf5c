"""Loaders of known speed on a clock that only they and the step advance."""

import heapq
import itertools

import numpy as np

from loaderbench.ranks.communicator import Communicator
from loaderbench.timing.aggregator import Aggregator
from loaderbench.timing.batches import BatchReader
from loaderbench.timing.loop import Loop
from loaderbench.timing.protocols import Method, guessed_queue


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def step(self, seconds, first=None):
        durations = itertools.chain([seconds if first is None else first], itertools.repeat(seconds))

        def step(batch):
            self.now += next(durations)

        return step


class Workers:
    """As PyTorch's: batch k comes from worker k % workers, which starts it once batch k - depth has been taken."""

    def __init__(self, clock, seconds_per_batch, workers=1, depth=1, samples=10**7, batch_size=10, start_s=0.0):
        self.clock, self.workers, self.depth, self.start_s = clock, workers, depth, start_s
        self.samples, self.batch_size = samples, batch_size
        self.cost = seconds_per_batch if callable(seconds_per_batch) else lambda index: seconds_per_batch

    def __iter__(self):
        free = [self.clock.now + self.start_s] * self.workers
        firsts = enumerate(range(0, self.samples, self.batch_size))
        ready = []

        def order(count):
            for index, first in itertools.islice(firsts, count):
                ids = np.arange(first, min(first + self.batch_size, self.samples))
                worker = index % self.workers
                free[worker] = max(free[worker], self.clock.now) + self.cost(index) * len(ids) / self.batch_size
                heapq.heappush(ready, (index, free[worker], ids))

        order(self.depth)
        while ready:
            _, at, ids = heapq.heappop(ready)
            self.clock.now = max(self.clock.now, at)
            order(1)
            yield {"id": ids}


def aggregator_of(loader, clock, step=None, **method):
    loop = Loop(loader, step, BatchReader(), Communicator(), clock=clock)
    timing = Method(**{"protocol": "steady", "queue": guessed_queue()} | method).run(loop)
    return Aggregator([loop.epochs], timing)


def measured(loader, clock, step=None, **method):
    return aggregator_of(loader, clock, step, **method).measurement()
