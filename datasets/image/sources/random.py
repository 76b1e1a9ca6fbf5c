"""The paper's RANDOM: JPEGs of noise, labelled by their index."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.images import encode
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.parallel import parallel_map
from loaderbench.datasets.sources.source import Contents, Forecast, Recipe
from loaderbench.errors import unknown

CLASSES = [str(label) for label in range(20)]
COUNTS = {"train": 45_000, "val": 5_000}
SIDE = 256
QUALITY = 75  # 40 kB at 256x256, as in the paper


@dataclass(frozen=True, kw_only=True)
class Random(ImageSource):
    is_generated = True
    paper_classes = ("0", "13")
    default_side = SIDE

    seed: int = 0

    def forecast(self, split: str) -> Forecast:
        if split not in COUNTS:
            raise unknown("dataset.split", split, COUNTS)
        count, side = self.samples or COUNTS[split], self.image_size or SIDE
        return Forecast(count, count * (700 + int(0.6 * side * side)), side)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        (count, nbytes, *_), side = self.forecast(split), self.image_size or SIDE
        records = parallel_map(partial(_noise, self.seed, split, side), range(count), lambda _: nbytes // count)
        return Recipe((self.seed, split, count, side), lambda: Contents(CLASSES, count, nbytes, records))


def _noise(seed: int, split: str, side: int, id: int) -> Record:
    pixels = np.random.default_rng([seed, split == "val", id]).bytes(3 * side * side)
    image = Image.frombytes("RGB", (side, side), pixels)
    return Record(id, encode(image, "jpeg", quality=QUALITY), "jpeg", side, side, id % len(CLASSES))
