"""`loaderbench.watch`, which shows the recorder a loader that it would not find by itself."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Watched(Generic[T]):
    """A transparent proxy for a loader. The recorder wraps its `__iter__`, as it does a DataLoader's."""

    base_dataloader: Any  # Accelerate's name for the loader inside a wrapper

    def __init__(self, loader: Iterable[T], count: Callable[[T], int] | None, made_at: object = None) -> None:
        """`made_at` is the `CallSite` to report, if it is not the line that is running."""
        vars(self).update(base_dataloader=loader, count_samples=count, made_at=made_at)

    def __iter__(self) -> Iterator[T]:
        batches: Iterator[T] = iter(self.base_dataloader)
        return batches

    def __len__(self) -> int:
        return len(self.base_dataloader)

    def __bool__(self) -> bool:
        return bool(self.base_dataloader)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "base_dataloader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.base_dataloader, name, value)


class WatchedIterator(Watched[T]):
    """For a loop that calls `next` itself. It is a class apart, since frameworks tell iterators by `__next__`."""

    _pass: Iterator[T] | None = None

    def __next__(self) -> T:
        current = vars(self)["_pass"] = iter(self) if self._pass is None else self._pass
        return next(current)


def watch(loader: Iterable[T], count: Callable[[T], int] | None = None) -> Watched[T]:
    """Has `loaderbench profile` and `Profiler` time any iterable of batches. Without them it does nothing.

    Args:
        loader: What the training loop iterates over, or calls `next` on.
        count: A function from a batch to its number of samples, for batches whose shapes do not tell.

    Returns:
        A proxy to use in the loader's place. It has the same batches, length and attributes.
    """
    return (WatchedIterator if isinstance(loader, Iterator) else Watched)(loader, count)
