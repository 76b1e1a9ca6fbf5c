"""Counting epochs on a library's behalf."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


class Epochs:
    """A loader for libraries that must be told the epoch: each iteration calls `start` with the next number."""

    def __init__(self, start: Callable[[int], Iterable[Any]], close: Callable[[], object] = lambda: None) -> None:
        self.start, self.close = start, close
        self.epoch = -1

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        return iter(self.start(self.epoch))
