"""Checks on the order of ids: each sample once an epoch, well shuffled, and changing as it should."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loaderbench.datasets.schema import Ints
from loaderbench.results.columns import CodedWarning, Metrics
from loaderbench.timing.batches import joined_ids
from loaderbench.timing.loop import Epoch


@dataclass
class IdAudit:
    """Counts over all epochs. None means unknown."""

    duplicates: int | None = None
    missing: int | None = None
    dropped: int = 0
    padded: int = 0
    problems: list[str] = field(default_factory=list)

    def metrics(self) -> Metrics:
        return Metrics(duplicates=self.duplicates, missing=self.missing, dropped=self.dropped, padded=self.padded)


def with_way_out(problems: list[str], switch: str) -> list[str]:
    """Add how to switch the audit off, since the ids of a user's own loader may repeat on purpose."""
    way_out = (
        "The audit takes a batch's `id` entry to name each sample once an epoch. If yours means something else, "
        f"or samples are drawn with replacement, set {switch}."
    )
    return [*problems, way_out] if problems else []


def empty_batches(ranks: Sequence[Sequence[Epoch]]) -> list[CodedWarning]:
    """A warning that counts the empty batches, if there were any."""
    empty = sum(epoch.empty for epochs in ranks for epoch in epochs)
    batches = sum(len(epoch) + len(epoch.skipped_ids) for epochs in ranks for epoch in epochs)
    text = f"{empty} of {batches} batches were empty or None: their time counts, and they got no step."
    return [CodedWarning("empty_batches", text)] if empty else []


def is_whole(epochs: Sequence[Epoch]) -> bool:
    return all(epoch.ended is not None for epoch in epochs)


def audit_ids(
    ranks: Sequence[Sequence[Epoch]], expected: NDArray[Any] | None = None, evening_out: tuple[int, int] = (0, 0)
) -> IdAudit:
    """Audit every rank's epochs together. `evening_out` is what the library may drop and repeat in an epoch.

    If the `expected` ids are unknown, the whole epoch with most distinct ids stands in for them.
    """
    passes = list(zip(*ranks, strict=True))
    audit = IdAudit(dropped=sum(epoch.dropped for epochs in ranks for epoch in epochs))
    if expected is None and all(ids is None for epochs in ranks for epoch in epochs for ids in epoch.ids):
        return audit
    delivered = [joined_ids(ids for epoch in epochs for ids in epoch.ids + epoch.skipped_ids) for epochs in passes]
    distinct = [np.unique(ids) for ids in delivered]
    may_drop, may_pad = evening_out
    duplicates = missing = unknown = 0
    for epochs, ids, unique in zip(passes, delivered, distinct, strict=True):
        counted = sum(int(epoch.table()["samples"].sum()) + epoch.skipped for epoch in epochs)
        if counted != len(ids) and not audit.problems:
            audit.problems.append(f"An epoch's batches held {counted} samples but {len(ids)} ids.")
        repeats = len(ids) - len(unique)
        audit.padded += min(repeats, may_pad)
        duplicates += max(0, repeats - may_pad)
        outside = 0 if expected is None else int(np.isin(unique, expected, invert=True).sum())
        unknown += outside
        if is_whole(epochs):
            absent = (max(map(len, distinct)) if expected is None else len(expected)) - (len(unique) - outside)
            audit.dropped += min(absent, may_drop)
            missing += max(0, absent - may_drop)
    audit.duplicates = duplicates
    audit.missing = missing if any(map(is_whole, passes)) and (expected is not None or len(passes) > 1) else None
    counts = {"repeated within an epoch": duplicates, "missing": missing, "outside the filter or dataset": unknown}
    audit.problems += [f"{count} samples were {what}." for what, count in counts.items() if count]
    return audit


_FEWEST, _MOST = 16, 2**17  # samples; more would add time and no precision
_EPOCHS = 3
_CHANCE = 5  # standard deviations within which an excess of pairs counts as chance
_ENOUGH_PAIRS = 100  # expected by chance; with fewer, even twice as many could be chance


def shuffle_quality(orders: Sequence[Ints], samples: int) -> float | None:
    """1 for true permutations of `range(samples)`, 0 for stored order, and about b / `samples` within blocks of b.

    The stored and the delivered order are both cut into cells of one width. Of the pairs that were delivered in one
    cell, some also lie in one. The quality is the number that chance would give over the number found, at the width
    where that is lowest. An order may be just the beginning of its epoch.
    """
    orders = list({order.tobytes(): order for order in orders}.values())  # an order that repeats adds no evidence
    longest = max(map(len, orders), default=0)
    if longest < _FEWEST:
        return None
    quality, width, expected = 1.0, 2, 0.0
    # A short order from a large dataset has too few pairs in narrow cells, so go on to cells wider than the order.
    while width <= samples // 4 and (width <= longest or expected < _ENOUGH_PAIRS):
        chance = _pairs(samples, width) / _pairs(samples, samples)
        delivered = sum(_pairs(len(order), width) for order in orders)
        found = sum(_in_the_same_cells(order, width, samples) for order in orders)
        expected = chance * delivered
        if found > expected + _CHANCE * (expected**0.5 + 1):
            quality = min(quality, (expected / found - chance) / (1 - chance))
        width *= 2
    return round(max(quality, 0.0), 6)


def quality_of(ranks: Sequence[Sequence[Epoch]], stored: Ints | None) -> float | None:
    """The shuffle quality of all ranks' batches, step by step. Without the `stored` ids it needs a whole epoch."""
    passes = list(zip(*ranks, strict=True))
    if stored is None:
        whole = next(filter(is_whole, passes), ())
        seen = joined_ids(ids for epoch in whole for ids in epoch.ids + epoch.skipped_ids)
        if not len(seen) or seen.dtype.kind not in "iu":  # other ids do not tell where a sample lies
            return None
        stored = np.unique(seen)
    return shuffle_quality([np.searchsorted(stored, order) for order in _orders(passes)], len(stored))


def _orders(passes: Sequence[Sequence[Epoch]]) -> Iterator[NDArray[Any]]:
    left = _MOST
    for epochs in passes[:_EPOCHS]:
        steps = zip_longest(*(epoch.ids[:left] for epoch in epochs))
        yield (order := joined_ids(ids for step in steps for ids in step)[:left])
        if not (left := left - len(order)):
            return


def _pairs(length: int, width: int) -> float:
    """The pairs of samples that share a cell, when `length` samples are cut into cells of `width`."""
    cells, rest = divmod(length, width)
    return (cells * width * (width - 1) + rest * (rest - 1)) / 2


def _in_the_same_cells(order: Ints, width: int, samples: int) -> float:
    """The pairs that share a cell both as delivered and as stored."""
    _, sizes = np.unique(np.arange(len(order)) // width * (samples + 1) + order // width, return_counts=True)
    return float((sizes * (sizes - 1)).sum() / 2)


_ENOUGH_SAMPLES = 16


def shuffle_problem(ranks: Sequence[Sequence[Epoch]]) -> str | None:
    first, second = (joined_ids(ids for epochs in ranks for ids in epochs[number].ids) for number in (-2, -1))
    if len(first) >= _ENOUGH_SAMPLES * len(ranks) and np.array_equal(first, second):
        return "Two epochs came in the same order, with shuffle=true."
    return None


def order_problem(epoch: Epoch, ids: Ints, batch_size: int) -> str | None:
    """For a library that claims to keep the order that it is given."""
    expected = {tuple(ids[start : start + batch_size].tolist()) for start in range(0, len(ids), batch_size)}
    if {tuple(joined_ids([batch]).tolist()) for batch in epoch.ids} != expected:
        return "Batches were not consecutive runs of the given order, with shuffle=false."
    return None
