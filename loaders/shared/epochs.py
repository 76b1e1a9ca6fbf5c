"""Starting and ending epochs on a library's behalf."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from loaderbench.loaders.shared.torch_loader import EpochSampler


class Epochs:
    """A loader for a library that must be told the epoch: each iteration calls `start` with the next number.

    Args:
        start: From an epoch's number, counted from 0, to its batches.
        close: Called when the loader is closed.
    """

    def __init__(self, start: Callable[[int], Iterable[Any]], close: Callable[[], object] = lambda: None) -> None:
        self.start, self.close = start, close
        self.epoch = -1

    @classmethod
    def set_on(cls, dataset: Any, loader: Iterable[Any]) -> "Epochs":
        """Set `dataset.epoch` before each iteration of `loader`.

        Args:
            dataset: New workers get the epoch with their copy of it. It must count on by itself in persistent ones.
            loader: The DataLoader over that dataset.
        """
        expected = 0

        def start(epoch: int) -> Iterable[Any]:
            nonlocal expected
            if epoch != expected:
                end_workers(loader)  # persistent workers cannot be sent another epoch
            dataset.epoch, expected = epoch, epoch + 1
            return loader

        return cls(start, close=lambda: end_workers(loader))

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        """Make `epoch` the next one. It always starts from its beginning."""
        self.epoch = epoch - 1

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        return iter(self.start(self.epoch))


class GeneratorLoader:
    """A loader whose epoch is a generator that reads the sampler, and cleans up after itself. One runs at a time."""

    def __init__(self, epoch: Callable[[EpochSampler], Generator[Any, None, None]], sampler: EpochSampler) -> None:
        self.epoch, self.sampler = epoch, sampler
        self.current: Generator[Any, None, None] | None = None

    def seek(self, epoch: int, batches: int = 0, state: Any = None) -> None:
        self.close()
        self.sampler.seek(epoch, batches)

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self.current = self.epoch(self.sampler)
        return self.current

    def close(self) -> None:
        if self.current is not None:
            self.current.close()


def end_workers(loader: Any) -> None:
    """End a DataLoader's persistent workers. Its next epoch starts new ones, with new copies of the dataset."""
    if (iterator := getattr(loader, "_iterator", None)) is not None:
        getattr(iterator, "_shutdown_workers", lambda: None)()
        loader._iterator = None
