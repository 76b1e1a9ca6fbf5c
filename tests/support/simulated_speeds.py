"""A user's loaders whose speed is exact: a trial that imports this reads a clock which only they advance."""

import random

import loaderbench.trial.run
from own_code import Batches
from simulated_loaders import Clock

_clock = Clock()
loaderbench.trial.run.trial_clock = lambda shared: _clock


def quicker_with_workers(spec):
    """Ten times quicker with 3 workers, and broken with 1. Repeats differ by about 1%."""
    noise = random.Random(spec.seed * 10 + spec.workers).lognormvariate(0, 0.01)

    def before(index):
        _clock.now += {0: 0.05, 2: 0.05, 3: 0.005}[spec.workers] * noise

    return Batches(spec, 10, before)
