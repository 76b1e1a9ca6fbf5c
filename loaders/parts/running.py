"""Stopping a library's threads when an epoch is left unfinished."""

from collections.abc import Callable, Generator, Iterator
from typing import Any


class Running:
    """A loader whose epoch is a generator that cleans up after itself. At most one is under way."""

    def __init__(self, epoch: Callable[[], Generator[Any, None, None]]) -> None:
        self.epoch = epoch
        self.current: Generator[Any, None, None] | None = None

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self.current = self.epoch()
        return self.current

    def close(self) -> None:
        if self.current is not None:
            self.current.close()
