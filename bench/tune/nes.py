"""A separable natural evolution strategy (Schaul, Glasmachers and Schmidhuber, 2011), with mirrored pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def population(dimensions: int) -> int:
    size = 4 + int(3 * math.log(dimensions))
    return size + size % 2


def utilities(size: int) -> Floats:
    """Best first. They add up to zero."""
    weights = np.maximum(0, math.log(size / 2 + 1) - np.log(np.arange(1, size + 1)))
    return np.asarray(weights / weights.sum() - 1 / size)


@dataclass(frozen=True, eq=False)
class Strategy:
    """The noise depends only on seed, generation and index, so the scores are all that a resumed search needs."""

    mean: Floats
    sigma: Floats
    seed: int
    generation: int = 0

    def noise(self) -> Floats:
        """Rows 2k and 2k + 1 mirror each other."""
        pairs = range(population(len(self.mean)) // 2)
        draws = (np.random.default_rng([self.seed, self.generation, k]).standard_normal(len(self.mean)) for k in pairs)
        return np.array([sign * z for z in draws for sign in (1, -1)])

    def candidates(self) -> Floats:
        return self.mean + self.sigma * self.noise()

    def after(self, scores: Sequence[float]) -> "Strategy":
        """The next generation, given each candidate's score. Higher is better, and only the order counts."""
        z, dimensions = self.noise(), len(self.mean)
        ranked, by_rank = np.sort(scores)[::-1], utilities(len(z))
        # Equals share their utilities, or a generation that failed throughout would pull towards its first member.
        utility = np.array([by_rank[ranked == score].mean() for score in scores])
        rate = (3 + math.log(dimensions)) / (5 * math.sqrt(dimensions))
        return replace(
            self,
            mean=self.mean + self.sigma * (utility @ z),
            sigma=self.sigma * np.exp(rate / 2 * (utility @ (z**2 - 1))),
            generation=self.generation + 1,
        )
