"""A user's loaders whose speed is exact: a trial that imports this reads a clock which only they advance."""

import random

import loaderbench.trial.run
from own_code import Batches
from simulated_loaders import Clock

_clock = Clock()
loaderbench.trial.run.trial_clock = lambda shared: _clock
loaderbench.trial.run.contention = lambda *_: 0.0  # no other program slows that clock


def _taking(spec, count, seconds):
    """Repeats differ by about 1%."""
    noise = random.Random(spec.seed * 10 + spec.workers).lognormvariate(0, 0.01)

    def before(index):
        _clock.now += seconds(index) * noise

    return Batches(spec, count, before)


def quicker_with_workers(spec):
    """Ten times quicker with 3 workers, and broken with 1."""
    return _taking(spec, 10, lambda _: {0: 0.05, 2: 0.05, 3: 0.005}[spec.workers])


def steady(spec):
    return _taking(spec, 10**9, lambda _: 0.01)


def stalls_later(spec):
    """Ten times as fast as `steady` in a short window, and a tenth of that in the long run."""
    return _taking(spec, 10**9, lambda index: 0.001 if index < 300 else 0.3)
