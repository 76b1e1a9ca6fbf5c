"""JPEGs that cost what photographs do: ImageNet's usual sizes, a natural spectrum, and edges."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from loaderbench.datasets.image.record import Record
from loaderbench.datasets.image.sources.images import encode
from loaderbench.datasets.image.sources.source import ImageSource
from loaderbench.datasets.sources.generated import CLASSES
from loaderbench.datasets.sources.parallel import parallel_map
from loaderbench.datasets.sources.source import Contents, Forecast, Recipe
from loaderbench.errors import unknown

COUNTS = {"train": 6_000, "val": 600}
SIZES = ((500, 375), (500, 375), (500, 333), (375, 500), (333, 500))
QUALITY = 95
TYPICAL_BYTES = 100_000
SHAPES = 12


@dataclass(frozen=True, kw_only=True)
class RandomPhotos(ImageSource):
    is_generated = True
    paper_classes = ("0", "13")
    default_side = 224

    seed: int = 0
    short_side: int | None = None  # for a further copy, made from the prepared one

    def forecast(self, split: str) -> Forecast:
        if split not in COUNTS:
            raise unknown("dataset.split", split, COUNTS)
        count = self.samples or COUNTS[split]
        return Forecast(count, count * TYPICAL_BYTES, self.image_size or self.default_side)

    def recipe(self, split: str, data_dir: Path) -> Recipe:
        count, nbytes, *_ = self.forecast(split)
        records = parallel_map(partial(_photo, self.seed, split), range(count), lambda _: TYPICAL_BYTES)
        return Recipe((self.seed, split, count), lambda: Contents(CLASSES, count, nbytes, records))


def _photo(seed: int, split: str, id: int) -> Record:
    rng = np.random.default_rng([seed, split == "val", id])
    width, height = SIZES[rng.integers(len(SIZES))]
    scene = Image.fromarray(rng.integers(32, 224, (4, 4, 3), np.uint8)).resize((width, height))
    canvas = ImageDraw.Draw(scene)
    for centre in rng.random((SHAPES, 2)) * (width, height):
        radii = rng.uniform(0.02, 0.2, 2) * (width, height)
        canvas.ellipse([*centre - radii, *centre + radii], tuple(rng.integers(32, 224, 3).tolist()))
    pixels = np.asarray(scene) + _texture(rng, width, height)[..., None]
    encoded = encode(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "jpeg", quality=QUALITY, subsampling=0)
    return Record(id, encoded, "jpeg", width, height, id % len(CLASSES))


def _texture(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Noise of the same contrast at every scale, as in natural scenes. Some pictures have far more of it."""
    contrast, texture = rng.uniform(2, 16), np.zeros((1, 1), np.float32)
    for scale in (32, 16, 8, 4, 2, 1):
        texture = np.asarray(
            Image.fromarray(texture).resize((width // scale, height // scale), Image.Resampling.BILINEAR)
        )
        texture = texture + contrast * (2 * rng.random(texture.shape, np.float32) - 1)
    return texture
