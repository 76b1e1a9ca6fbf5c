"""Samples that differ in length: padding them to their batch, and bucketing them so that they need less of it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from loaderbench.datasets.audit import LayoutWatch
from loaderbench.datasets.schema import Batch, Row, Sample, Schema, Work


class PaddedWork(Work):
    """A sample has an array under `key`, whose last axis has `length` values. What a library adds is left out."""

    key: ClassVar[str]
    ints: ClassVar[tuple[str, ...]] = ("id", "length")

    def collate(self, samples: Sequence[Sample]) -> Batch:
        first = samples[0][self.key]
        padded = np.zeros((len(samples), *first.shape[:-1], max(each["length"] for each in samples)), first.dtype)
        for row, sample in zip(padded, samples, strict=True):
            row[..., : sample["length"]] = sample[self.key]
        ints = {name: torch.tensor([each[name] for each in samples]) for name in self.ints}
        return {**ints, self.key: torch.from_numpy(padded)}


class PaddedLayout(LayoutWatch):
    work: PaddedWork

    def problem_of(self, batch: Any, fields: Sequence[str] = ("id", "length")) -> str | None:
        key = self.work.key
        if problem := super().problem_of(batch, [*fields, key]):
            return problem
        if not isinstance(batch[key], torch.Tensor) or batch[key].shape[-1] != max(batch["length"]):
            return f"{key} must be one tensor, padded to the longest sample of its batch."
        return None


@dataclass(frozen=True)
class Pooled(Work):
    """Bucketing for any library: it is asked for a pool of several batches, which is sorted by length and cut up.

    A pool travels as one flat tensor for each field, since every tensor from a worker holds a file open.
    """

    work: Work
    batch_size: int

    @property
    def decoder(self) -> str:  # type: ignore[override]
        return self.work.decoder

    @property
    def schema(self) -> Schema:
        return self.work.schema

    def decode(self, payload: Any) -> Any:
        return self.work.decode(payload)

    def process(self, row: Row) -> Sample:
        return self.work.process(row)

    def collate(self, samples: Sequence[Sample]) -> Batch:
        ordered, size = sorted(samples, key=lambda sample: sample["length"]), self.batch_size
        batches = [self.work.collate(ordered[at : at + size]) for at in range(0, len(ordered), size)]
        flat = {name: torch.cat([batch[name].flatten() for batch in batches]) for name in batches[0]}
        return flat | {"shapes": {name: [list(batch[name].shape) for batch in batches] for name in flat}}


class Buckets:
    """The batches of a loader of pools. Ranks shuffle theirs alike, so that a step is about as long on each."""

    def __init__(self, pools: Iterable[Any], shuffle_seed: int | None) -> None:
        self.pools, self.seed, self.epoch = pools, shuffle_seed, 0
        self.close = getattr(pools, "close", lambda: None)

    def __iter__(self) -> Iterator[Batch]:
        self.epoch += 1
        return self._batches(iter(self.pools), np.random.default_rng([self.seed or 0, self.epoch]))

    def _batches(self, pools: Iterator[Batch], generator: np.random.Generator) -> Iterator[Batch]:
        for pool in pools:
            shapes = pool["shapes"]
            parts = {name: pool[name].split(list(map(math.prod, own))) for name, own in shapes.items()}
            count = len(shapes["id"])
            for at in range(count) if self.seed is None else generator.permutation(count).tolist():
                yield {name: parts[name][at].view(own[at]) for name, own in shapes.items()}
