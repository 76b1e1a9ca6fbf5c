"""What the sources of made-up audio and video share: each sample is encoded apart, on all cores."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from loaderbench.datasets.extras import require_extra
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.schema import Row
from loaderbench.datasets.sources.source import Contents, Forecast, Recipe, Source
from loaderbench.errors import unknown

CLASSES = [str(label) for label in range(20)]


@dataclass(frozen=True, kw_only=True)
class GeneratedMedia(Source):
    """A sample's label is its index modulo 20."""

    is_generated = True
    modality: ClassVar[str]
    counts: ClassVar[dict[str, int]]  # by split

    seed: int = 0

    @property
    @abstractmethod
    def settings(self) -> object:
        """The knobs that shape the files."""

    @abstractmethod
    def typical(self) -> tuple[int, float]:
        """A sample's bytes, and its `Forecast.extent`."""

    @abstractmethod
    def generate(self, generator: np.random.Generator) -> Row:
        """A row without its id and label."""

    def forecast(self, split: str) -> Forecast:
        if split not in self.counts:
            raise unknown("dataset.split", split, self.counts)
        count, (nbytes, extent) = self.samples or self.counts[split], self.typical()
        return Forecast(count, count * nbytes, extent)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        require_extra(self.modality)
        count, nbytes, *_ = self.forecast(split)
        rows = parallel_map(partial(self._row, split), range(count), lambda _: nbytes // count)
        return Recipe((self.seed, split, count, self.settings), lambda: Contents(CLASSES, count, nbytes, rows))

    def _row(self, split: str, id: int) -> Row:
        own = self.generate(np.random.default_rng([self.seed, split == "val", id]))
        return {"id": id, "label": id % len(CLASSES), **own}
