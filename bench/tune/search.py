"""Spending a budget of trials on one or several loaders. It knows settings only as positions in lists."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, zip_longest
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Positions = tuple[int, ...]  # a setting: the index of its value on each axis

FAILED = -math.inf
KEPT_SHARE = 0.85  # a loader is dropped when its best speed is below this share of the best of all
_FEWEST_FURTHER = 2  # trials beyond its defaults, before a loader may be dropped
_SCREENING_SHARE = 1 / 3  # of the trials are shared equally among the loaders
_FIRST_SIGMA = 0.25  # as a share of each axis
_FINAL_SHARE = 1 / 8  # of the trials, at least, go to where the surface is most promising
_FINALISTS = 3

_LENGTH = 0.7  # the kernel's length scale, as a share of an axis
_PER_AXIS, _BETWEEN_AXES, _NOISE = 0.3, 0.03, 0.05**2  # variances of log speed
_BELOW_WORST = 0.3  # the surface takes a failure for a log speed this far below the worst


def population(dimensions: int) -> int:
    size = 4 + int(3 * math.log(dimensions))
    return size + size % 2


def utilities(size: int) -> Vector:
    """The weight of each candidate by its rank, best first. They add up to zero."""
    weights = np.maximum(0, math.log(size / 2 + 1) - np.log(np.arange(1, size + 1)))
    return np.asarray(weights / weights.sum() - 1 / size)


@dataclass(frozen=True, eq=False)
class Strategy:
    """A separable natural evolution strategy.

    Its noise depends only on seed, generation and index, so the scores are all that a resumed search needs.
    """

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
        # Tied candidates share their utilities, or a generation of failures would pull towards its first member.
        utility = np.array([by_rank[ranked == score].mean() for score in scores])
        rate = (3 + math.log(dimensions)) / (5 * math.sqrt(dimensions))
        return replace(
            self,
            mean=self.mean + self.sigma * (utility @ z),
            sigma=self.sigma * np.exp(rate / 2 * (utility @ (z**2 - 1))),
            generation=self.generation + 1,
        )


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
        point[list(self.optimisations)] = 0.5  # so that each mirrored pair of candidates tries it on and off
        return np.asarray(point)

    def nearest(self, point: Vector) -> tuple[int, ...]:
        """Each axis runs from 0 to 1, in equal shares for its values."""
        return tuple(np.clip(np.floor(point * self.sizes), 0, np.array(self.sizes) - 1).astype(int).tolist())


class Dropped(NamedTuple):
    """A loader's best speed as a share of the leader's, when the search gave it up."""

    share: float
    leader: str


Measure = Callable[[Sequence[GridPoint]], Sequence[float]]  # gives the log of each setting's speed, or FAILED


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
        self.dropped: dict[str, Dropped] = {}
        self.is_exhaustive = False
        self._generation: dict[str, list[float]] = defaultdict(list)  # the scores so far of each one under way

    @property
    def left(self) -> int:
        return int(max(0, min(self._unspent, self._time_allows())))

    def run(self, seed: int) -> list[GridPoint]:
        """The settings that worked, best first."""
        self._try([GridPoint(name, space.default) for name, space in self.spaces.items()])
        self.is_exhaustive = sum(math.prod(space.sizes) - 1 for space in self.spaces.values()) <= self.left
        if self.is_exhaustive:
            return self._enumerate()
        self._evolve(seed, reserve=math.ceil(self.left * _FINAL_SHARE))
        while (ranked := self._ranked_by_surface()) and self.left and self.spaces[ranked[0].loader].sizes:
            self._try([GridPoint(ranked[0].loader, self._surface(ranked[0].loader).most_promising())])
            self.dropped.pop(ranked[0].loader, None)  # it may have come to lead after all
        return ranked

    def contenders(self) -> list[str]:
        """The loaders that work and were not dropped, best first."""
        return list(dict.fromkeys(one.loader for one in self._ranked_by_surface() if one.loader not in self.dropped))

    def _enumerate(self) -> list[GridPoint]:
        everything = (
            GridPoint(name, at) for name, own in self.spaces.items() for at in product(*map(range, own.sizes))
        )
        self._try([setting for setting in everything if setting not in self.scores])
        ranked = sorted(self._working(), key=self._score, reverse=True)
        finalists = ranked[:_FINALISTS]  # measured again, since each may owe its place to luck
        self._try((finalists * 2)[: self.left] if len(finalists) > 1 else [])
        return sorted(finalists, key=self._score, reverse=True) + ranked[_FINALISTS:]

    def _evolve(self, seed: int, reserve: int) -> None:
        self._strategies = {
            name: Strategy(space.start, np.full(len(space.sizes), _FIRST_SIGMA), seed)
            for name, space in self.spaces.items()
            if space.sizes
        }
        racing = self._screen() if len(self.spaces) > 1 else list(self._strategies)
        while racing:
            generations = (self.left - reserve) // max(len(self._candidates(name)) for name in racing)
            if generations < 1:
                break
            racing = racing[: max(1, generations // 2)]  # a strategy needs two generations to get anywhere
            self._advance(racing)
            racing = self._still_in(racing)

    def _screen(self) -> list[str]:
        """Gives every loader an equal part of the budget. Returns those to search further, best first."""
        loaders = list(self.spaces)
        fair = int(self.left * _SCREENING_SHARE / len(loaders))
        each = min(max(_FEWEST_FURTHER, fair), self.left // len(loaders))
        self._advance(loaders, each)
        kept = self._still_in(loaders) if each >= _FEWEST_FURTHER else []
        return [name for name in kept if name in self._strategies]

    def _candidates(self, loader: str) -> list[GridPoint]:
        """What is left of the loader's generation. A loader with a single setting has that measured again."""
        if loader not in self._strategies:
            return [GridPoint(loader, ())] * _FEWEST_FURTHER
        points = self._strategies[loader].candidates()[len(self._generation[loader]) :]
        return [GridPoint(loader, self.spaces[loader].nearest(point)) for point in points]

    def _advance(self, loaders: Sequence[str], most: int | None = None) -> None:
        """Tries up to `most` candidates of each loader. The loaders take turns, so that they meet the same noise."""
        turns = zip_longest(*(self._candidates(name)[:most] for name in loaders))
        settings = [setting for turn in turns for setting in turn if setting]
        for setting, score in zip(settings, self._try(settings), strict=True):
            self._generation[setting.loader].append(score)
        for name, strategy in self._strategies.items():
            if not self._candidates(name):
                moved = strategy.after(self._generation.pop(name))
                self._strategies[name] = replace(moved, mean=moved.mean.clip(0, 1))

    def _still_in(self, loaders: Sequence[str]) -> list[str]:
        """Drops those that are far behind, and returns the others, best first."""
        best = {name: max(self._score(one) for one in self.scores if one.loader == name) for name in self.spaces}
        leader = max(best, key=best.__getitem__)
        for name in loaders:
            if best[name] < best[leader] + math.log(KEPT_SHARE):
                self.dropped[name] = Dropped(math.exp(best[name] - best[leader]), leader)
        return sorted((name for name in loaders if name not in self.dropped), key=lambda name: -best[name])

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
