"""A smooth surface through noisy scores: it judges a setting by all trials, where its own score is only one."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from loaderbench.tune.nes import Floats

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

    def _kernel(self, points: NDArray[np.int64]) -> Floats:
        parts = []
        for axis, size in enumerate(self._sizes):
            distance = 3**0.5 * np.abs(np.arange(size)[:, None] - self._tried[:, axis]) / size / _LENGTH
            parts.append(((1 + distance) * np.exp(-distance))[points[:, axis]])
        return np.asarray(_PER_AXIS * np.sum(parts, 0) + _BETWEEN_AXES * np.prod(parts, 0))
