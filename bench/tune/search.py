"""Spending a budget of trials on one or several loaders. It knows settings only as positions in lists."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from loaderbench.tune.nes import Floats, Strategy, population

FAILED = -math.inf
_FIRST_SIGMA = 0.3  # of each axis
_FINALISTS, _FINAL_SHARE = 3, 1 / 8  # the leaders are measured again, since each may owe its place to luck
# A loader is out when it stays below this share of the best: at its defaults, and after each generation.
_CUT_AT_DEFAULTS, _CUT = math.log(0.5), math.log(0.85)


class Setting(NamedTuple):
    loader: str
    positions: tuple[int, ...]


@dataclass(frozen=True)
class Space:
    sizes: tuple[int, ...]  # the number of values on each axis, each of them above 1
    default: tuple[int, ...]

    def nearest(self, point: Floats) -> tuple[int, ...]:
        """Each axis runs from 0 to 1, in equal shares for its values."""
        return tuple(np.clip(np.floor(point * self.sizes), 0, np.array(self.sizes) - 1).astype(int).tolist())


Measure = Callable[[Sequence[Setting]], Sequence[float]]  # in that order; the log of each speed, or FAILED


class Search:
    def __init__(
        self, spaces: Mapping[str, Space], measure: Measure, trials: int, has_time: Callable[[], bool] = lambda: True
    ) -> None:
        self.spaces, self._measure, self.left, self._has_time = spaces, measure, trials, has_time
        self.scores: dict[Setting, list[float]] = defaultdict(list)

    def run(self, seed: int) -> list[Setting]:
        """The settings that worked, best first."""
        finals = max(1, round(self.left * _FINAL_SHARE))
        self._try([Setting(name, space.default) for name, space in self.spaces.items()])
        if sum(math.prod(space.sizes) - 1 for space in self.spaces.values()) <= self.left:
            everything = (
                Setting(name, at) for name, space in self.spaces.items() for at in product(*map(range, space.sizes))
            )
            self._try([setting for setting in everything if setting not in self.scores])
            hopefuls = []
        else:
            hopefuls = self._evolve(seed, finals)
        finalists = list(dict.fromkeys([*hopefuls[:1], *self._ranked()]))[:_FINALISTS]
        if len(finalists) > 1:
            self._try((finalists * math.ceil(finals / len(finalists)))[: self.left])
        return sorted(self._ranked(), key=lambda setting: setting not in finalists)

    def _evolve(self, seed: int, reserve: int) -> list[Setting]:
        """Returns where each remaining strategy has settled, the best loader's first."""
        strategies = {
            name: Strategy((np.array(space.default) + 0.5) / space.sizes, np.full(len(space.sizes), _FIRST_SIGMA), seed)
            for name, space in self.spaces.items()
            if space.sizes
        }
        racing = self._still_in(list(strategies), _CUT_AT_DEFAULTS)
        while racing and self._has_time():
            size = max(population(len(self.spaces[name].sizes)) for name in racing)
            generations = (self.left - reserve) // size
            if not generations:
                break
            racing = racing[: max(1, generations // 2)]  # each deserves two generations
            for name in racing:
                space, strategy = self.spaces[name], strategies[name]
                if scores := self._try([Setting(name, space.nearest(point)) for point in strategy.candidates()]):
                    strategy = strategy.after(scores)
                    strategies[name] = replace(strategy, mean=strategy.mean.clip(0, 1))
            racing = self._still_in(racing, _CUT)
        return [Setting(name, self.spaces[name].nearest(strategies[name].mean)) for name in racing]

    def _still_in(self, loaders: Sequence[str], cut: float) -> list[str]:
        best = {
            name: max((self._score(s) for s in self.scores if s.loader == name), default=FAILED) for name in self.spaces
        }
        return sorted(
            (name for name in loaders if best[name] >= max(best.values()) + cut), key=lambda name: -best[name]
        )

    def _try(self, settings: Sequence[Setting]) -> list[float]:
        """Their scores, or none if time ran out among them."""
        scores = list(self._measure(settings)) if settings and (not self.scores or self._has_time()) else []
        self.left -= len(scores)
        for setting, score in zip(settings, scores, strict=False):
            self.scores[setting].append(score)
        return scores if len(scores) == len(settings) else []

    def _score(self, setting: Setting) -> float:
        return fmean(self.scores[setting])

    def _ranked(self) -> list[Setting]:
        return sorted(
            (setting for setting in self.scores if self._score(setting) > FAILED), key=self._score, reverse=True
        )
