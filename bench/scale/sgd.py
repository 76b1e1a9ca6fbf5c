"""The price of staleness: real SGD on a synthetic linear model, read and written when the replay says."""

from dataclasses import dataclass

import numpy as np

from loaderbench.ranks.barrier import Barrier
from loaderbench.scale.replay import Cluster, Feed, Replay

PARAMETERS = 1000
DIVERGED = 1e3  # an error beyond this ends a run
_EXAMPLES = 8192


class LinearModel:
    """Least squares without noise, so that any error is the optimiser's. The features' variances span 1 to 0.1."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        variances = np.geomspace(1, 0.1, PARAMETERS, dtype=np.float32)
        self.features = rng.standard_normal((_EXAMPLES, PARAMETERS), np.float32) * np.sqrt(variances)
        self.truth = rng.standard_normal(PARAMETERS, np.float32)
        self.targets = self.features @ self.truth
        self._total_variance = float(variances.sum())

    def unit_rate(self, ranks: int) -> float:
        """About half of the learning rate at which BSP diverges, given its summed updates and their noise."""
        return 1 / (ranks + self._total_variance)


class Descent:
    """Shared weights. A rank takes one example's gradient as its step begins, and applies it as the step ends."""

    def __init__(self, model: LinearModel, ranks: int, rate: float, seed: int) -> None:
        self.model, self.rate = model, rate * model.unit_rate(ranks)
        self.weights = np.zeros_like(model.truth)
        self.updates = self.missed = 0
        self._rng = np.random.default_rng([seed, 1])
        self._read: dict[int, tuple[int, float, int]] = {}  # the example, its residual, and the updates until then

    def begin(self, rank: int, now: float) -> None:
        example = int(self._rng.random() * _EXAMPLES)
        residual = float(self.model.features[example].dot(self.weights) - self.model.targets[example])
        self._read[rank] = example, residual, self.updates

    def complete(self, rank: int, now: float) -> None:
        example, residual, updates = self._read.pop(rank)
        self.weights -= self.rate * residual * self.model.features[example]
        self.missed += self.updates - updates
        self.updates += 1

    @property
    def error(self) -> float:
        """The distance from the true weights, as a share of that at the start."""
        return float(np.linalg.norm(self.weights - self.model.truth) / np.linalg.norm(self.model.truth))


@dataclass(frozen=True)
class SgdRun:
    times: list[float]
    errors: list[float]
    staleness: float  # how many of the others' updates an update missed, on average
    completed: list[int]  # by each rank, at the end


def train(
    model: LinearModel,
    feed: Feed,
    cluster: Cluster,
    barrier: Barrier,
    seconds: float,
    rate: float,
    *,
    points: int = 200,
    goal: float = 0.0,
) -> SgdRun:
    """`rate` is in units of `model.unit_rate`. The error is taken at so many points, until it is down to `goal`."""
    descent = Descent(model, cluster.ranks, rate, cluster.seed)
    replay = Replay(feed, cluster, barrier, descent)
    times, errors = [0.0], [descent.error]
    with np.errstate(over="ignore", invalid="ignore"):
        while len(times) <= points and goal < errors[-1] < DIVERGED:
            times.append(seconds * len(times) / points)
            replay.run(seconds=times[-1])
            errors.append(error if (error := descent.error) < DIVERGED else DIVERGED)  # also if it is NaN
    if not goal:  # finish the replay even if SGD diverged, since the ranks' progress is plotted too
        replay.learner = None
        replay.run(seconds=seconds)
    return SgdRun(times, errors, descent.missed / max(descent.updates, 1), replay.progress.completed)
