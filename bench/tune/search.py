"""Spending a budget of trials on one or several loaders. It knows settings only as positions in lists."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


def population(dimensions: int) -> int:
    size = 4 + int(3 * math.log(dimensions))
    return size + size % 2


def utilities(size: int) -> Vector:
    """Best first. They add up to zero."""
    weights = np.maximum(0, math.log(size / 2 + 1) - np.log(np.arange(1, size + 1)))
    return np.asarray(weights / weights.sum() - 1 / size)


@dataclass(frozen=True, eq=False)
class Strategy:
    """The noise depends only on seed, generation and index, so the scores are all that a resumed search needs."""

    mean: Vector
    sigma: Vector
    seed: int
    generation: int = 0

    def noise(self) -> Vector:
        """Rows 2k and 2k + 1 mirror each other."""
        pairs = range(population(len(self.mean)) // 2)
        draws = (np.random.default_rng([self.seed, self.generation, k]).standard_normal(len(self.mean)) for k in pairs)
        return np.array([sign * z for z in draws for sign in (1, -1)])

    def candidates(self) -> Vector:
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


Positions = tuple[int, ...]
_LENGTH = 0.7  # of an axis: over this distance scores stay alike
_PER_AXIS, _BETWEEN_AXES, _NOISE = 0.3, 0.03, 0.05**2  # variances of log speed
_BELOW_WORST = 0.3  # where a failure counts


class Surface:
    """Gaussian-process regression with a Matérn kernel that is mostly a sum over the axes, as the log of speed is."""

    def __init__(self, sizes: Sequence[int], scores: Mapping[Positions, Sequence[float]]) -> None:
        """At least one score must be finite."""
        self._sizes = sizes
        self._tried = np.array([at for at, own in scores.items() for _ in own])
        found = np.array([score for own in scores.values() for score in own])
        self._failed = set(map(tuple, self._tried[np.isinf(found)].tolist()))
        found = np.maximum(found, found[np.isfinite(found)].min() - _BELOW_WORST)
        self._level = found.mean()
        self._inverse = np.linalg.inv(self._kernel(self._tried) + _NOISE * np.eye(len(found)))
        self._weights = self._inverse @ (found - self._level)

    def height(self, at: Positions) -> float:
        return float(self._level + (self._kernel(np.array([at])) @ self._weights)[0])

    def most_promising(self) -> Positions:
        """Where the height plus one standard deviation is greatest."""
        everywhere = np.array([at for at in product(*map(range, self._sizes)) if at not in self._failed] or self._tried)
        kernel = self._kernel(everywhere)
        variance = _PER_AXIS * len(self._sizes) + _BETWEEN_AXES - ((kernel @ self._inverse) * kernel).sum(1)
        return tuple(everywhere[(kernel @ self._weights + np.sqrt(variance.clip(0))).argmax()].tolist())

    def _kernel(self, points: NDArray[np.int64]) -> Vector:
        parts = []
        for axis, size in enumerate(self._sizes):
            distance = 3**0.5 * np.abs(np.arange(size)[:, None] - self._tried[:, axis]) / size / _LENGTH
            parts.append(((1 + distance) * np.exp(-distance))[points[:, axis]])
        return np.asarray(_PER_AXIS * np.sum(parts, 0) + _BETWEEN_AXES * np.prod(parts, 0))


FAILED = -math.inf
_FIRST_SIGMA = 0.25  # of each axis
_FINAL_SHARE = 1 / 8  # of the trials, at least, go to where the surface is most promising
_FINALISTS = 3
# A loader is out when it stays below this share of the best: at its defaults, and after each generation.
_CUT_AT_DEFAULTS, _CUT = math.log(0.5), math.log(0.85)


class GridPoint(NamedTuple):
    loader: str
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Space:
    sizes: tuple[int, ...]  # the number of values on each axis, each of them above 1
    default: tuple[int, ...]
    optimisations: tuple[int, ...] = ()  # the axes whose default is no likelier to be best than any other value

    @property
    def start(self) -> Vector:
        point = (np.array(self.default) + 0.5) / self.sizes
        point[list(self.optimisations)] = 0.5  # so the two of a mirrored pair lie on either side
        return np.asarray(point)

    def nearest(self, point: Vector) -> tuple[int, ...]:
        """Each axis runs from 0 to 1, in equal shares for its values."""
        return tuple(np.clip(np.floor(point * self.sizes), 0, np.array(self.sizes) - 1).astype(int).tolist())


Measure = Callable[[Sequence[GridPoint]], Sequence[float]]  # in that order; the log of each speed, or FAILED


class Search:
    def __init__(
        self,
        spaces: Mapping[str, Space],
        measure: Measure,
        trials: int,
        time_allows: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`time_allows` says for how many more trials there is time."""
        self.spaces, self._measure, self._unspent, self._time_allows = spaces, measure, trials, time_allows
        self.scores: dict[GridPoint, list[float]] = defaultdict(list)

    @property
    def left(self) -> int:
        return int(max(0, min(self._unspent, self._time_allows())))

    def run(self, seed: int) -> list[GridPoint]:
        """The settings that worked, best first."""
        self._try([GridPoint(name, space.default) for name, space in self.spaces.items()])
        if sum(math.prod(space.sizes) - 1 for space in self.spaces.values()) <= self.left:
            return self._enumerate()
        self._evolve(seed, reserve=math.ceil(self.left * _FINAL_SHARE))
        while (ranked := self._ranked_by_surface()) and self.left and self.spaces[ranked[0].loader].sizes:
            self._try([GridPoint(ranked[0].loader, self._surface(ranked[0].loader).most_promising())])
        return ranked

    def _enumerate(self) -> list[GridPoint]:
        everything = (
            GridPoint(name, at) for name, own in self.spaces.items() for at in product(*map(range, own.sizes))
        )
        self._try([setting for setting in everything if setting not in self.scores])
        ranked = sorted(self._working(), key=self._score, reverse=True)
        finalists = ranked[:_FINALISTS]  # each may owe its place to luck
        self._try((finalists * 2)[: self.left] if len(finalists) > 1 else [])
        return sorted(finalists, key=self._score, reverse=True) + ranked[_FINALISTS:]

    def _evolve(self, seed: int, reserve: int) -> None:
        strategies = {
            name: Strategy(space.start, np.full(len(space.sizes), _FIRST_SIGMA), seed)
            for name, space in self.spaces.items()
            if space.sizes
        }
        racing = self._still_in(list(strategies), _CUT_AT_DEFAULTS)
        while racing:
            generations = (self.left - reserve) // max(population(len(self.spaces[name].sizes)) for name in racing)
            if generations < 1:
                break
            racing = racing[: max(1, generations // 2)]  # each deserves two generations
            for name in racing:
                space, strategy = self.spaces[name], strategies[name]
                strategy = strategy.after(self._try([GridPoint(name, space.nearest(x)) for x in strategy.candidates()]))
                strategies[name] = replace(strategy, mean=strategy.mean.clip(0, 1))
            racing = self._still_in(racing, _CUT)

    def _still_in(self, loaders: Sequence[str], cut: float) -> list[str]:
        best = {name: max(self._score(one) for one in self.scores if one.loader == name) for name in self.spaces}
        close = (name for name in loaders if best[name] >= max(best.values()) + cut)
        return sorted(close, key=lambda name: -best[name])

    def _try(self, settings: Sequence[GridPoint]) -> Sequence[float]:
        scores = self._measure(settings) if settings else []
        self._unspent -= len(scores)
        for setting, score in zip(settings, scores, strict=True):
            self.scores[setting].append(score)
        return scores

    def _score(self, setting: GridPoint) -> float:
        return fmean(self.scores[setting])

    def _working(self) -> list[GridPoint]:
        return [setting for setting in self.scores if self._score(setting) > FAILED]

    def _surface(self, loader: str) -> Surface:
        own = {setting.positions: scores for setting, scores in self.scores.items() if setting.loader == loader}
        return Surface(self.spaces[loader].sizes, own)

    def _ranked_by_surface(self) -> list[GridPoint]:
        surfaces = {name: self._surface(name) for name in {one.loader for one in self._working() if one.positions}}

        def height(setting: GridPoint) -> float:
            return surfaces[setting.loader].height(setting.positions) if setting.positions else self._score(setting)

        return sorted(self._working(), key=height, reverse=True)
