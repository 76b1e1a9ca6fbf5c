"""What the sources of drawn scenes share: each image is drawn from its own seed, on all cores."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources.source import Contents, Forecast, Recipe
from loaderbench.errors import unknown


@dataclass(frozen=True, kw_only=True)
class DrawnImages(ImageSource):
    is_generated = True
    class_names: ClassVar[list[str]]
    counts: ClassVar[dict[str, int]]  # by split
    typical_bytes: ClassVar[int]
    default_side: ClassVar[int]

    seed: int = 0

    @abstractmethod
    def draw(self, id: int, rng: np.random.Generator) -> Record: ...

    def forecast(self, split: str) -> Forecast:
        if split not in self.counts:
            raise unknown("dataset.split", split, self.counts)
        count = self.samples or self.counts[split]
        return Forecast(count, count * self.typical_bytes, self.image_size or self.default_side)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        count, nbytes, *_ = self.forecast(split)
        records = parallel_map(partial(self._record, split), range(count), lambda _: self.typical_bytes)
        return Recipe((self.seed, split, count), lambda: Contents(self.class_names, count, nbytes, records))

    def _record(self, split: str, id: int) -> Record:
        return self.draw(id, np.random.default_rng([self.seed, split == "val", id]))
