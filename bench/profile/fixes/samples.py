"""Keeps samples by their index: whole, or as they are before a Compose's first random transform."""

import pickle
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

from loaderbench.profile.fixes.snapshot import GLOBAL_GENERATORS, generator_states
from loaderbench.profile.fixes.store import Store, frozen
from loaderbench.profile.fixes.transforms import ComposeRunner, Unsuited


def load_samples(dataset: Any, indices: Sequence[Any]) -> Any:
    """As a DataLoader does."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class KeptSamples:
    """Stands in for the dataset while one batch is made.

    Args:
        dataset: The script's.
        store: Where samples are kept.
        prefix: Of the keys.
        generators: The dataset's own.
        runner: Runs the dataset's Composes in parts, or None to keep whole samples.
    """

    def __init__(
        self, dataset: Any, store: Store, prefix: str, generators: Sequence[Any], runner: ComposeRunner | None
    ) -> None:
        self._dataset, self._store, self._prefix, self._runner = dataset, store, prefix, runner
        self._generators = [*GLOBAL_GENERATORS, *generators]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not all(isinstance(index, Integral | str) for index in indices):
            raise Unsuited("its indices are not numbers")
        kept = [self._store.get(f"{self._prefix}{index}") for index in indices]
        hit = next((number for number, sample in enumerate(kept) if sample), None)
        if hit is not None:
            self._store.check(lambda: self._load([indices[hit]]) == [kept[hit]], "a fresh sample differs from the kept")
            kept = [None] * len(kept) if self._store.is_dropped else kept
        fresh = self._fresh([index for index, sample in zip(indices, kept, strict=True) if not sample])
        return [pickle.loads(sample) if sample else next(fresh) for sample in kept]

    def _fresh(self, indices: list[Any]) -> Iterator[Any]:
        """One by one, so that transforms draw their random numbers in the order of the batch."""
        if self._store.is_full or self._store.is_dropped:
            for some in [[index] for index in indices] if self._runner else [indices]:
                yield from load_samples(self._dataset, some)
            return
        samples = self._load(indices)
        for index, sample in zip(indices, samples, strict=True):
            self._store.put(f"{self._prefix}{index}", sample)
        yield from map(pickle.loads, samples)

    def _load(self, indices: list[Any]) -> list[bytes]:
        """The part of these samples that is kept. If making it draws a random number, nothing is kept any more."""
        before, runner = generator_states(self._generators), self._runner or ComposeRunner((), 0, False)
        was_open, runner.cutting = runner.open, True
        try:
            samples = load_samples(self._dataset, indices)
        finally:
            runner.cutting = False
        if not isinstance(samples, list) or len(samples) != len(indices):
            raise Unsuited("the dataset makes whole batches")
        if generator_states(self._generators) != before:
            self._store.drop("the dataset has drawn a random number for a part that was to be kept")
        pickles = list(map(frozen, samples))
        if runner.open != was_open:
            raise Unsuited("the dataset works on what its Compose returns")
        return pickles
